// A complete Semel caller, built from the proto alone: claim, renew, complete or fail, resend.

package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	jitter "math/rand"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "semel/gen/semel/v1"
)

const (
	callTimeout = 5 * time.Second  // the deadline of one send, beyond any wait
	resendFor   = time.Minute      // how long an outage is ridden out
	claimWait   = 10 * time.Second // how long a Claim waits for another owner
)

// ErrNothingHappened marks an error of work that is known to have done nothing.
// The next Claim may run it again.
var ErrNothingHappened = errors.New("nothing happened")

// RefusedError says why the work did not run: in progress, mismatch, expired or held.
type RefusedError struct{ Outcome pb.Outcome }

func (e RefusedError) Error() string { return e.Outcome.String() }

// Operation names a key and what it is used for.
type Operation struct {
	Namespace, Scope, Key, JSON string
	// OnUnknown decides whether work whose outcome is unknown may run again. It is required.
	OnUnknown pb.OnUnknown
}

// Work returns a result, with Failed set for an error that should replay. Any returned error but
// ErrNothingHappened leaves the outcome unknown. The context ends when the key is no longer ours.
type Work func(ctx context.Context, grant *pb.ClaimResponse) (*pb.Result, error)

// Client is safe for concurrent use. Token is the bearer token, if the server asks for one.
type Client struct {
	Stub  pb.IdempotencyServiceClient
	Token string
}

// Once runs work unless the key has a result. A result together with an error means that the
// work ran, but Semel did not confirm that the result is stored.
func (c Client) Once(ctx context.Context, op Operation, work Work) (result *pb.Result, replayed bool, err error) {
	grant, err := c.claim(ctx, op)
	switch {
	case err != nil:
		return nil, false, err
	case grant.Outcome == pb.Outcome_OUTCOME_REPLAY:
		return grant.Result, true, nil
	case grant.Outcome != pb.Outcome_OUTCOME_ACQUIRED:
		return nil, false, RefusedError{grant.Outcome}
	}

	// The lease and the ending outlive the caller's context: work that ran must be recorded.
	owning, release := context.WithCancel(context.Background())
	defer release()
	working, stopWork := context.WithCancel(ctx)
	defer stopWork()
	go func() {
		c.keepLease(owning, op, grant)
		stopWork()
	}()

	result, err = work(working, grant)
	if err != nil {
		kind := pb.FailureKind_FAILURE_KIND_UNKNOWN
		if errors.Is(err, ErrNothingHappened) {
			kind = pb.FailureKind_FAILURE_KIND_RETRYABLE
		}
		// If the Fail is lost the lease lapses, which counts as unknown. The work's error matters more.
		_ = c.fail(owning, op, grant.Token, kind, nil)
		return nil, false, err
	}
	if err := c.record(owning, op, grant.Token, result); err != nil {
		return result, false, fmt.Errorf("the work ran, but its result was not recorded: %w", err)
	}
	return result, false, nil
}

func (c Client) claim(ctx context.Context, op Operation) (grant *pb.ClaimResponse, err error) {
	if op.OnUnknown == pb.OnUnknown_ON_UNKNOWN_UNSPECIFIED {
		return nil, errors.New("OnUnknown is required")
	}
	// One id for every resend, so that a grant whose reply was lost is given again.
	id := make([]byte, 16)
	if _, err := rand.Read(id); err != nil {
		return nil, err
	}
	request := &pb.ClaimRequest{
		Namespace: op.Namespace, Scope: op.Scope, Key: op.Key,
		Payload:   &pb.ClaimRequest_JsonPayload{JsonPayload: op.JSON},
		AttemptId: hex.EncodeToString(id),
		Wait:      durationpb.New(claimWait),
		OnUnknown: op.OnUnknown,
	}
	err = c.send(ctx, claimWait+callTimeout, func(ctx context.Context) (err error) {
		grant, err = c.Stub.Claim(ctx, request)
		return err
	})
	return grant, err
}

// keepLease returns when the context ends or the key is no longer ours.
func (c Client) keepLease(ctx context.Context, op Operation, grant *pb.ClaimResponse) {
	request := &pb.RenewRequest{
		Namespace: op.Namespace, Scope: op.Scope, Key: op.Key, Token: grant.Token, Lease: grant.Lease,
	}
	for sleep(ctx, grant.Lease.AsDuration()/3) {
		err := c.call(ctx, callTimeout, func(ctx context.Context) error {
			_, err := c.Stub.Renew(ctx, request)
			return err
		})
		// A lapsed lease can be renewed until another attempt takes it, so keep trying.
		if err != nil && !transient(err) {
			return
		}
	}
}

func (c Client) record(ctx context.Context, op Operation, token string, result *pb.Result) error {
	if !fits(result) {
		// The key must still finish when its result is too large to store.
		result = &pb.Result{Code: result.Code, Failed: result.Failed, Omitted: true}
	}
	if result.GetFailed() {
		return c.fail(ctx, op, token, pb.FailureKind_FAILURE_KIND_FINAL, result)
	}
	request := &pb.CompleteRequest{
		Namespace: op.Namespace, Scope: op.Scope, Key: op.Key, Token: token, Result: result,
	}
	return c.send(ctx, callTimeout, func(ctx context.Context) error {
		_, err := c.Stub.Complete(ctx, request)
		return err
	})
}

func (c Client) fail(ctx context.Context, op Operation, token string, kind pb.FailureKind, result *pb.Result) error {
	request := &pb.FailRequest{
		Namespace: op.Namespace, Scope: op.Scope, Key: op.Key, Token: token, Kind: kind, Result: result,
	}
	return c.send(ctx, callTimeout, func(ctx context.Context) error {
		_, err := c.Stub.Fail(ctx, request)
		return err
	})
}

// send repeats a call until it is answered. Every Semel request is safe to resend.
func (c Client) send(ctx context.Context, timeout time.Duration, rpc func(context.Context) error) error {
	giveUp := time.Now().Add(resendFor)
	for backoff := 50 * time.Millisecond; ; {
		err := c.call(ctx, timeout, rpc)
		if !transient(err) || time.Now().After(giveUp) {
			return err
		}
		if !sleep(ctx, time.Duration(jitter.Int63n(int64(backoff)))) {
			return ctx.Err()
		}
		if backoff < time.Second {
			backoff *= 2
		}
	}
}

func (c Client) call(ctx context.Context, timeout time.Duration, rpc func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if c.Token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.Token)
	}
	return rpc(ctx)
}

func transient(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded, codes.ResourceExhausted, codes.Canceled:
		return true
	}
	return false
}

func fits(result *pb.Result) bool {
	size := len(result.GetBody())
	for _, header := range result.GetHeaders() {
		size += len(header.Name) + len(header.Value)
	}
	return size <= 1<<20 && len(result.GetHeaders()) <= 1000
}

// sleep reports whether the whole time passed before the context ended.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
