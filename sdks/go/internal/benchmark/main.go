// Command benchmark makes first calls for `make bench`: `benchmark semel|stubs ADDRESS`. It answers
// the lines that benchmarks/worker.py does.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"log"
	"os"
	"sort"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"semel"
	pb "semel/gen/semel/v1"
)

const (
	resultBytes = 256
	amount      = 1999
	keysToRetry = 50
)

type chargeFunc func(ctx context.Context, key string, work func() string) (string, error)

func withClient(address string) chargeFunc {
	client, err := semel.NewClient(semel.Config{Address: address})
	check(err)
	type payment struct {
		Key    string `json:"key"`
		Amount int    `json:"amount"`
	}
	return func(ctx context.Context, key string, work func() string) (string, error) {
		options := semel.Options{Operation: "charge", Scope: semel.AllAccounts, Key: key, Payload: payment{key, amount}, OnUnknown: semel.Retry}
		return semel.Once(ctx, client, options, func(context.Context, *semel.Attempt) (string, error) {
			return work(), nil
		})
	}
}

func withStubs(address string) chargeFunc {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	stub := pb.NewIdempotencyServiceClient(conn)
	fingerprint := &pb.ClaimRequest_Fingerprint{Fingerprint: strings.Repeat("5e", 32)}
	return func(ctx context.Context, key string, work func() string) (value string, err error) {
		claim, err := stub.Claim(ctx, &pb.ClaimRequest{Scope: "charge", Key: key, Payload: fingerprint, AttemptId: random(32)})
		if err != nil {
			return "", err
		}
		if claim.Outcome != pb.Outcome_OUTCOME_ACQUIRED {
			err = json.Unmarshal(claim.Result.GetBody(), &value)
			return value, err
		}
		value = work()
		result := &pb.Result{Body: []byte(`"` + value + `"`)}
		_, err = stub.Complete(ctx, &pb.CompleteRequest{Scope: "charge", Key: key, Token: claim.Token, Result: result})
		return value, err
	}
}

type worker struct {
	charge chargeFunc
	filler string
	runs   atomic.Int64
	keys   int
	recent [keysToRetry]string
}

func (w *worker) call(key string) {
	// Callers in a service have a context that can be cancelled, which costs the client more.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	expected := (key + w.filler)[:resultBytes]
	result, err := w.charge(ctx, key, func() string {
		w.runs.Add(1)
		return expected
	})
	if check(err); result != expected {
		log.Fatal("a call got the wrong result")
	}
}

func (w *worker) measure(callers int, seconds float64) map[string]float64 {
	var mu sync.Mutex
	var running sync.WaitGroup
	var latencies []float64
	began := time.Now()
	for i := 0; i < callers; i++ {
		running.Add(1)
		go func() {
			defer running.Done()
			for more := true; more; more = time.Since(began).Seconds() < seconds {
				key, start := random(32), time.Now()
				w.call(key)
				mu.Lock()
				latencies = append(latencies, 1000*time.Since(start).Seconds())
				w.recent[w.keys%keysToRetry] = key
				w.keys++
				mu.Unlock()
			}
		}()
	}
	running.Wait()
	calls := len(latencies)
	rate := float64(calls) / time.Since(began).Seconds()
	sort.Float64s(latencies)
	return map[string]float64{
		"calls": float64(calls), "rate": rate, "p50_ms": latencies[calls/2], "p99_ms": latencies[calls*99/100],
	}
}

func (w *worker) verify() {
	for _, key := range w.recent {
		if key != "" {
			w.call(key)
		}
	}
	if runs := w.runs.Load(); runs != int64(w.keys) {
		log.Fatalf("%d keys led to %d runs", w.keys, runs)
	}
}

func main() {
	open := map[string]func(string) chargeFunc{"semel": withClient, "stubs": withStubs}[os.Args[1]]
	w := &worker{charge: open(os.Args[2]), filler: random(resultBytes)}
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var method string
		var callers int
		var replay bool
		var seconds float64
		check(input.Decode(&[]any{&method, &callers, &replay, &seconds}))
		var reply any
		switch {
		case replay:
			log.Fatal("this driver makes first calls only")
		case method == "verify":
			w.verify()
		default:
			reply = w.measure(callers, seconds)
		}
		check(json.NewEncoder(os.Stdout).Encode(reply))
	}
}

func random(characters int) string {
	data := make([]byte, characters/2)
	_, err := rand.Read(data)
	check(err)
	return hex.EncodeToString(data)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
