package semel

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	pb "semel/gen/semel/v1"
)

// TransactionWork does an operation in a transaction, which it neither commits nor rolls back.
type TransactionWork[T any] func(ctx context.Context, tx *sql.Tx, attempt *Attempt) (T, error)

// OnceInTransaction is Once for work in PostgreSQL, MySQL or MariaDB. It begins a transaction, hands
// it to the work, and commits it together with a receipt that holds the result. So the work's rows
// are committed once, wherever the process dies. It takes no OnUnknown, since a retry reads the
// receipt. CreateReceiptTable makes the table.
//
// An error rolls the work back. A retry then runs it again, unless the error is Final.
func OnceInTransaction[T any](ctx context.Context, client *Client, db *sql.DB, options Options, work TransactionWork[T]) (value T, err error) {
	if db == nil || work == nil {
		return value, invalid("db and work must not be nil")
	}
	if options.OnUnknown != 0 {
		return value, invalid("OnceInTransaction takes no OnUnknown, since its receipt says what happened")
	}
	options.OnUnknown = Reconcile
	return protect(ctx, client, options, true, func(workCtx context.Context, attempt *Attempt) (value T, err error) {
		t := transaction[T]{client: client, attempt: attempt, caller: ctx, options: options}
		var found *pb.Result
		if t.receipt, err = client.newReceipt(workCtx, db, attempt); err == nil {
			found, err = t.receipt.find(workCtx)
		}
		if found != nil || err != nil {
			return t.conclude(found, err)
		}
		attempt.source = pb.Source_SOURCE_WORK
		return t.run(workCtx, work)
	})
}

// transaction is one granted call of OnceInTransaction. The receipt is written last. So an owner
// that stalls in its work does not block its successor, and finds the successor's receipt in its way
// when it wakes. Semel is told only of a receipt that is known to be committed.
type transaction[T any] struct {
	client  *Client
	attempt *Attempt
	receipt *receipt
	caller  context.Context
	options Options
}

func (t transaction[T]) run(ctx context.Context, work TransactionWork[T]) (value T, err error) {
	tx, err := t.receipt.db.BeginTx(ctx, &sql.TxOptions{Isolation: t.options.Isolation})
	if err == nil {
		defer tx.Rollback()
		err = t.receipt.mark(ctx, tx)
	}
	if err != nil {
		return t.conclude(nil, receiptError(err, "cannot begin a transaction"))
	}
	if value, err = work(ctx, tx, t.attempt); err == nil {
		result := resultOf(t.client, t.attempt.name, value)
		var won bool
		if won, err = t.receipt.commit(ctx, tx, result); won {
			t.record(result)
			return value, nil
		} else if err == nil {
			err = receiptError(nil, "another attempt's receipt was in the way, and is gone")
		}
	}
	tx.Rollback()
	return t.afterRollback(err)
}

// afterRollback lets a receipt settle the key before the error does. An owner that wakes late often
// fails on its successor's rows, and a commit that failed may have landed.
func (t transaction[T]) afterRollback(cause error) (none T, _ error) {
	// The work's context may be the reason that it failed.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.caller), t.client.config.Timeout)
	defer cancel()
	r, request := t.receipt, t.client.classify(t.attempt.name, cause)

	committed, err := r.committed(ctx)
	var wrote bool
	switch ended := committed || cause == errEnded; {
	case ended: // Some of its writes may stand, so a pending receipt forbids a second run.
		if wrote, err = r.insert(ctx, r.db, r.id, nil); wrote {
			t.hold()
			if cause != errEnded {
				cause = fmt.Errorf("%w: %w", errEnded, settle(cause))
			}
			return none, cause
		}
	case err == nil && request.Result != nil:
		request.Result.Failed = true
		if wrote, err = r.insert(ctx, r.db, r.id, request.Result); wrote {
			t.record(request.Result)
			return none, settle(cause)
		}
	}
	if err == nil {
		var found *pb.Result
		if found, err = r.read(ctx); found != nil || errors.Is(err, ErrMismatch) || errors.Is(err, ErrOutcomeUnknown) {
			return t.conclude(found, err)
		}
	}
	if err != nil || request.Result != nil { // The next attempt reads the receipt.
		request.Kind, request.Result = pb.FailureKind_FAILURE_KIND_UNKNOWN, nil
	}
	t.attempt.fail(t.caller, request)
	return none, settle(cause)
}

// conclude ends an attempt that committed nothing, by another attempt's receipt or the lack of one.
func (t transaction[T]) conclude(found *pb.Result, err error) (none T, _ error) {
	switch {
	case found != nil:
		t.attempt.source = pb.Source_SOURCE_RECEIPT
		t.record(found)
		return replay[T](t.attempt.name, found)
	case errors.Is(err, ErrOutcomeUnknown):
		t.hold()
	default: // A key that Semel had forgotten must not stay tied to a payload that its receipt refuses.
		t.attempt.fail(t.caller, &pb.FailRequest{
			Kind: pb.FailureKind_FAILURE_KIND_RETRYABLE, Message: "its receipt refused it", Unbind: true,
		})
	}
	return none, err
}

// hold lists the key as held. Semel takes it that a receipt settles any doubt, so the key is claimed
// once more with none. If that fails, the pending receipt still forbids a second run.
func (t transaction[T]) hold() {
	unknown := func() *pb.FailRequest {
		return &pb.FailRequest{Kind: pb.FailureKind_FAILURE_KIND_UNKNOWN, Message: "committed with no result"}
	}
	t.attempt.fail(t.caller, unknown())
	options := t.options
	options.Wait = NoWait
	if again, _ := t.client.claim(t.caller, options, false); again.GetOutcome() == pb.Outcome_OUTCOME_ACQUIRED {
		t.client.newAttempt(t.attempt.name, again, func() {}).fail(t.caller, unknown())
	}
}

// record tells Semel. The receipt stands whatever Semel says, so the caller waits only briefly.
func (t transaction[T]) record(result *pb.Result) {
	a := t.attempt
	operation := t.client.completion(a.name, a.token, result)
	if result.Failed {
		operation = t.client.failure(a.name, a.token, &pb.FailRequest{Kind: pb.FailureKind_FAILURE_KIND_FINAL, Result: result})
	}
	a.end(t.caller, operation, min(endingGrace, t.client.config.RecordTimeout))
}
