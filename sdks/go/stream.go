package semel

import (
	"context"
	"io"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"

	pb "semel/gen/semel/v1"
)

const (
	requestOperations = 1000
	requestBytes      = 4 << 20
	// The id, the time limit, the wait, and the tags and lengths around an operation.
	framingBytes = 64
	// With more unanswered, tries queue here, where endings can overtake Claims.
	mostUnanswered = 1000
	// How long tries may wait for company while the server is busy with earlier ones.
	longestLinger = 4 * time.Millisecond
)

var (
	errTimedOut   = statusError(codes.DeadlineExceeded, "", "the replica did not answer")
	errStreamOver = statusError(codes.Unavailable, "", "the replica ended the stream")
)

// try is one sending of a call, on one stream.
type try struct {
	operation *pb.Operation
	size      int
	wait      time.Duration
	deadline  time.Time
	written   atomic.Bool

	id   uint64
	done chan answer
}

// stream is one Stream RPC. Tries that queue while it writes leave together in its next request.
type stream struct {
	openedAt time.Time
	cancel   context.CancelFunc
	wake     chan struct{}

	mu         sync.Mutex
	lastID     uint64
	pending    map[uint64]*try
	urgent     []*try // Renewals and endings, which protect work that has begun.
	queue      []*try
	unanswered int
	heardAt    time.Time
	retired    bool
	ended      *Error
}

func openStream(ctx context.Context, c *channel) *stream {
	ctx, cancel := context.WithCancel(ctx)
	s := &stream{
		openedAt: time.Now(), cancel: cancel, wake: make(chan struct{}, 1), pending: map[uint64]*try{},
	}
	c.streams.Add(1)
	go func() {
		defer c.streams.Done()
		defer cancel()
		rpc, err := pb.NewIdempotencyServiceClient(c).Stream(ctx)
		if err == nil {
			go s.write(ctx, rpc)
			err = s.read(rpc)
		}
		s.end(err)
	}()
	return s
}

func (s *stream) add(t *try) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastID++
	t.id, t.done = s.lastID, make(chan answer, 1)
	if s.ended != nil {
		t.done <- answer{err: s.ended}
		return
	}
	s.pending[t.id] = t
	if t.operation.GetClaim() == nil && t.operation.GetLookup() == nil {
		s.urgent = append(s.urgent, t)
	} else {
		s.queue = append(s.queue, t)
	}
	s.wakeWriter()
}

func (s *stream) await(t *try) (*pb.Reply, *Error) {
	timer := time.NewTimer(time.Until(t.deadline))
	defer timer.Stop()
	var a answer
	select {
	case a = <-t.done:
	case <-timer.C:
		s.mu.Lock()
		s.settle(t.id, answer{err: errTimedOut})
		s.mu.Unlock()
		a = <-t.done
	}
	return a.reply, a.err
}

// settle ends a try, unless it has ended. The lock is held.
func (s *stream) settle(id uint64, a answer) {
	t := s.pending[id]
	if t == nil {
		return
	}
	delete(s.pending, id)
	if t.written.Load() && t.wait == 0 {
		s.unanswered--
	}
	t.done <- a
	if len(s.queue)+len(s.urgent) > 0 {
		s.wakeWriter()
	}
	s.cancelIfDone()
}

// retire is for a stream that gets no more tries. Those that it has may still be answered.
func (s *stream) retire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retired = true
	s.wakeWriter()
	s.cancelIfDone()
}

// cancelIfDone leaves a live server a moment to end the stream in order.
func (s *stream) cancelIfDone() {
	if s.retired && s.ended == nil && len(s.pending) == 0 {
		time.AfterFunc(100*time.Millisecond, s.cancel)
	}
}

func (s *stream) wakeWriter() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// write begins with an empty request, whose answer shows that the replica is alive. A failed
// Send needs no report, since the reader gets the stream's status.
func (s *stream) write(ctx context.Context, rpc pb.IdempotencyService_StreamClient) {
	for request := (&pb.StreamRequest{}); rpc.Send(request) == nil; {
		for {
			var finished bool
			s.linger()
			if request, finished = s.nextRequest(); len(request.Operations) > 0 {
				break
			}
			if finished {
				_ = rpc.CloseSend()
				return
			}
			select {
			case <-s.wake:
			case <-ctx.Done():
				return
			}
		}
	}
}

// linger holds a few tries back while many are unanswered. A request costs the server several
// times what an operation does, so one for each would keep it behind.
func (s *stream) linger() {
	runtime.Gosched() // The callers that one response woke are about to queue their next tries.
	if s.worthSending() {
		return
	}
	timer := time.NewTimer(longestLinger)
	defer timer.Stop()
	for !s.worthSending() {
		select {
		case <-s.wake:
		case <-timer.C:
			return
		}
	}
}

func (s *stream) worthSending() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	queued := len(s.urgent) + len(s.queue)
	return queued == 0 || queued >= s.unanswered
}

func (s *stream) nextRequest() (request *pb.StreamRequest, finished bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	request = &pb.StreamRequest{}
	size, now := 0, time.Now()
	for _, queue := range []*[]*try{&s.urgent, &s.queue} {
		for ; len(*queue) > 0; *queue = (*queue)[1:] {
			t := (*queue)[0]
			if s.pending[t.id] == nil {
				continue
			}
			size += t.size + framingBytes
			if size > requestBytes || len(request.Operations) == requestOperations || s.unanswered >= mostUnanswered {
				return request, false
			}
			t.written.Store(true)
			if t.wait == 0 {
				s.unanswered++
			}
			left := max(t.deadline.Sub(now), time.Millisecond)
			request.Operations = append(request.Operations, &pb.StreamOperation{
				Id: t.id, Operation: t.operation, TimeoutMs: uint32(left.Milliseconds()),
			})
		}
	}
	return request, s.retired
}

func (s *stream) read(rpc pb.IdempotencyService_StreamClient) error {
	for {
		response, err := rpc.Recv()
		if err != nil {
			return err
		}
		s.mu.Lock()
		s.heardAt = time.Now()
		for _, item := range response.Replies {
			if e := item.Reply.GetError(); e != nil {
				s.settle(item.Id, answer{err: statusError(codes.Code(e.Code), e.Reason, e.Message)})
			} else {
				s.settle(item.Id, answer{reply: item.Reply})
			}
		}
		s.mu.Unlock()
	}
}

func (s *stream) end(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err != io.EOF:
		s.ended = streamError(err)
	case s.lastID > uint64(len(s.pending)) || len(s.pending) == 0:
		s.ended = errStreamOver
	default: // To resend at once would be to spin on a server that takes nothing.
		s.ended = statusError(codes.Unavailable, "", "the replica ended the stream and answered nothing")
	}
	for id := range s.pending {
		s.settle(id, answer{err: s.ended})
	}
}

func (s *stream) usable() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ended == nil
}

func (s *stream) broken() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ended != nil && s.ended != errStreamOver
}

func (s *stream) answered() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.heardAt.IsZero()
}

// silence is how long the replica has said nothing.
func (s *stream) silence() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(first(s.heardAt, s.openedAt))
}
