package semel

import (
	"math/rand"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "semel/gen/semel/v1"
)

const (
	// A try that takes longer is taken for a stalled replica. Each timeout doubles the next
	// bound, so that a service that is merely slow still gets to answer.
	tryTimeout = 2 * time.Second
	// A wait is cut into slices, so that a stalled replica cannot use it all up.
	waitSlice    = 2 * time.Second
	waitSpacing  = 50 * time.Millisecond
	firstBackoff = 20 * time.Millisecond
	lastBackoff  = time.Second
)

// call is one operation with all its tries. The client builds it and the transport sends it.
type call struct {
	operation *pb.Operation
	timeout   time.Duration
	wait      time.Duration
	// tryTimeout replaces the usual bound on the first try.
	tryTimeout time.Duration
	// gone is closed when nobody wants the answer any more.
	gone <-chan struct{}
}

// answer is how a call ended. A lease in the reply counts from `since`.
type answer struct {
	reply *pb.Reply
	since time.Time
	err   *Error
	// inDoubt means that a try whose reply never came may have been applied, or may yet be.
	inDoubt bool
}

// send repeats the call until it is answered or its time is up. Every request is safe to repeat.
// A call that its caller has left is not sent again.
func (t *transport) send(c call) answer {
	t.begin()
	defer t.end()
	size := proto.Size(c.operation)
	waitUntil, deadline := time.Now().Add(c.wait), time.Now().Add(c.timeout)
	patience, backoff := first(c.tryTimeout, tryTimeout), firstBackoff
	var waiting, inDoubt bool
	var last *Error
	for {
		sentAt := time.Now()
		this := &try{operation: c.operation, size: size}
		if waiting {
			this.wait = max(0, min(waitUntil.Sub(sentAt), waitSlice))
			this.operation = withWait(c.operation, this.wait)
		}
		this.deadline = sentAt.Add(min(this.wait+patience, deadline.Sub(sentAt)))
		reply, err := t.attempt(this, patience)
		var pause time.Duration
		switch now := time.Now(); {
		case err == nil && isBusy(reply) && now.Before(waitUntil):
			if waiting {
				pause = min(waitSpacing-now.Sub(sentAt), waitUntil.Sub(now))
			}
			waiting, deadline, last = true, waitUntil.Add(c.timeout), nil
		case err == nil && this.wait > 0:
			return answer{reply, now, nil, inDoubt}
		case err == nil || err.kind != ErrUnavailable:
			return answer{reply, sentAt, err, inDoubt}
		default:
			inDoubt = inDoubt || this.written.Load() && err.Reason != "OVERLOADED"
			if err == errTimedOut {
				patience *= 2
			} else if err != errStreamOver {
				// The last pause shrinks, so that there is still a try near the deadline.
				pause = backoff/2 + time.Duration(rand.Int63n(int64(backoff/2)))
				pause = min(pause, max(deadline.Sub(now)/2, firstBackoff))
				backoff = min(2*backoff, lastBackoff)
			}
			if last == nil || err != errTimedOut { // A timeout says less than a refusal.
				last = err
			}
			if !now.Add(pause).Before(deadline) {
				failure := newError(ErrUnavailable, last.Reason, "no answer within %v: %s", c.timeout, last.message)
				failure.Code = last.Code
				return answer{err: failure, inDoubt: inDoubt}
			}
		}
		time.Sleep(pause)
		if closed(c.gone) {
			return answer{err: statusError(codes.Canceled, "", "the caller has left"), inDoubt: inDoubt}
		}
	}
}

func isBusy(reply *pb.Reply) bool {
	return reply.GetClaim().GetOutcome() == pb.Outcome_OUTCOME_IN_PROGRESS ||
		reply.GetLookup().GetState() == pb.State_STATE_STARTED
}

// withWait copies the operation, since an earlier try may still be on its way out.
func withWait(operation *pb.Operation, wait time.Duration) *pb.Operation {
	operation = proto.Clone(operation).(*pb.Operation)
	if claim := operation.GetClaim(); claim != nil {
		claim.Wait = durationpb.New(wait)
	} else {
		operation.GetLookup().Wait = durationpb.New(wait)
	}
	return operation
}

func closed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
