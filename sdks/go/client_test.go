package semel_test

// These need a server at SEMEL_ADDRESS. What every client must do is in sdks/conformance.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"semel"
)

var background = context.Background()

func connect(t *testing.T, config semel.Config) (*semel.Client, semel.Options) {
	t.Helper()
	if os.Getenv("SEMEL_ADDRESS") == "" {
		t.Fatal("set SEMEL_ADDRESS to a server that tests may write to")
	}
	config.Timeout = time.Minute
	client, err := semel.NewClient(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	key := fmt.Sprint(t.Name(), time.Now().UnixNano())
	return client, semel.Options{Operation: "charge", Scope: "acct_1", Key: key, Payload: 100, OnUnknown: semel.Hold}
}

func returning[T any](value T, err error) semel.Work[T] {
	return func(context.Context, *semel.Attempt) (T, error) { return value, err }
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestTheLowLevelCalls(t *testing.T) {
	client, options := connect(t, semel.Config{})
	claim := must(client.Claim(background, options))
	if claim.Outcome != semel.OutcomeAcquired || strings.Contains(fmt.Sprintf("%+v", claim), claim.Token) {
		t.Fatalf("got %v", claim)
	}
	checkpoint := &semel.Checkpoint{Sequence: 3, Data: []byte("half")}
	if lease := must(client.Renew(background, claim.Name, claim.Token, time.Hour, checkpoint)); lease != time.Hour {
		t.Errorf("the lease is %v", lease)
	}
	if err := client.Fail(background, claim.Name, claim.Token, semel.Failure{Kind: semel.FailureUnknown, Message: "timeout"}); err != nil {
		t.Fatal(err)
	}
	record := must(client.Lookup(background, claim.Name, semel.LookupOptions{Payload: 101}))
	if record.State != semel.StateUnknown || !record.Held || *record.Matches || record.Message != "timeout" {
		t.Errorf("got %+v", record)
	}

	options.OnUnknown = semel.Reconcile
	second := must(client.Claim(background, options))
	if !second.PreviousUnknown || !reflect.DeepEqual(second.Checkpoint, checkpoint) {
		t.Errorf("got %v", second.Checkpoint)
	}
	if _, err := client.Complete(background, claim.Name, claim.Token, semel.Result{}); !errors.Is(err, semel.ErrLeaseLost) {
		t.Errorf("the old token got %v", err)
	}
	// The header is Latin-1, which a protobuf string cannot hold.
	result := semel.Result{Code: 201, Headers: []semel.Header{{"a", "café"}, {"b", "caf\xe9"}}, Body: []byte{0xff}}
	if expires := must(client.Complete(background, second.Name, second.Token, result)); !expires.After(time.Now()) {
		t.Errorf("it expires at %v", expires)
	}
	if got := must(client.Claim(background, options)).Result; !reflect.DeepEqual(*got, result) {
		t.Errorf("got %+v", got)
	}
}

func TestBadOptionsAreRefusedBeforeTheClaim(t *testing.T) {
	client, good := connect(t, semel.Config{})
	for word, spoil := range map[string]func(*semel.Options){
		"OnUnknown":   func(o *semel.Options) { o.OnUnknown = 0 },
		"Reconciled":  func(o *semel.Options) { o.OnUnknown = semel.Reconcile },
		"Operation":   func(o *semel.Options) { o.Operation = "" },
		"Key":         func(o *semel.Options) { o.Key = "\xff" },
		"Scope":       func(o *semel.Options) { o.Scope = strings.Repeat("x", 512) },
		"AllAccounts": func(o *semel.Options) { o.Scope = "" },
		"Payload":     func(o *semel.Options) { o.Payload = nil },
		"Fingerprint": func(o *semel.Options) { o.Fingerprint = "both" },
		"Wait":        func(o *semel.Options) { o.Wait = time.Hour },
		"lease":       func(o *semel.Options) { o.Lease = 30 },
	} {
		options := good
		spoil(&options)
		if _, err := semel.Once(background, client, options, returning(1, nil)); !errors.Is(err, semel.ErrInvalidArgument) || !strings.Contains(err.Error(), word) {
			t.Errorf("%s: got %v", word, err)
		}
	}
	if _, err := semel.Once(background, client, good, returning(make(chan int), nil)); !errors.Is(err, semel.ErrInvalidArgument) {
		t.Errorf("a channel: got %v", err)
	}
	if got := must(semel.Once(background, client, good, returning(2, nil))); got != 2 {
		t.Errorf("got %v", got)
	}
}

func TestAFinalErrorLooksTheSameToTheFirstCallAndItsRetry(t *testing.T) {
	client, options := connect(t, semel.Config{})
	declined := errors.New("no funds")
	for i := 0; i < 2; i++ {
		_, err := semel.Once(background, client, options, returning(0, fmt.Errorf("charging: %w", semel.Final("Declined", fmt.Errorf("visa: %w", declined), nil))))
		var stored *semel.StoredError
		if !errors.Is(err, semel.ErrStored) || !errors.As(err, &stored) || stored.Error() != "Declined: visa: no funds" || !errors.Is(err, declined) || errors.Is(err, errors.New("no card")) {
			t.Errorf("call %d got %v", i, err)
		}
	}
}

func TestAnInnerCallsWordDoesNotDecideTheOuterOne(t *testing.T) {
	client, outer := connect(t, semel.Config{})
	inner := outer
	inner.Operation = "notify"
	_, err := semel.Once(background, client, outer, func(ctx context.Context, _ *semel.Attempt) (int, error) {
		return semel.Once(ctx, client, inner, returning(0, fmt.Errorf("dialling: %w", semel.Retryable(net.ErrClosed))))
	})
	if !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v", err)
	}
	if _, err := semel.Once(background, client, outer, returning(1, nil)); !errors.Is(err, semel.ErrOutcomeUnknown) {
		t.Errorf("the outer retry got %v", err)
	}
	must(semel.Once(background, client, inner, returning(1, nil)))
}

func TestAPanicGoesOnAndLeavesTheOutcomeUnknown(t *testing.T) {
	client, options := connect(t, semel.Config{})
	defer func() {
		cause := recover()
		options.Wait = semel.NoWait
		if _, err := semel.Once(background, client, options, returning(1, nil)); cause != "boom" || !errors.Is(err, semel.ErrOutcomeUnknown) {
			t.Errorf("got %v, then %v", cause, err)
		}
	}()
	semel.Once(background, client, options, func(context.Context, *semel.Attempt) (int, error) { panic("boom") })
}

type traceKey struct{}

func TestWorkKeepsItsCallersValuesAndDeadlineAndOutlastsAHangUp(t *testing.T) {
	client, options := connect(t, semel.Config{CancelGrace: time.Hour})
	deadline := time.Now().Add(time.Hour)
	caller, hangUp := context.WithDeadline(context.WithValue(background, traceKey{}, "span"), deadline)
	defer hangUp()
	semel.Once(caller, client, options, func(ctx context.Context, attempt *semel.Attempt) (string, error) {
		hangUp()
		if got, _ := ctx.Deadline(); !got.Equal(deadline) || ctx.Value(traceKey{}) != "span" {
			t.Errorf("the work got %v", ctx)
		}
		return "paid", attempt.SaveCheckpoint(ctx, "charged")
	})
	if got := must(semel.Once(background, client, options, returning("again", nil))); got != "paid" {
		t.Errorf("got %q", got)
	}
}

func TestWorkIsCancelledAfterItsGrace(t *testing.T) {
	for _, grace := range []time.Duration{-1, time.Millisecond} {
		client, options := connect(t, semel.Config{CancelGrace: grace})
		caller, hangUp := context.WithCancel(background)
		_, err := semel.Once(caller, client, options, func(ctx context.Context, _ *semel.Attempt) (int, error) {
			hangUp()
			<-ctx.Done()
			return 0, ctx.Err()
		})
		if _, retry := semel.Once(background, client, options, returning(1, nil)); err != context.Canceled || !errors.Is(retry, semel.ErrOutcomeUnknown) {
			t.Errorf("got %v, then %v", err, retry)
		}
	}
}

func TestAContextEndsTheWaitForAServerThatIsSilent(t *testing.T) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	client, options := connect(t, semel.Config{Address: listener.Addr().String(), RecordTimeout: time.Millisecond})
	ctx, cancel := context.WithTimeout(background, 100*time.Millisecond)
	defer cancel()
	if _, err := semel.Once(ctx, client, options, returning(1, nil)); err != context.DeadlineExceeded {
		t.Errorf("got %v", err)
	}
}

func TestMoreCallsAtOnceThanOneRequestHolds(t *testing.T) {
	client, options := connect(t, semel.Config{})
	var running sync.WaitGroup
	for i := 0; i < 1200; i++ {
		options, want := options, fmt.Sprint(i)
		if options.Key += want; i < 6 {
			want = strings.Repeat(want, 1_000_000)
		}
		running.Add(1)
		go func() {
			defer running.Done()
			for _, value := range []string{want, "a second run"} {
				if got, err := semel.Once(background, client, options, returning(value, nil)); got != want || err != nil {
					t.Errorf("got %.20q, %v", got, err)
				}
			}
		}()
	}
	running.Wait()
}
