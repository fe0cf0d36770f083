// Package semel runs a retried operation once, and gives every retry the first result.
//
// Make one [Client] and share it. Protect a function or a message handler with [Once]. The
// client's methods are the service's own calls, for an attempt that outlives a function.
package semel

import (
	"log"
	"os"
	"strings"
	"sync"
	"time"
)

// Config says how to reach Semel. A text that is left empty comes from its SEMEL_* variable.
type Config struct {
	// Address is host:port, several of those separated by commas, or a gRPC target.
	// SEMEL_ADDRESS, or 127.0.0.1:50051.
	Address string
	// Namespace is one that the server has configured. SEMEL_NAMESPACE, or "default".
	Namespace string
	// Token is the bearer token. SEMEL_TOKEN.
	Token string
	// TLS alone trusts the system's root certificates. SEMEL_TLS.
	TLS bool
	// These are paths of PEM files, and any of them turns TLS on. SEMEL_TLS_CA, SEMEL_TLS_CERT
	// and SEMEL_TLS_KEY.
	TLSCA, TLSCert, TLSKey string

	// Timeout bounds a call with all its resends, apart from its wait. Zero means 10 s.
	Timeout time.Duration
	// RecordTimeout is how long Once waits for its result to be stored, and how long Close waits.
	// Recording goes on after Once has returned. Zero means 60 s.
	RecordTimeout time.Duration
	// CancelGrace is how long running work has to finish after its caller's context is cancelled,
	// before its own is. Zero means 10 s, and a negative value means none.
	CancelGrace time.Duration
	// Logf gets warnings of results that were omitted or not recorded. Nil means log.Printf.
	Logf func(format string, args ...any)
}

// Client talks to Semel. It is safe for concurrent use, and calls that overlap travel together.
type Client struct {
	config    Config
	transport *transport
	backlog   *backlog
	// dialects has the *dialect of each *sql.DB that was given to OnceInTransaction.
	dialects sync.Map
}

// NewClient checks the settings. It connects on the first call.
func NewClient(config Config) (*Client, error) {
	if config.Timeout < 0 || config.RecordTimeout < 0 {
		return nil, invalid("Timeout and RecordTimeout must not be negative")
	}
	config.Namespace = first(config.Namespace, setting("NAMESPACE"), "default")
	config.Timeout = first(config.Timeout, 10*time.Second)
	config.RecordTimeout = first(config.RecordTimeout, time.Minute)
	config.CancelGrace = first(config.CancelGrace, 10*time.Second)
	if config.Logf == nil {
		config.Logf = log.Printf
	}
	endpoint, err := newEndpoint(config)
	if err != nil {
		return nil, err
	}
	transport := newTransport(endpoint)
	return &Client{config: config, transport: transport, backlog: newBacklog(transport, config)}, nil
}

// Close waits up to RecordTimeout for results that are not yet stored. It logs each one that it
// abandons, and then returns ErrUnrecorded. Call it before the process exits.
//
// A later call opens the connections again, so work that is still running does not lose its result.
func (c *Client) Close() error {
	c.transport.awaitQuiet(c.config.RecordTimeout)
	defer c.transport.close()
	if count := c.backlog.abandon(); count > 0 {
		return newError(ErrUnavailable, "UNAVAILABLE", "%d abandoned after %v", count, c.config.RecordTimeout).asUnrecorded()
	}
	return nil
}

// Unrecorded counts what the client has yet to tell Semel, for your metrics.
func (c *Client) Unrecorded() Unrecorded {
	return c.backlog.snapshot()
}

func setting(name string) string {
	return strings.TrimSpace(os.Getenv("SEMEL_" + name))
}

// first returns the first value that is not zero.
func first[T comparable](values ...T) (zero T) {
	for _, value := range values {
		if value != zero {
			return value
		}
	}
	return zero
}
