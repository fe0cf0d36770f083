package semel

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	pb "semel/gen/semel/v1"
)

const (
	firstRest   = time.Second
	longestRest = 30 * time.Second
	// Each new stream goes to the next address of a name, which spreads the load over them.
	streamAge = 10 * time.Second
)

// transport keeps a stream to each replica, and chooses one for each try. It passes over replicas
// that failed lately or have yet to answer.
type transport struct {
	endpoint *endpoint

	mu       sync.Mutex
	replicas []*replica
	turn     int
	calls    int
	quiet    chan struct{} // Closed when calls falls to zero.
}

// replica is one of the endpoint's targets. The transport's lock guards it.
type replica struct {
	target    string
	channel   *channel
	stream    *stream
	rest      time.Duration
	restUntil time.Time
}

// channel is a connection that stays open until it is replaced and its streams have ended.
type channel struct {
	*grpc.ClientConn
	openedAt time.Time
	streams  sync.WaitGroup
}

func newTransport(e *endpoint) *transport {
	t := &transport{endpoint: e}
	for _, target := range e.targets {
		t.replicas = append(t.replicas, &replica{target: target})
	}
	return t
}

// attempt makes one try. The replica counts as silent if it has said nothing for `patience`.
func (t *transport) attempt(this *try, patience time.Duration) (*pb.Reply, *Error) {
	t.mu.Lock()
	r, err := t.choose()
	if err != nil {
		t.mu.Unlock()
		// A certificate may be halfway through its rotation.
		return nil, statusError(codes.Unavailable, "", err.Error())
	}
	s := r.stream
	s.add(this)
	t.mu.Unlock()

	reply, failure := s.await(this)

	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case r.stream != s:
	case failure == errTimedOut && s.silence() >= patience*9/10:
		r.restUntil = time.Now().Add(longestRest)
		r.dropChannel()
	case failure == nil:
		r.rest, r.restUntil = 0, time.Time{}
	case failure.kind == ErrUnavailable && failure != errTimedOut && failure != errStreamOver:
		r.failed()
	}
	return reply, failure
}

func (t *transport) choose() (*replica, error) {
	t.turn = (t.turn + 1) % len(t.replicas)
	var unproven *replica
	for i := range t.replicas {
		r := t.replicas[(t.turn+i)%len(t.replicas)]
		if r.stream != nil && r.stream.broken() {
			r.failed()
		}
		if time.Now().Before(r.restUntil) {
			continue
		}
		if err := t.connect(r); err != nil {
			return nil, err
		}
		if r.stream.answered() {
			return r, nil
		}
		unproven = first(unproven, r)
	}
	r := first(unproven, t.replicas[t.turn])
	return r, t.connect(r)
}

func (t *transport) connect(r *replica) error {
	if r.stream != nil && r.stream.usable() && time.Since(r.stream.openedAt) < streamAge {
		return nil
	}
	r.dropStream()
	if r.channel == nil {
		conn, err := t.endpoint.dial(r.target)
		if err != nil {
			return err
		}
		r.channel = &channel{ClientConn: conn, openedAt: time.Now()}
	}
	ctx := context.Background()
	if t.endpoint.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+t.endpoint.token)
	}
	r.stream = openStream(ctx, r.channel)
	return nil
}

// failed rests the replica, so that resends prefer another.
func (r *replica) failed() {
	now, broken := time.Now(), r.stream.broken()
	if broken && now.Sub(r.channel.openedAt) > streamAge {
		r.dropChannel()
	}
	if broken || now.After(r.restUntil) {
		r.dropStream()
	}
	if now.After(r.restUntil) {
		r.rest = min(max(2*r.rest, firstRest), longestRest)
		r.restUntil = now.Add(r.rest)
	}
}

func (r *replica) dropStream() {
	if r.stream != nil {
		r.stream.retire()
		r.stream = nil
	}
}

// dropChannel makes the next stream use a new channel. An old one keeps choosing a frozen replica
// until keepalive notices. A new one resolves the name, reads rotated certificates, and uses only
// the addresses that finish a handshake.
func (r *replica) dropChannel() {
	r.dropStream()
	if old := r.channel; old != nil {
		r.channel = nil
		go func() {
			old.streams.Wait()
			old.Close()
		}()
	}
}

// begin and end enclose whatever awaitQuiet must wait for.
func (t *transport) begin() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls++
}

func (t *transport) end() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.calls--; t.calls == 0 && t.quiet != nil {
		close(t.quiet)
		t.quiet = nil
	}
}

// background runs a function that awaitQuiet waits for.
func (t *transport) background(run func()) {
	t.begin()
	go func() {
		defer t.end()
		run()
	}()
}

// awaitQuiet returns when no call is on its way, or when the time is up.
func (t *transport) awaitQuiet(timeout time.Duration) {
	t.mu.Lock()
	if t.calls == 0 {
		t.mu.Unlock()
		return
	}
	if t.quiet == nil {
		t.quiet = make(chan struct{})
	}
	quiet := t.quiet
	t.mu.Unlock()
	select {
	case <-quiet:
	case <-time.After(timeout):
	}
}

func (t *transport) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range t.replicas {
		r.dropChannel()
	}
}
