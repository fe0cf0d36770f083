// Package semel runs a retried operation once, and gives every retry the first result.
//
// Make one [Client] and share it. Protect a function or a message handler with [Once]. The
// client's methods are the service's own calls, for an attempt that outlives a function.
package semel

import (
	"log"
	"os"
	"strings"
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
	// RecordTimeout is how long Once keeps trying to store the result of work that has run.
	// Zero means 60 s.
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
	return &Client{config, newTransport(endpoint)}, nil
}

// Close waits up to Timeout for calls still on their way, then closes the connections. A later
// call opens them again, so work that is still running does not lose its result.
func (c *Client) Close() error {
	return c.transport.close(c.config.Timeout)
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

func shorter(a, b time.Duration) time.Duration {
	if a < b {
		return a
	}
	return b
}

func longer(a, b time.Duration) time.Duration {
	if a > b {
		return a
	}
	return b
}
