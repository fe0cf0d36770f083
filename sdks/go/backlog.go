package semel

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	pb "semel/gen/semel/v1"
)

const (
	backlogBytes = 64 << 20
	// What an entry costs beside its request.
	entryBytes = 4 << 10
	// Overdue entries take turns, so that a long outage does not become a flood. Once Semel answers,
	// a whole request's worth go at once, or the backlog could grow faster than it drains.
	turnsInAnOutage    = 64
	turnsWhileAnswered = 1000
)

// Unrecorded counts what a client has yet to tell Semel.
type Unrecorded struct {
	// Results is how many attempts have ended, and wait for Semel to store that.
	Results int
	// Withdrawals is how many Claims whose work never began wait to be taken back.
	Withdrawals int
	// Size is the bytes that both hold, 64 MiB at most.
	Size int
	// Dropped counts the results that were lost because they did not fit.
	Dropped int
	// Abandoned counts the results that were lost because Close gave them up.
	Abandoned int
}

// backlog keeps sending results and withdrawals until Semel has them, within a bound on memory.
type backlog struct {
	transport *transport
	config    Config
	limit     int

	mu      sync.Mutex
	entries map[*entry]struct{}
	counts  Unrecorded
	turns   *turns
}

// turns bounds how many overdue entries are out at once.
type turns struct {
	taken chan struct{}
	// replaced is closed when another bound takes this one's place.
	replaced chan struct{}
}

func newTurns(most int) *turns {
	return &turns{make(chan struct{}, most), make(chan struct{})}
}

// entry is one Complete or Fail in the backlog.
type entry struct {
	operation *pb.Operation
	name      Name
	// attempt is zero for a withdrawal.
	attempt int64
	// size starts as the bytes that the entry keeps alive beside its operation.
	size int
	// finished, if set, is called when sending ends, for whatever reason.
	finished func()

	// The backlog's lock guards these.
	admitted bool
	stop     context.CancelFunc
}

func (e *entry) String() string {
	if e.attempt == 0 {
		return "the withdrawal of a claim on " + e.name.describe()
	}
	return fmt.Sprintf("the result of attempt %d at %s", e.attempt, e.name.describe())
}

func newBacklog(t *transport, config Config) *backlog {
	return &backlog{
		transport: t, config: config, limit: backlogBytes,
		turns: newTurns(turnsInAnOutage), entries: map[*entry]struct{}{},
	}
}

// send starts sending the entry. Its caller listens on the channel for up to `wait`, and calls
// `leave` if it stops sooner. Sending goes on after that if the entry fits.
func (b *backlog) send(e *entry, wait time.Duration) (answered <-chan *Error, leave func()) {
	alive, stop := context.WithCancel(context.Background())
	awaited, leave := context.WithCancel(alive)
	e.size += proto.Size(e.operation) + entryBytes
	b.mu.Lock()
	e.stop = stop
	b.entries[e] = struct{}{}
	b.count(e, 1)
	b.admit(e)
	b.mu.Unlock()

	answers := make(chan *Error, 1)
	b.transport.background(func() {
		err := b.transport.send(call{operation: e.operation, timeout: wait, gone: awaited.Done()}).err
		if isLastWord(err) || !b.keep(e) {
			b.finish(e, err)
			answers <- err
			return
		}
		answers <- err
		b.finish(e, b.resend(alive, e))
	})
	return answers, leave
}

// withdraw sends a Fail for a Claim whose work never began. Nobody waits for it.
func (b *backlog) withdraw(name Name, operation *pb.Operation) {
	_, leave := b.send(&entry{operation: operation, name: name}, b.config.Timeout)
	leave()
}

// isLastWord says that sending again cannot change the answer. A token or a namespace that is
// refused may be back after the server's next reload.
func isLastWord(err *Error) bool {
	return err == nil || errors.Is(err, ErrLeaseLost) || errors.Is(err, ErrInvalidArgument)
}

func (b *backlog) resend(alive context.Context, e *entry) *Error {
	for alive.Err() == nil {
		turn := b.takeTurn(alive)
		if turn == nil {
			return nil
		}
		err := b.transport.send(call{operation: e.operation, timeout: b.config.Timeout, gone: alive.Done()}).err
		if err != nil && err.kind != ErrUnavailable && !isLastWord(err) {
			time.Sleep(lastBackoff)
		}
		b.endTurn(turn, isLastWord(err))
		if isLastWord(err) {
			return err
		}
	}
	return nil
}

// takeTurn returns nil if alive ends first.
func (b *backlog) takeTurn(alive context.Context) *turns {
	for {
		b.mu.Lock()
		current := b.turns
		b.mu.Unlock()
		select {
		case current.taken <- struct{}{}:
			if !closed(current.replaced) {
				return current
			}
		case <-current.replaced:
		case <-alive.Done():
			return nil
		}
	}
}

func (b *backlog) endTurn(turn *turns, answered bool) {
	most := turnsInAnOutage
	if answered {
		most = turnsWhileAnswered
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if cap(b.turns.taken) != most {
		close(b.turns.replaced)
		b.turns = newTurns(most)
	}
	<-turn.taken
}

// admit counts the entry against the bound, if it fits. Withdrawals leave most of the room to
// results. The lock is held.
func (b *backlog) admit(e *entry) bool {
	limit := b.limit
	if e.attempt == 0 {
		limit /= 4
	}
	if !e.admitted && b.counts.Size+e.size <= limit {
		e.admitted = true
		b.counts.Size += e.size
	}
	return e.admitted
}

// keep says whether an entry that nobody waits for stays in the backlog.
func (b *backlog) keep(e *entry) bool {
	b.mu.Lock()
	_, present := b.entries[e]
	if !present || b.admit(e) {
		b.mu.Unlock()
		return present
	}
	b.remove(e)
	if e.attempt > 0 {
		b.counts.Dropped++
	}
	b.mu.Unlock()
	b.config.Logf("semel: dropped %v, since too many wait to be recorded", e)
	return false
}

func (b *backlog) finish(e *entry, err *Error) {
	b.mu.Lock()
	present := b.remove(e)
	b.mu.Unlock()
	if e.finished != nil {
		e.finished()
	}
	if present && err != nil {
		b.config.Logf("semel: Semel refused %v: %s", e, err.message)
	}
}

// abandon gives up every entry, and returns how many were results.
func (b *backlog) abandon() int {
	var lost []*entry
	b.mu.Lock()
	results := b.counts.Results
	b.counts.Abandoned += results
	for e := range b.entries {
		b.remove(e)
		lost = append(lost, e)
	}
	b.mu.Unlock()
	for _, e := range lost {
		b.config.Logf("semel: abandoned %v, since the client is closing", e)
	}
	return results
}

// remove says whether the entry was still there. The lock is held.
func (b *backlog) remove(e *entry) bool {
	if _, present := b.entries[e]; !present {
		return false
	}
	delete(b.entries, e)
	b.count(e, -1)
	if e.admitted {
		b.counts.Size -= e.size
	}
	e.stop()
	return true
}

func (b *backlog) count(e *entry, change int) {
	if e.attempt == 0 {
		b.counts.Withdrawals += change
	} else {
		b.counts.Results += change
	}
}

func (b *backlog) snapshot() Unrecorded {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.counts
}
