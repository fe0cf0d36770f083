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

	client   *Client
	name     Name
	token    string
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

func (c *Client) newAttempt(name Name, grant *pb.ClaimResponse, since time.Time, stopWork context.CancelFunc) *Attempt {
	lease := grant.Lease.AsDuration()
	a := &Attempt{
		Number:          grant.Attempt,
		PreviousUnknown: grant.PreviousUnknown,
		client:          c,
		name:            name,
		token:           grant.Token,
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
	return downstreamKey(a.client.config.Namespace, a.name, step)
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
		tryTimeout: shorter(tryTimeout, longer(a.lease/4, 300*time.Millisecond)),
		gone:       a.ended,
	}).split()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.note(answer.since.Add(answer.reply.GetRenew().GetLease().AsDuration()), err)
	switch {
	case closed(a.ended) || errors.Is(err, ErrLeaseLost):
	case err != nil:
		a.renewer.Reset(shorter(a.lease/10, lastBackoff))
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

// end sends a Complete or a Fail. It goes out, and the lease is kept, whether or not ctx has ended.
func (a *Attempt) end(ctx context.Context, operation *pb.Operation) *Error {
	config := &a.client.config
	timeout := config.RecordTimeout
	if fail := operation.GetFail(); fail != nil && fail.Result == nil {
		timeout = config.Timeout
	}
	done := make(chan *Error, 1)
	a.client.transport.background(func() {
		err := a.client.transport.send(call{operation: operation, timeout: timeout}).err
		a.mu.Lock()
		close(a.ended)
		a.renewer.Stop()
		a.mu.Unlock()
		if err != nil {
			config.Logf("semel: the end of attempt %d at %s is not recorded: %s", a.Number, a.name.describe(), err.message)
		}
		done <- err
	})
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(endingGrace):
		return newError(ErrUnavailable, "UNAVAILABLE", "%v, and recording goes on in the background", ctx.Err())
	}
}
