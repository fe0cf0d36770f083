package semel

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	pb "semel/gen/semel/v1"
)

// Work does an operation. An error means that it may have acted, unless Final or Retryable marks it.
type Work[T any] func(ctx context.Context, attempt *Attempt) (T, error)

// Reconciler finds out whether an earlier attempt acted, and returns that attempt's result if so.
type Reconciler[T any] func(ctx context.Context, attempt *Attempt) (value T, acted bool, err error)

// Once runs work for the first call with a key, and returns its result to every retry. The result
// is stored as JSON. Use struct{} for work that has none.
//
// If ctx ends before the work starts, Once returns ctx.Err() and the key stays free. The work's
// context has ctx's values and deadline. It is cancelled when another attempt takes the key, and
// Config.CancelGrace after ctx is, since work that is cut off leaves its outcome unknown. Once
// always waits for the work, and its ending is always sent.
func Once[T any](ctx context.Context, client *Client, options Options, work Work[T]) (value T, err error) {
	if options.OnUnknown != Retry && options.OnUnknown != Hold {
		return value, invalid("say what to do when an attempt may have acted: OnUnknown: semel.Retry runs " +
			"the work again, and semel.Hold keeps the key until someone finds out. Or call OnceReconciled")
	}
	return once(ctx, client, options, nil, work)
}

// OnceReconciled is Once for work whose outcome can be looked up. After an attempt that may have
// acted it asks reconcile, and runs the work only if nothing happened. It needs no OnUnknown.
func OnceReconciled[T any](ctx context.Context, client *Client, options Options, reconcile Reconciler[T], work Work[T]) (value T, err error) {
	if reconcile == nil {
		return value, invalid("reconcile must not be nil")
	}
	options.OnUnknown = Reconcile
	return once(ctx, client, options, reconcile, work)
}

func once[T any](ctx context.Context, c *Client, options Options, reconcile Reconciler[T], work Work[T]) (value T, err error) {
	if work == nil {
		return value, invalid("work must not be nil")
	}
	return protect(ctx, c, options, false, func(workCtx context.Context, attempt *Attempt) (value T, err error) {
		acted := false
		if attempt.PreviousUnknown && reconcile != nil {
			value, acted, err = reconcile(workCtx, attempt)
			err = settle(err) // An error while finding out says nothing of what the earlier attempt did.
			attempt.source = pb.Source_SOURCE_WORK
			if acted {
				attempt.source = pb.Source_SOURCE_RECONCILED
			}
		}
		if err == nil && !acted {
			value, err = work(workCtx, attempt)
		}
		if err != nil {
			attempt.fail(ctx, c.classify(attempt.name, err))
			return value, settle(err)
		}
		if failure := attempt.complete(ctx, resultOf(c, attempt.name, value)); failure != nil {
			return value, failure.asUnrecorded()
		}
		return value, nil
	})
}

// protect claims the key, and calls run if it is granted. Unless it panics, run ends the attempt.
func protect[T any](ctx context.Context, c *Client, options Options, hasReceipt bool, run Work[T]) (value T, err error) {
	switch kind := reflect.TypeFor[T]().Kind(); {
	case options.Operation == "":
		return value, invalid(`name the work, as in Operation: "charge"`)
	case kind == reflect.Chan || kind == reflect.Func:
		return value, invalid("work that returns a %v is not finished when it returns, so it cannot be protected", kind)
	}
	if options.Wait == 0 {
		options.Wait = defaultWait(options.Lease)
	}
	name := options.name()
	claim, err := c.claim(ctx, options, hasReceipt)
	switch {
	case err != nil:
		return value, err
	case claim.GetOutcome() == pb.Outcome_OUTCOME_REPLAY:
		return replay[T](name, claim.Result)
	case claim.GetOutcome() != pb.Outcome_OUTCOME_ACQUIRED:
		return value, refusal(name, claim.ClaimResponse)
	case ctx.Err() != nil:
		c.withdraw(name, claim.Token, "")
		return value, ctx.Err()
	}

	workCtx, stopWork := workContext(ctx, c.config.CancelGrace)
	defer stopWork()
	attempt := c.newAttempt(name, claim, stopWork)
	defer func() {
		if !attempt.ending { // The work panicked, or ended its goroutine.
			attempt.fail(ctx, &pb.FailRequest{Kind: pb.FailureKind_FAILURE_KIND_UNKNOWN, Message: "panic"})
		}
	}()
	return run(workCtx, attempt)
}

// resultOf never fails: the work has run, and must be recorded as finished whatever it returned.
func resultOf[T any](c *Client, name Name, value T) *pb.Result {
	result, lost := storeValue(value)
	if lost != nil {
		c.config.Logf("semel: retries of %s will get ErrResultOmitted, since its %T cannot be stored: %v", name.describe(), value, lost)
		return &pb.Result{Omitted: true}
	}
	return result
}

// defaultWait outlasts one lease, so that a duplicate takes over from an owner that has died.
func defaultWait(lease time.Duration) time.Duration {
	if lease == 0 { // Only the server knows the namespace's.
		return longestWait
	}
	return min(max(lease+5*time.Second, 10*time.Second), longestWait)
}

func refusal(name Name, response *pb.ClaimResponse) error {
	switch outcome := response.GetOutcome(); outcome {
	case pb.Outcome_OUTCOME_IN_PROGRESS:
		err := newError(ErrInProgress, "IN_PROGRESS", "%s is in progress", name.describe())
		err.RetryAfter = response.RetryAfter.AsDuration()
		return err
	case pb.Outcome_OUTCOME_MISMATCH:
		return newError(ErrMismatch, "MISMATCH", "%s was first used with another payload", name.describe())
	case pb.Outcome_OUTCOME_EXPIRED:
		return newError(ErrExpired, "EXPIRED", "%s was used, and its result is no longer kept", name.describe())
	case pb.Outcome_OUTCOME_HELD:
		return newError(ErrOutcomeUnknown, "HELD", "%s is held: an earlier attempt may have acted", name.describe())
	default:
		return newError(nil, "", "%s got outcome %d, which this client does not know", name.describe(), outcome)
	}
}

func workContext(caller context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	if grace < 0 || caller.Done() == nil {
		return context.WithCancel(caller)
	}
	var ctx context.Context
	var cancel context.CancelFunc
	if deadline, ok := caller.Deadline(); ok {
		ctx, cancel = context.WithDeadline(context.WithoutCancel(caller), deadline)
	} else {
		ctx, cancel = context.WithCancel(context.WithoutCancel(caller))
	}
	go func() {
		select {
		case <-caller.Done():
			timer := time.AfterFunc(grace, cancel)
			<-ctx.Done()
			timer.Stop()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

// Final marks an error of the work as the operation's answer, such as a declined card. This call
// and every retry return a *StoredError with typeName, err's message and data, which may be nil.
func Final(typeName string, err error, data map[string]any) error {
	stored := &StoredError{TypeName: typeName, Data: data, cause: err}
	if err != nil {
		stored.Message = err.Error()
	}
	return &marked{stored, pb.FailureKind_FAILURE_KIND_FINAL}
}

// Retryable marks an error of the work as meaning that nothing happened, so a retry runs the work.
// It returns nil for nil.
func Retryable(err error) error {
	if err == nil {
		return nil
	}
	return &marked{err, pb.FailureKind_FAILURE_KIND_RETRYABLE}
}

// marked is an error with the work's word on what it means.
type marked struct {
	error
	kind pb.FailureKind
}

func (m *marked) Unwrap() error { return m.error }

// findMark follows single wrapping only. Of joined errors, one may be from a step that acted.
func findMark(err error) *marked {
	for ; err != nil; err = errors.Unwrap(err) {
		if mark, ok := err.(*marked); ok {
			return mark
		}
	}
	return nil
}

func (c *Client) classify(name Name, err error) *pb.FailRequest {
	// Only the type is noted, because operators read the note and messages hold user data.
	request := &pb.FailRequest{Kind: pb.FailureKind_FAILURE_KIND_UNKNOWN, Message: truncate(fmt.Sprintf("%T", err), 255)}
	mark := findMark(err)
	if mark == nil {
		return request
	}
	request.Kind, request.Message = mark.kind, truncate(fmt.Sprintf("%T", mark.error), 255)
	if mark.kind == pb.FailureKind_FAILURE_KIND_FINAL {
		var lost error
		if request.Result, lost = storeError(mark.error.(*StoredError)); lost != nil {
			c.config.Logf("semel: the final error of %s is stored without its data: %v", name.describe(), lost)
		}
	}
	return request
}

// settled is an error that has ended one attempt, and must not decide another's. A nested call's
// "nothing happened" or "the work ran" is not true of the work around it.
type settled struct{ cause error }

func settle(err error) error {
	if findMark(err) == nil && !errors.Is(err, ErrUnrecorded) {
		return err
	}
	return settled{err}
}

func (s settled) Error() string        { return s.cause.Error() }
func (s settled) Is(target error) bool { return target != ErrUnrecorded && errors.Is(s.cause, target) }
func (s settled) As(target any) bool   { return errors.As(s.cause, target) }
