package semel

import (
	"context"
	"crypto/rand"
	"maps"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "semel/gen/semel/v1"
)

const (
	checkpointBytes = 64 << 10
	longestWait     = time.Minute
)

// Claim asks for the right to run an operation. Every outcome is an answer, not an error. If ctx
// ends first, or Semel does not answer, the Claim is withdrawn.
func (c *Client) Claim(ctx context.Context, options Options) (*Claim, error) {
	claim, err := c.claim(ctx, options, false)
	if err != nil {
		return nil, err
	}
	response := claim.ClaimResponse
	return &Claim{
		Outcome:         Outcome(response.Outcome),
		Name:            options.name(),
		Token:           response.Token,
		Attempt:         response.Attempt,
		Lease:           response.Lease.AsDuration(),
		PreviousUnknown: response.PreviousUnknown,
		Checkpoint:      readCheckpoint(response.Checkpoint),
		Result:          readResult(response.Result),
		ExpiresAt:       readTime(response.ExpiresAt),
		RetryAfter:      response.RetryAfter.AsDuration(),
	}, nil
}

// Complete stores the result. It returns when retention ends, or the zero time for never.
func (c *Client) Complete(ctx context.Context, name Name, token string, result Result) (time.Time, error) {
	message, err := result.message()
	if err != nil {
		return time.Time{}, err
	}
	a, err := c.do(ctx, name, call{operation: c.completion(name, token, message)}, token)
	return readTime(a.reply.GetComplete().GetExpiresAt()), err
}

// Fail ends the attempt without success.
func (c *Client) Fail(ctx context.Context, name Name, token string, failure Failure) (err error) {
	request := &pb.FailRequest{Kind: pb.FailureKind(failure.Kind), Message: truncate(failure.Message, 1024)}
	if failure.Result != nil {
		if request.Result, err = failure.Result.message(); err != nil {
			return err
		}
	}
	_, err = c.do(ctx, name, call{operation: c.failure(name, token, request)}, token)
	return err
}

// Renew extends the lease, and can save a recovery point. A lease of zero means the namespace's.
// It returns how long the lease lasts.
func (c *Client) Renew(ctx context.Context, name Name, token string, lease time.Duration, checkpoint *Checkpoint) (time.Duration, error) {
	operation := c.renewal(name, token, lease)
	if checkpoint != nil {
		if len(checkpoint.Data) > checkpointBytes {
			return 0, invalid("a checkpoint may take 64 KiB at most")
		}
		data := append([]byte(nil), checkpoint.Data...)
		operation.GetRenew().Checkpoint = &pb.Checkpoint{Sequence: checkpoint.Sequence, Data: data}
	}
	a, err := c.do(ctx, name, call{operation: operation}, token)
	return a.reply.GetRenew().GetLease().AsDuration(), err
}

// Lookup reads a key's state.
func (c *Client) Lookup(ctx context.Context, name Name, options LookupOptions) (*Record, error) {
	request := &pb.LookupRequest{Namespace: c.config.Namespace, Scope: name.WireScope(), Key: name.Key}
	if options.Payload != nil || options.Fingerprint != "" {
		digests, err := fingerprintsOf(options.Payload, options.Fingerprint)
		if err != nil {
			return nil, err
		}
		request.Payload = &pb.LookupRequest_Fingerprint{Fingerprint: digests.basic}
		request.StrictFingerprint = digests.strict
	}
	operation := &pb.Operation{Operation: &pb.Operation_Lookup{Lookup: request}}
	a, err := c.do(ctx, name, call{operation: operation, wait: options.Wait}, options.Fingerprint)
	if err != nil {
		return nil, err
	}
	r := a.reply.GetLookup()
	return &Record{
		State:           State(r.GetState()),
		Attempt:         r.Attempt,
		PreviousUnknown: r.PreviousUnknown,
		Held:            r.Held,
		Matches:         r.Matches,
		Result:          readResult(r.Result),
		Checkpoint:      readCheckpoint(r.Checkpoint),
		Message:         r.Message,
		Labels:          r.Labels,
		CreatedAt:       readTime(r.CreatedAt),
		UpdatedAt:       readTime(r.UpdatedAt),
		LeaseExpiresAt:  readTime(r.LeaseExpiresAt),
		ExpiresAt:       readTime(r.ExpiresAt),
		ForgottenAt:     readTime(r.ForgottenAt),
	}, nil
}

// claimed is the answer to a Claim, with what it compared and when its lease began.
type claimed struct {
	*pb.ClaimResponse
	fingerprints fingerprints
	since        time.Time
}

func (c *Client) claim(ctx context.Context, options Options, hasReceipt bool) (claimed, error) {
	if options.Scope == "" {
		return claimed{}, invalid("Scope is required: give the account, so that one cannot replay another's " +
			"result, or semel.AllAccounts if keys are unique across all accounts")
	}
	digests, err := fingerprintsOf(options.Payload, options.Fingerprint)
	if err != nil {
		return claimed{}, err
	}
	if err := checkLabels(options.Labels); err != nil {
		return claimed{}, err
	}
	name := options.name()
	operation := &pb.Operation{Operation: &pb.Operation_Claim{Claim: &pb.ClaimRequest{
		Namespace:         c.config.Namespace,
		Scope:             name.WireScope(),
		Key:               name.Key,
		Payload:           &pb.ClaimRequest_Fingerprint{Fingerprint: digests.basic},
		StrictFingerprint: digests.strict,
		// One id for every resend, so that a grant whose reply was lost is given again.
		AttemptId:  rand.Text(),
		OnUnknown:  pb.OnUnknown(options.OnUnknown),
		HasReceipt: hasReceipt,
		Lease:      optionalDuration(options.Lease),
		Retention:  optionalDuration(options.Retention),
		// A copy, since a Claim may outlive its caller.
		Labels: maps.Clone(options.Labels),
	}}}
	a, err := c.do(ctx, name, call{operation: operation, wait: options.Wait}, digests.basic)
	return claimed{a.reply.GetClaim(), digests, a.since}, err
}

// do sends a call for a caller who may leave. `text` is whatever else of theirs it carries.
func (c *Client) do(ctx context.Context, name Name, request call, text string) (answer, error) {
	// A request that cannot be encoded would end the stream for every other caller.
	for _, field := range []struct {
		label, text string
		least, most int
	}{
		{"Key", name.Key, 1, 255},
		{"Operation with Scope", name.WireScope(), 0, 512},
		{"Namespace", c.config.Namespace, 1, 255},
		{"a fingerprint or a token", text, 0, 255},
	} {
		if n := utf8.RuneCountInString(field.text); n < field.least || n > field.most || !utf8.ValidString(field.text) {
			return answer{}, invalid("%s must be %d to %d characters of UTF-8", field.label, field.least, field.most)
		}
	}
	if request.wait > longestWait {
		return answer{}, invalid("Wait may be %v at most, not %v", longestWait, request.wait)
	}
	if err := ctx.Err(); err != nil {
		return answer{}, err
	}
	request.timeout, request.gone = c.config.Timeout, ctx.Done()
	send := func() answer {
		a := c.transport.send(request)
		outcome := a.reply.GetClaim().GetOutcome()
		settled := outcome == pb.Outcome_OUTCOME_ACQUIRED || outcome == pb.Outcome_OUTCOME_REPLAY
		if claim := request.operation.GetClaim(); claim != nil && a.inDoubt && !settled {
			c.withdraw(name, "", claim.AttemptId)
		}
		return a
	}
	if request.gone == nil {
		return send().split()
	}
	answers := make(chan answer)
	c.transport.background(func() {
		a := send()
		select {
		case answers <- a:
		case <-ctx.Done():
			if grant := a.reply.GetClaim(); grant.GetOutcome() == pb.Outcome_OUTCOME_ACQUIRED {
				c.withdraw(name, grant.Token, "")
			}
		}
	})
	select {
	case a := <-answers:
		if a.err != nil && ctx.Err() != nil {
			return answer{}, ctx.Err()
		}
		return a.split()
	case <-ctx.Done():
		return answer{}, ctx.Err()
	}
}

// withdraw takes back a Claim whose work never began, which would otherwise lapse into doubt. It
// is named by its grant's token, or by its attempt id if no grant was seen.
func (c *Client) withdraw(name Name, token, attemptID string) {
	request := &pb.FailRequest{Kind: pb.FailureKind_FAILURE_KIND_RETRYABLE, Message: "never started", AttemptId: attemptID}
	c.backlog.withdraw(name, c.failure(name, token, request))
}

func (a answer) split() (answer, error) {
	if a.err != nil {
		return answer{}, a.err
	}
	return a, nil
}

func (c *Client) completion(name Name, token string, result *pb.Result) *pb.Operation {
	return &pb.Operation{Operation: &pb.Operation_Complete{Complete: &pb.CompleteRequest{
		Namespace: c.config.Namespace, Scope: name.WireScope(), Key: name.Key, Token: token, Result: result,
	}}}
}

func (c *Client) failure(name Name, token string, request *pb.FailRequest) *pb.Operation {
	request.Namespace, request.Scope, request.Key, request.Token = c.config.Namespace, name.WireScope(), name.Key, token
	return &pb.Operation{Operation: &pb.Operation_Fail{Fail: request}}
}

func (c *Client) renewal(name Name, token string, lease time.Duration) *pb.Operation {
	return &pb.Operation{Operation: &pb.Operation_Renew{Renew: &pb.RenewRequest{
		Namespace: c.config.Namespace, Scope: name.WireScope(), Key: name.Key, Token: token, Lease: optionalDuration(lease),
	}}}
}

func optionalDuration(d time.Duration) *durationpb.Duration {
	if d == 0 {
		return nil
	}
	return durationpb.New(d)
}

func readTime(t *timestamppb.Timestamp) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.AsTime()
}

func readCheckpoint(message *pb.Checkpoint) *Checkpoint {
	if message == nil {
		return nil
	}
	return &Checkpoint{message.Sequence, message.Data}
}
