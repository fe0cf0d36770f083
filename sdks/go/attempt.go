package semel

import (
	"context"
	"errors"
	"sync"
	"time"

	pb "semel/gen/semel/v1"
)

// Once its caller has left, an ending gets this long to land before it goes on in the background.
const endingGrace = 2 * time.Second

// Attempt is what running work knows of its claim. Once makes it, and renews its lease until its
// ending has landed.
type Attempt struct {
	// Number counts the key's grants from 1. It can serve as a fencing token.
	Number int64
	// PreviousUnknown means that an earlier attempt may have acted.
	PreviousUnknown bool

	client       *Client
	name         Name
	token        string
	fingerprints fingerprints
	// source is where the result came from, if it may be an earlier attempt's.
	source pb.Source
	// ending is set once the attempt has begun to end. Only the goroutine of Once uses it.
	ending   bool
	lease    time.Duration
	stopWork context.CancelFunc
	ended    chan struct{}

	mu         sync.Mutex
	renewer    *time.Timer
	leaseEnds  time.Time
	lost       bool
	sequence   int64
	checkpoint *Checkpoint
}

func (c *Client) newAttempt(name Name, grant claimed, stopWork context.CancelFunc) *Attempt {
	lease, since := grant.Lease.AsDuration(), grant.since
	a := &Attempt{
		Number:          grant.Attempt,
		PreviousUnknown: grant.PreviousUnknown,
		client:          c,
		name:            name,
		token:           grant.Token,
		fingerprints:    grant.fingerprints,
		lease:           lease,
		stopWork:        stopWork,
		ended:           make(chan struct{}),
		leaseEnds:       since.Add(lease),
		sequence:        grant.Checkpoint.GetSequence(),
		checkpoint:      readCheckpoint(grant.Checkpoint),
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.renewer = time.AfterFunc(time.Until(since.Add(lease/3)), a.renew)
	return a
}

// DownstreamKey returns an idempotency key for a provider: a UUID that is the same on every
// attempt, and differs for each step.
func (a *Attempt) DownstreamKey(step string) string {
	return DownstreamKey(a.client.config.Namespace, a.name.WireScope(), a.name.Key, step)
}

// LeaseLost says that another attempt has the key, or may have: the lease ran out and is not yet
// renewed.
func (a *Attempt) LeaseLost() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.lost || time.Now().After(a.leaseEnds)
}

// LoadCheckpoint reads the value that this attempt or an earlier one saved last, if there is one.
func (a *Attempt) LoadCheckpoint(into any) (found bool, err error) {
	a.mu.Lock()
	checkpoint := a.checkpoint
	a.mu.Unlock()
	if checkpoint == nil {
		return false, nil
	}
	if err := unmarshal(checkpoint.Data, into); err != nil {
		return true, invalid("the checkpoint does not fit a %T: %v", into, err)
	}
	return true, nil
}

// SaveCheckpoint stores the value as JSON for later attempts. After a takeover it returns
// ErrLeaseLost.
func (a *Attempt) SaveCheckpoint(ctx context.Context, value any) error {
	a.mu.Lock()
	lost := a.lost
	a.mu.Unlock()
	if lost { // The work's context is cancelled, which would hide the reason.
		return newError(ErrLeaseLost, "LEASE_LOST", "another attempt has %s", a.name.describe())
	}
	data, err := marshal(value)
	if err != nil {
		return invalid("the checkpoint cannot be stored: %v", err)
	}
	// A save that timed out may still land, so its sequence is never used again.
	a.mu.Lock()
	a.sequence++
	checkpoint := &Checkpoint{a.sequence, append([]byte(nil), data...)}
	a.mu.Unlock()

	sentAt := time.Now()
	lease, err := a.client.Renew(ctx, a.name, a.token, a.lease, checkpoint)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.note(sentAt.Add(lease), err)
	if err == nil && (a.checkpoint == nil || a.checkpoint.Sequence < checkpoint.Sequence) {
		a.checkpoint = checkpoint
	}
	return err
}

// renew keeps trying through an outage, since a lapsed lease is ours until another attempt takes it.
func (a *Attempt) renew() {
	answer, err := a.client.transport.send(call{
		operation: a.client.renewal(a.name, a.token, a.lease),
		timeout:   a.client.config.Timeout,
		// A stalled replica must not use up a short lease.
		tryTimeout: min(tryTimeout, max(a.lease/4, 300*time.Millisecond)),
		gone:       a.ended,
	}).split()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.note(answer.since.Add(answer.reply.GetRenew().GetLease().AsDuration()), err)
	switch {
	case closed(a.ended) || errors.Is(err, ErrLeaseLost):
	case err != nil:
		a.renewer.Reset(min(a.lease/10, lastBackoff))
	default:
		a.renewer.Reset(time.Until(answer.since.Add(a.lease / 3)))
	}
}

// note learns from a Renew. The lock is held.
func (a *Attempt) note(leaseEnds time.Time, err error) {
	if err == nil && leaseEnds.After(a.leaseEnds) {
		a.leaseEnds = leaseEnds
	}
	if errors.Is(err, ErrLeaseLost) && !errors.Is(err, ErrAlreadyFinished) {
		a.lost = true
		a.stopWork()
	}
}

// complete and fail end the attempt.
func (a *Attempt) complete(ctx context.Context, result *pb.Result) *Error {
	return a.end(ctx, a.client.completion(a.name, a.token, result), a.client.config.RecordTimeout)
}

func (a *Attempt) fail(ctx context.Context, request *pb.FailRequest) {
	wait := a.client.config.Timeout
	if request.Result != nil {
		wait = a.client.config.RecordTimeout
	}
	a.end(ctx, a.client.failure(a.name, a.token, request), wait)
}

// end sends a Complete or a Fail, and waits for up to `wait`. Sending goes on after that, and the
// lease is kept, whether or not ctx has ended.
func (a *Attempt) end(ctx context.Context, operation *pb.Operation, wait time.Duration) *Error {
	a.ending = true
	if complete := operation.GetComplete(); complete != nil {
		complete.Source = a.source
	} else if fail := operation.GetFail(); fail.Kind == pb.FailureKind_FAILURE_KIND_FINAL {
		fail.Source = a.source
	}
	a.mu.Lock()
	held := 0
	if a.checkpoint != nil {
		held = len(a.checkpoint.Data)
	}
	a.mu.Unlock()
	answered, leave := a.client.backlog.send(
		&entry{operation: operation, name: a.name, attempt: a.Number, size: held, finished: a.stopRenewing}, wait)
	select {
	case err := <-answered:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-answered:
		return err
	case <-time.After(endingGrace):
		leave()
		return newError(ErrUnavailable, "UNAVAILABLE", "%v, and recording goes on in the background", ctx.Err())
	}
}

func (a *Attempt) stopRenewing() {
	a.mu.Lock()
	defer a.mu.Unlock()
	close(a.ended)
	a.renewer.Stop()
}
