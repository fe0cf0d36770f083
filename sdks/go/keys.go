package semel

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"strings"
	"unicode/utf8"
)

// AllAccounts is the Scope of keys that are unique across all accounts, such as a broker's message
// ids. Whoever gives such a key gets its result. No account has this name, since Semel refuses
// control characters in a scope.
const AllAccounts = "\x00all accounts"

// Name identifies a record within the client's namespace.
type Name struct {
	// Operation names the work, such as "charge". If it is empty, Scope is sent as it is.
	Operation string
	// Scope is the tenant or the account, from your own authentication.
	Scope string
	// Key is the idempotency key: 1 to 255 characters.
	Key string
}

var operationEscapes = strings.NewReplacer("%", "%25", ":", "%3A")

// WireScope is the scope that the service sees, and that `semel lookup` takes.
func (n Name) WireScope() string {
	if n.Scope == AllAccounts {
		n.Scope = ""
	}
	if n.Operation == "" || n.Scope == "" {
		return operationEscapes.Replace(n.Operation) + n.Scope
	}
	return operationEscapes.Replace(n.Operation) + ":" + n.Scope
}

// describe shows a hash in place of the key, as the server's logs and `semel hash` do.
func (n Name) describe() string {
	hash := sha256.Sum256([]byte(n.Key))
	return fmt.Sprintf("the key with hash %x in scope %q", hash[:8], n.WireScope())
}

// digest hashes each part after its length, so that no two lists of parts give the same input.
func digest(parts ...string) [sha256.Size]byte {
	var data []byte
	for _, part := range parts {
		data = append(binary.BigEndian.AppendUint32(data, uint32(len(part))), part...)
	}
	return sha256.Sum256(data)
}

// DownstreamKey returns what Attempt.DownstreamKey gave the work, for code outside it, such as a
// reconciler's endpoint. scope is the record's WireScope.
func DownstreamKey(namespace, scope, key, step string) string {
	id := digest("semel.downstream.v1", namespace, scope, key, step)
	id[6] = id[6]&0x0f | 0x80
	id[8] = id[8]&0x3f | 0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:16])
}

// truncate keeps the first characters of a text, as valid UTF-8.
func truncate(text string, characters int) string {
	if utf8.RuneCountInString(text) > characters {
		text = string([]rune(text)[:characters])
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}
