// Command conformance is the Go client's driver. sdks/conformance/README.md has the protocol.
package main

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"

	"semel"
)

// command is one line of input. Its durations count milliseconds.
type command struct {
	Call, Do                         string
	Namespace                        string
	Env, Labels                      map[string]string
	Timeout                          time.Duration  `json:"timeout_ms"`
	RecordTimeout                    time.Duration  `json:"record_timeout_ms"`
	OnUnknown                        string         `json:"on_unknown"`
	Lease                            time.Duration  `json:"lease_ms"`
	Wait                             *time.Duration `json:"wait_ms"`
	Operation, Scope, Key, Payload   string
	Value, Kind, Message, Data, Step string
	Receipt, Statement               string
}

type fields = map[string]any

// call is one Once, whose work does what later commands say.
type call struct {
	name     string
	ctx      context.Context
	cancel   context.CancelFunc
	commands chan command
}

var (
	errWork            = errors.New("a secret")
	errNothingHappened = errors.New("nothing happened")
	output             sync.Mutex
)

func main() {
	var client *semel.Client
	var refusal error
	calls := map[string]*call{}
	for input := json.NewDecoder(os.Stdin); ; {
		var c command
		if input.Decode(&c) != nil {
			return
		}
		switch c.Do {
		case "open":
			client, refusal = open(c)
		case "close":
			if client != nil {
				client.Close()
			}
			say(c.Call, "closed", fields{})
		case "once":
			ctx, cancel := context.WithCancel(context.Background())
			calls[c.Call] = &call{c.Call, ctx, cancel, make(chan command, 16)}
			if refusal != nil {
				say(c.Call, "raised", describe(refusal, nil))
			} else {
				go calls[c.Call].run(client, c)
			}
		case "derive_key":
			say(c.Call, "downstream_key", fields{"key": semel.DownstreamKey(c.Namespace, c.Scope, c.Key, c.Step)})
		case "cancel":
			calls[c.Call].cancel()
		default:
			calls[c.Call].commands <- c
		}
	}
}

func open(c command) (*semel.Client, error) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "SEMEL_") {
			os.Unsetenv(name)
		}
	}
	for name, value := range c.Env {
		os.Setenv(name, value)
	}
	return semel.NewClient(semel.Config{
		Timeout:       c.Timeout * time.Millisecond,
		RecordTimeout: c.RecordTimeout * time.Millisecond,
		Logf:          func(string, ...any) {},
	})
}

func (c *call) run(client *semel.Client, once command) {
	options := semel.Options{
		Operation: once.Operation,
		Scope:     cmp.Or(once.Scope, semel.AllAccounts),
		Key:       once.Key,
		Labels:    once.Labels,
		Payload:   json.RawMessage(once.Payload),
		OnUnknown: map[string]semel.OnUnknown{"retry": semel.Retry, "hold": semel.Hold}[once.OnUnknown],
		Lease:     once.Lease * time.Millisecond,
	}
	if payload := read(once.Payload); payload != nil {
		options.Payload = payload
	}
	if once.Wait != nil {
		if options.Wait = *once.Wait * time.Millisecond; options.Wait == 0 {
			options.Wait = semel.NoWait
		}
	}
	work := func(ctx context.Context, attempt *semel.Attempt) (any, error) {
		return c.work(ctx, "work", attempt, nil)
	}
	reconcile := func(ctx context.Context, attempt *semel.Attempt) (any, bool, error) {
		value, err := c.work(ctx, "reconcile", attempt, nil)
		if err == errNothingHappened {
			return nil, false, nil
		}
		return value, true, err
	}
	var value any
	var err error
	if once.Receipt != "" {
		options.OnUnknown = 0
		value, err = c.runInTransaction(client, once.Receipt, options)
	} else if once.OnUnknown == "reconcile" {
		value, err = semel.OnceReconciled(c.ctx, client, options, reconcile, work)
	} else {
		value, err = semel.Once(c.ctx, client, options, work)
	}
	if err != nil {
		say(c.name, "raised", describe(err, value))
	} else {
		say(c.name, "returned", fields{"value": write(value)})
	}
}

func (c *call) runInTransaction(client *semel.Client, address string, options semel.Options) (any, error) {
	driver := "pgx"
	if u, err := url.Parse(address); err == nil && u.Scheme == "mysql" {
		driver, address = "mysql", u.User.String()+"@tcp("+u.Host+")"+u.Path
	}
	db, err := sql.Open(driver, address)
	if err != nil {
		return nil, err
	}
	defer db.Close()
	db.SetMaxOpenConns(1) // A call must never need two connections at once.
	if err := semel.CreateReceiptTable(c.ctx, db); err != nil {
		return nil, err
	}
	return semel.OnceInTransaction(c.ctx, client, db, options, func(ctx context.Context, tx *sql.Tx, attempt *semel.Attempt) (any, error) {
		return c.work(ctx, "work", attempt, tx)
	})
}

func (c *call) work(ctx context.Context, event string, attempt *semel.Attempt, tx *sql.Tx) (any, error) {
	began := fields{"attempt": attempt.Number, "previous_unknown": attempt.PreviousUnknown}
	var saved any
	if found, err := attempt.LoadCheckpoint(&saved); err != nil {
		return nil, err
	} else if found {
		began["checkpoint"] = write(saved)
	}
	say(c.name, event, began)
	for {
		switch next := <-c.commands; next.Do {
		case "return":
			return read(next.Value), nil
		case "return_unstorable":
			return struct{ paid bool }{true}, nil
		case "nothing_happened":
			return nil, errNothingHappened
		case "raise":
			return nil, raised(next)
		case "stop":
			return nil, c.ctx.Err()
		case "sql":
			if _, err := tx.ExecContext(ctx, next.Statement); err != nil {
				return nil, err
			}
			say(c.name, "executed", fields{})
		case "downstream_key":
			say(c.name, "downstream_key", fields{"key": attempt.DownstreamKey(next.Step)})
		case "await_lease_lost":
			if <-ctx.Done(); attempt.LeaseLost() {
				say(c.name, "lease_lost", fields{})
			}
		case "checkpoint":
			if err := attempt.SaveCheckpoint(ctx, read(next.Value)); err != nil {
				say(c.name, "not_saved", describe(err, nil))
			} else {
				say(c.name, "saved", fields{})
			}
		}
	}
}

// cardDeclined is errWork with a message of its own.
type cardDeclined string

func (e cardDeclined) Error() string { return string(e) }
func (e cardDeclined) Unwrap() error { return errWork }

func raised(c command) error {
	switch c.Kind {
	case "final":
		return semel.Final("CardDeclined", cardDeclined(c.Message), read(c.Data).(fields))
	case "retryable":
		return semel.Retryable(errWork)
	}
	return errWork
}

func describe(err error, value any) fields {
	var stored *semel.StoredError
	if errors.As(err, &stored) && stored.Unwrap() == nil {
		return fields{"error": "StoredError", "type": stored.TypeName, "message": stored.Message, "data": write(stored.Data)}
	}
	event := fields{"error": "SemelError"}
	for name, kind := range map[string]error{
		"WorkError":             errWork,
		"Cancelled":             context.Canceled,
		"InProgressError":       semel.ErrInProgress,
		"MismatchError":         semel.ErrMismatch,
		"ExpiredError":          semel.ErrExpired,
		"OutcomeUnknownError":   semel.ErrOutcomeUnknown,
		"ResultOmittedError":    semel.ErrResultOmitted,
		"LeaseLostError":        semel.ErrLeaseLost,
		"UnavailableError":      semel.ErrUnavailable,
		"InvalidArgumentError":  semel.ErrInvalidArgument,
		"UnknownNamespaceError": semel.ErrUnknownNamespace,
		"AuthError":             semel.ErrAuth,
	} {
		if errors.Is(err, kind) {
			event["error"] = name
		}
	}
	if errors.Is(err, semel.ErrReceipt) {
		event["error"] = "ReceiptError"
	}
	if errors.Is(err, semel.ErrUnrecorded) {
		event["unrecorded"], event["value"] = true, write(value)
	}
	return event
}

func read(text string) (value any) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		panic(err)
	}
	return value
}

func write(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

func say(call, event string, rest fields) {
	rest["call"], rest["event"] = call, event
	output.Lock()
	defer output.Unlock()
	os.Stdout.WriteString(write(rest) + "\n")
}
