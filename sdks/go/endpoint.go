package semel

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"os"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

var (
	urlScheme  = regexp.MustCompile(`^(http|grpc)s?://`)
	grpcScheme = regexp.MustCompile(`^unix:|://`)
	listScheme = regexp.MustCompile(`^ipv[46]:`)
	printable  = regexp.MustCompile(`^[ -~]*$`)
)

// endpoint is the replicas' addresses with their credentials. The transport dials through it.
type endpoint struct {
	targets       []string
	token         string
	secure        bool
	ca, cert, key string
}

func newEndpoint(config Config) (*endpoint, error) {
	e := &endpoint{
		token: first(strings.TrimSpace(config.Token), setting("TOKEN")),
		ca:    first(config.TLSCA, setting("TLS_CA")),
		cert:  first(config.TLSCert, setting("TLS_CERT")),
		key:   first(config.TLSKey, setting("TLS_KEY")),
	}
	switch value := setting("TLS"); strings.ToLower(value) {
	case "1", "true", "yes", "on":
		e.secure = true
	case "", "0", "false", "no", "off":
		e.secure = config.TLS || e.ca != "" || e.cert != ""
	default:
		return nil, invalid("SEMEL_TLS must be true or false: %q", value)
	}
	address := first(strings.TrimSpace(config.Address), setting("ADDRESS"), "127.0.0.1:50051")
	for _, target := range strings.Split(listScheme.ReplaceAllString(address, ""), ",") {
		if target = strings.TrimSpace(target); grpcScheme.MatchString(target) {
			e.targets = append(e.targets, target)
		} else if target != "" {
			// Without the scheme, gRPC would use only one of the name's addresses.
			e.targets = append(e.targets, "dns:///"+strings.TrimPrefix(target, "dns:"))
		}
	}
	switch {
	case len(e.targets) == 0 || urlScheme.MatchString(address):
		return nil, invalid("Address must be host:port, such as 127.0.0.1:50051, not %q", address)
	case (e.cert == "") != (e.key == ""):
		return nil, invalid("TLSCert and TLSKey must be set together")
	case !printable.MatchString(e.token):
		return nil, invalid("Token must be printable ASCII")
	}
	if _, err := e.security(); err != nil {
		return nil, err
	}
	return e, nil
}

// dial does not block.
func (e *endpoint) dial(target string) (*grpc.ClientConn, error) {
	security, err := e.security()
	if err != nil {
		return nil, err
	}
	// The default leaves a restarted server unused for up to 120 s.
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, time.Second
	return grpc.NewClient(target, security,
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(`{"loadBalancingPolicy": "round_robin"}`),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 20 * time.Second}),
		// 10 s is the least that grpc-go allows.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{
			Time: 10 * time.Second, Timeout: 3 * time.Second, PermitWithoutStream: true,
		}),
	)
}

// security reads the PEM files afresh, so that a new channel picks up rotated ones.
func (e *endpoint) security() (grpc.DialOption, error) {
	if !e.secure {
		return grpc.WithTransportCredentials(insecure.NewCredentials()), nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if e.ca != "" {
		authority, err := readPEM("TLSCA", e.ca)
		if err != nil {
			return nil, err
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(authority) {
			return nil, invalid("TLSCA is not a PEM file of certificates: %s", e.ca)
		}
	}
	if e.cert != "" {
		cert, err := readPEM("TLSCert", e.cert)
		if err != nil {
			return nil, err
		}
		key, err := readPEM("TLSKey", e.key)
		if err != nil {
			return nil, err
		}
		pair, err := tls.X509KeyPair(cert, key)
		if err != nil {
			return nil, invalid("TLSCert and TLSKey are not a PEM pair: %v", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return grpc.WithTransportCredentials(credentials.NewTLS(config)), nil
}

func readPEM(name, path string) ([]byte, error) {
	if strings.Contains(path, "-----BEGIN ") { // The error of reading it would quote the key.
		return nil, invalid("%s must be the path of a PEM file, not its content", name)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, invalid("cannot read %s: %v", name, err)
	}
	return bytes.TrimPrefix(data, byteOrderMark), nil
}
