package semel

import (
	"context"
	"database/sql"
	"regexp"
	"strings"
)

// dialect is one database's statements for the table of receipts, which every language shares.
// docs/reference/client-formats.md specifies it.
type dialect struct {
	tableExists string
	// lockSchema, if set, lets many workers run createTable at once.
	lockSchema  string
	createTable []string
	read        string
	// insert waits for any open transaction that has inserted the same id, and changes no row if
	// that one won.
	insert string
}

var postgres = &dialect{
	tableExists: `SELECT to_regclass('semel_receipts') IS NOT NULL`,
	lockSchema:  `SELECT pg_advisory_xact_lock(hashtext('semel_receipts'))`,
	createTable: []string{`CREATE TABLE IF NOT EXISTS semel_receipts (
		id          bytea PRIMARY KEY,
		namespace   text NOT NULL,
		scope       text NOT NULL,
		key         text NOT NULL,
		fingerprint text NOT NULL,
		version     smallint NOT NULL,
		result      bytea NOT NULL,
		created_at  timestamptz NOT NULL DEFAULT clock_timestamp()
	)`, `CREATE INDEX IF NOT EXISTS semel_receipts_by_age ON semel_receipts (namespace, created_at)`},
	read: `SELECT fingerprint, version, result FROM semel_receipts WHERE id = $1`,
	// Semel is told of the receipt's commit, so the insert makes that commit durable.
	insert: `INSERT INTO semel_receipts (id, namespace, scope, key, fingerprint, version, result)
		SELECT $1, $2, $3, $4, $5, $6, $7
		WHERE set_config('synchronous_commit',
			replace(current_setting('synchronous_commit'), 'off', 'on'), true) IS NOT NULL
		ON CONFLICT (id) DO NOTHING`,
}

var mysql = &dialect{
	tableExists: `SELECT count(*) > 0 FROM information_schema.tables
		WHERE table_schema = DATABASE() AND table_name = 'semel_receipts'`,
	createTable: []string{`CREATE TABLE IF NOT EXISTS semel_receipts (
		id          binary(32) PRIMARY KEY,
		namespace   varchar(255) NOT NULL,
		scope       text NOT NULL,
		` + "`key`" + `       text NOT NULL,
		fingerprint text NOT NULL,
		version     smallint NOT NULL,
		result      mediumblob NOT NULL,
		created_at  datetime(6) NOT NULL,
		INDEX semel_receipts_by_age (namespace, created_at)
	) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin`},
	read: `SELECT fingerprint, version, result FROM semel_receipts WHERE id = ?`,
	insert: "INSERT IGNORE INTO semel_receipts (id, namespace, scope, `key`, fingerprint, version, result, created_at) " +
		"VALUES (?, ?, ?, ?, ?, ?, ?, UTC_TIMESTAMP(6))",
}

var mysqlVersion = regexp.MustCompile(`^\d+\.\d+\.\d+`)

// dialectOf asks the database, since a tracer's wrapper hides which driver is in use.
func dialectOf(ctx context.Context, db *sql.DB) (*dialect, error) {
	var version string
	err := db.QueryRowContext(ctx, `SELECT version()`).Scan(&version)
	switch {
	case err != nil:
		return nil, receiptError(err, "receipts need PostgreSQL, MySQL or MariaDB, and the database did not give its version")
	case strings.HasPrefix(version, "PostgreSQL"):
		return postgres, nil
	case mysqlVersion.MatchString(version):
		return mysql, nil
	}
	return nil, receiptError(nil, "receipts need PostgreSQL, MySQL or MariaDB, not %q", version)
}

// CreateReceiptTable makes the table semel_receipts if it is missing. Many workers may call it at once.
func CreateReceiptTable(ctx context.Context, db *sql.DB) error {
	d, err := dialectOf(ctx, db)
	if err != nil {
		return err
	}
	// Making an index would block the table's writers even when the index is there.
	var exists bool
	if err := db.QueryRowContext(ctx, d.tableExists).Scan(&exists); err != nil || exists {
		return err
	}
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	for _, statement := range append([]string{d.lockSchema}, d.createTable...) {
		if statement == "" {
			continue
		}
		if _, err := tx.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return tx.Commit()
}
