package semel

import (
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "semel/gen/semel/v1"
)

func TestTheBacklogKeepsWhatFitsAndTellsOfTheRest(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	lines := make(chan string, 1000)
	client, err := NewClient(Config{
		Address: silent.Addr().String(), RecordTimeout: time.Millisecond,
		Logf: func(format string, args ...any) { lines <- fmt.Sprintf(format, args...) },
	})
	if err != nil {
		t.Fatal(err)
	}
	const sent, fitting = 640, 63
	var released atomic.Int64
	result := &pb.Result{Body: make([]byte, resultBytes)}
	for i := range sent {
		name := Name{"charge", "acct_1", fmt.Sprint("secret-", i)}
		answered, _ := client.backlog.send(&entry{
			operation: client.completion(name, "token", result), name: name, attempt: 1,
			finished: func() { released.Add(1) },
		}, time.Millisecond)
		<-answered
	}
	if got := client.Unrecorded(); got.Results != fitting || got.Dropped != sent-fitting || got.Size > backlogBytes || released.Load() != sent-fitting {
		t.Errorf("got %+v, with %d leases released", got, released.Load())
	}
	if err := client.Close(); err == nil || client.Unrecorded() != (Unrecorded{Dropped: sent - fitting, Abandoned: fitting}) {
		t.Errorf("got %v, %+v", err, client.Unrecorded())
	}
	if len(lines) != sent {
		t.Fatalf("got %d lines", len(lines))
	}
	for i := range sent {
		line := <-lines
		if strings.Contains(line, "secret") || strings.Contains(line, "dropped") != (i < sent-fitting) {
			t.Errorf("line %d is %q", i, line)
		}
	}
}

func TestFewOverdueEntriesGoAtOnceOnlyWhileSemelFails(t *testing.T) {
	b := newBacklog(nil, Config{})
	var last *turns
	for range turnsInAnOutage {
		last = b.takeTurn(t.Context())
	}
	granted := make(chan *turns, 500)
	for range cap(granted) {
		go func() { granted <- b.takeTurn(t.Context()) }()
	}
	b.endTurn(last, false)
	last = <-granted
	select {
	case <-granted:
		t.Fatal("one turn ended, and two began")
	case <-time.After(20 * time.Millisecond):
	}
	b.endTurn(last, true)
	for range cap(granted) - 1 {
		last = <-granted
	}
	if b.endTurn(last, false); cap(b.turns.taken) != turnsInAnOutage {
		t.Errorf("%d go at once after a failure", cap(b.turns.taken))
	}
}
