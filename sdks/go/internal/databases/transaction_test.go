// These test OnceInTransaction on real drivers, which the client's own module must not depend on.
// They need a server at SEMEL_ADDRESS, and empty databases at POSTGRES_URL and MYSQL_DSN.
package databases

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"

	"semel"
)

func TestTransactions(t *testing.T) {
	for driver, variable := range map[string]string{"pgx": "POSTGRES_URL", "mysql": "MYSQL_DSN"} {
		t.Run(driver, func(t *testing.T) { testTransactions(t, driver, os.Getenv(variable)) })
	}
}

func testTransactions(t *testing.T, driver, address string) {
	ctx := t.Context()
	client, clientErr := semel.NewClient(semel.Config{Timeout: time.Minute})
	db, err := sql.Open(driver, address)
	if err = errors.Join(clientErr, err); err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	defer db.Close()
	if _, err := db.Exec("CREATE TABLE payments (amount int)"); err != nil {
		t.Fatal(err)
	}
	options := semel.Options{Operation: "pay", Scope: semel.AllAccounts, Key: rand.Text(), Payload: time.Now()}
	// pay checks the error, and how many rows all calls have left.
	pay := func(want error, rows int, then func(*sql.Tx) error) error {
		t.Helper()
		_, err := semel.OnceInTransaction(ctx, client, db, options, func(ctx context.Context, tx *sql.Tx, _ *semel.Attempt) (int, error) {
			if _, err := tx.ExecContext(ctx, "INSERT INTO payments VALUES (1)"); err != nil {
				return 0, err
			}
			return 1, then(tx)
		})
		var got int
		if countErr := db.QueryRow("SELECT count(*) FROM payments").Scan(&got); !errors.Is(err, want) || got != rows {
			t.Errorf("got %v and %d rows (%v), want %v and %d", err, got, countErr, want, rows)
		}
		return err
	}
	succeed := func(*sql.Tx) error { return nil }

	if err := pay(semel.ErrReceipt, 0, succeed); !strings.Contains(err.Error(), "CreateReceiptTable") {
		t.Errorf("with no table: got %v", err)
	}
	if err := errors.Join(semel.CreateReceiptTable(ctx, db), semel.CreateReceiptTable(ctx, db)); err != nil {
		t.Fatal(err)
	}
	pay(semel.ErrReceipt, 0, (*sql.Tx).Rollback)
	func() {
		defer func() { recover() }()
		pay(nil, 0, func(*sql.Tx) error { panic("boom") })
	}()
	options.Isolation = sql.LevelSerializable
	pay(nil, 1, func(tx *sql.Tx) error {
		if driver != "pgx" {
			return nil
		}
		return tx.QueryRow("SELECT 1 WHERE current_setting('transaction_isolation') = 'serializable'").Scan(new(int))
	})
	options.Payload = options.Payload.(time.Time).In(time.FixedZone("JST", 9*3600))
	pay(nil, 1, succeed)

	options.Key = rand.Text()
	pay(semel.ErrReceipt, 2, (*sql.Tx).Commit)
	pay(semel.ErrOutcomeUnknown, 2, succeed)
}
