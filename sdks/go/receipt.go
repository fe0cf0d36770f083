package semel

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "semel/gen/semel/v1"
)

const (
	// A receipt of this version holds a serialized Result.
	resultVersion = 1
	// One of this version says that writes have committed, and has no result.
	pendingVersion = 2
	// The strict fingerprint follows the Result, as a field that the message does not have.
	strictField = 1000
)

var errEnded = receiptError(nil, "the work ended the transaction that its receipt belongs to: leave commit and rollback to Semel")

// receipt is one attempt's row in semel_receipts, and the steps that read and write it.
type receipt struct {
	db      *sql.DB
	dialect *dialect
	attempt *Attempt
	id      []byte

	// These identify the work's transaction. MySQL cannot be asked about one, so there it is marked
	// by a row that is deleted before the commit.
	transactionID int64
	marker        []byte
}

type querier interface {
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

func (c *Client) newReceipt(ctx context.Context, db *sql.DB, attempt *Attempt) (*receipt, error) {
	d, known := c.dialects.Load(db)
	if !known {
		var err error
		if d, err = dialectOf(ctx, db); err != nil {
			return nil, err
		}
		c.dialects.Store(db, d)
	}
	id := digest("semel.receipt.v1", c.config.Namespace, attempt.name.WireScope(), attempt.name.Key)
	return &receipt{db: db, dialect: d.(*dialect), attempt: attempt, id: id[:]}, nil
}

// find returns the result of an earlier attempt, if there is one.
func (r *receipt) find(ctx context.Context) (*pb.Result, error) {
	if r.attempt.PreviousUnknown {
		// A trial insert waits for a receipt that is written but not yet committed. A read would
		// miss that one, and the work would run for nothing.
		tx, err := r.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return nil, receiptError(err, "cannot begin a transaction")
		}
		_, err = r.insert(ctx, tx, r.id, &pb.Result{})
		tx.Rollback()
		if err != nil {
			return nil, err
		}
	}
	return r.read(ctx)
}

// read runs outside the work's transaction, so it sees only what is committed, and the latest of that.
func (r *receipt) read(ctx context.Context) (*pb.Result, error) {
	var stored fingerprints
	var version int
	var data []byte
	err := r.db.QueryRowContext(ctx, r.dialect.read, r.id).Scan(&stored.basic, &version, &data)
	if errors.Is(err, sql.ErrNoRows) {
		return nil, nil
	} else if err != nil {
		return nil, receiptError(err, "cannot read semel_receipts, which CreateReceiptTable makes")
	}
	if version != resultVersion && version != pendingVersion {
		return nil, receiptError(nil, "the receipt has version %d, which needs a newer client", version)
	}
	result := &pb.Result{}
	if err := proto.Unmarshal(data, result); err != nil {
		return nil, receiptError(err, "the receipt is damaged")
	}
	stored.strict = takeStrictFingerprint(result)
	name := r.attempt.name.describe()
	if !stored.matches(r.attempt.fingerprints) {
		return nil, newError(ErrMismatch, "MISMATCH", "%s has a receipt for another payload", name)
	}
	if version == pendingVersion {
		return nil, newError(ErrOutcomeUnknown, "HELD", "%s is held: an earlier attempt committed, and left no result", name)
	}
	return result, nil
}

func takeStrictFingerprint(result *pb.Result) (strict string) {
	for fields := result.ProtoReflect().GetUnknown(); len(fields) > 0; {
		number, kind, size := protowire.ConsumeField(fields)
		if number == strictField && kind == protowire.BytesType {
			strict, _ = protowire.ConsumeString(fields[protowire.SizeTag(number):])
		}
		fields = fields[size:]
	}
	result.ProtoReflect().SetUnknown(nil)
	return strict
}

// insert returns false if the row is there already. With no result, it writes a pending receipt.
func (r *receipt) insert(ctx context.Context, q querier, id []byte, result *pb.Result) (bool, error) {
	a, version := r.attempt, resultVersion
	if result == nil {
		version = pendingVersion
	}
	data, err := proto.MarshalOptions{}.MarshalAppend([]byte{}, result)
	if err != nil {
		return false, receiptError(err, "cannot encode the receipt")
	}
	if strict := a.fingerprints.strict; strict != "" {
		data = protowire.AppendString(protowire.AppendTag(data, strictField, protowire.BytesType), strict)
	}
	inserted, err := changesARow(q.ExecContext(ctx, r.dialect.insert,
		id, a.client.config.Namespace, a.name.WireScope(), a.name.Key, a.fingerprints.basic, version, data))
	if err != nil {
		return false, receiptError(err, "cannot write to semel_receipts")
	}
	return inserted, nil
}

// mark notes what will show whether the work kept to this transaction.
func (r *receipt) mark(ctx context.Context, tx *sql.Tx) (err error) {
	if r.dialect == postgres {
		return tx.QueryRowContext(ctx, `SELECT txid_current()`).Scan(&r.transactionID)
	}
	r.marker = make([]byte, len(r.id))
	rand.Read(r.marker)
	_, err = r.insert(ctx, tx, r.marker, &pb.Result{})
	return err
}

// unmark says whether the marked transaction is still the open one.
func (r *receipt) unmark(ctx context.Context, tx *sql.Tx) (same bool, err error) {
	if r.dialect == postgres {
		err = tx.QueryRowContext(ctx, `SELECT txid_current() = $1`, r.transactionID).Scan(&same)
		return same, err
	}
	return r.deleteMarker(ctx, tx)
}

// committed says whether the marked transaction, which is over, has committed without its receipt.
func (r *receipt) committed(ctx context.Context) (committed bool, err error) {
	if r.dialect == postgres {
		query := `SELECT txid_status($1) IS NOT DISTINCT FROM 'committed'`
		err = r.db.QueryRowContext(ctx, query, r.transactionID).Scan(&committed)
		return committed, err
	}
	return r.deleteMarker(ctx, r.db)
}

func (r *receipt) deleteMarker(ctx context.Context, q querier) (bool, error) {
	return changesARow(q.ExecContext(ctx, `DELETE FROM semel_receipts WHERE id = ?`, r.marker))
}

// commit adds the receipt and commits. It returns false if a rival's receipt got there first.
func (r *receipt) commit(ctx context.Context, tx *sql.Tx, result *pb.Result) (bool, error) {
	if same, err := r.unmark(ctx, tx); err != nil {
		return false, receiptError(err, "the work's transaction is over or has failed")
	} else if !same {
		return false, errEnded
	}
	if won, err := r.insert(ctx, tx, r.id, result); !won {
		return false, err
	}
	if err := tx.Commit(); err != nil {
		return false, receiptError(err, "the commit failed")
	}
	return true, nil
}

func changesARow(result sql.Result, err error) (bool, error) {
	if err != nil {
		return false, err
	}
	count, err := result.RowsAffected()
	return count > 0, err
}
