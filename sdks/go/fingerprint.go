package semel

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"sort"
	"strconv"
	"strings"
)

// The canonical form is a stored format, specified in docs/reference/fingerprint.md.
const (
	deepestPayload  = 100
	longestNumber   = 1000
	largestExponent = 9999
	plainDigits     = 20
)

var (
	byteOrderMark = []byte("\uFEFF")
	// JSON without this has no time.Time in it, so its value need not be searched for one.
	timeOfDay = regexp.MustCompile(`T\d\d:\d\d`)
)

// fingerprints are the two digests of a payload. The strict one is compared where both sides have
// it. It has each time.Time in UTC, and only a payload with a time has one.
type fingerprints struct{ basic, strict string }

func (f fingerprints) matches(other fingerprints) bool {
	if f.strict != "" && other.strict != "" {
		return f.strict == other.strict
	}
	return f.basic == other.basic
}

func fingerprintsOf(payload any, own string) (fingerprints, error) {
	if (payload == nil) == (own == "") {
		return fingerprints{}, invalid("give one of Payload and Fingerprint")
	}
	if payload == nil {
		return fingerprints{basic: own}, nil
	}
	text, err := marshal(payload)
	basic, err := hashJSON(text, err)
	if err != nil || !timeOfDay.Match(text) {
		return fingerprints{basic: basic}, err
	}
	inUTC, hasTime := withTimesInUTC(payload)
	if !hasTime {
		return fingerprints{basic: basic}, nil
	}
	strict, err := Fingerprint(inUTC)
	return fingerprints{basic, strict}, err
}

// Fingerprint returns the digest of the payload's JSON, which is the same in every language. Give
// JSON text as a json.RawMessage. A time counts here as it is written, with its zone.
func Fingerprint(payload any) (string, error) {
	return hashJSON(marshal(payload))
}

func hashJSON(text []byte, err error) (string, error) {
	var form []byte
	if err == nil {
		form, err = canonical(text)
	}
	if err != nil {
		return "", invalid("Payload cannot be fingerprinted: %v", err)
	}
	hash := sha256.Sum256(form)
	return "v1:" + hex.EncodeToString(hash[:]), nil
}

// canonical respells valid JSON.
func canonical(text []byte) ([]byte, error) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	return appendValue(nil, decoder, 0)
}

func appendValue(out []byte, decoder *json.Decoder, depth int) ([]byte, error) {
	token, err := decoder.Token()
	if err != nil {
		return nil, err
	}
	switch token := token.(type) {
	case string:
		return appendString(out, token), nil
	case json.Number:
		return appendNumber(out, string(token))
	case bool:
		return strconv.AppendBool(out, token), nil
	case nil:
		return append(out, "null"...), nil
	}
	if depth == deepestPayload {
		return nil, fmt.Errorf("it is nested more than %d levels deep", deepestPayload)
	}
	if token == json.Delim('{') {
		return appendObject(out, decoder, depth+1)
	}
	out = append(out, '[')
	for comma := ""; decoder.More(); comma = "," {
		if out, err = appendValue(append(out, comma...), decoder, depth+1); err != nil {
			return nil, err
		}
	}
	_, err = decoder.Token()
	return append(out, ']'), err
}

func appendObject(out []byte, decoder *json.Decoder, depth int) ([]byte, error) {
	var names []string
	members := map[string][]byte{}
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return nil, err
		}
		name := token.(string)
		if members[name] != nil {
			return nil, errors.New("it has an object with a duplicate member name")
		}
		names = append(names, name)
		if members[name], err = appendValue(nil, decoder, depth); err != nil {
			return nil, err
		}
	}
	sort.Strings(names)
	out = append(out, '{')
	for i, name := range names {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(append(appendString(out, name), ':'), members[name]...)
	}
	_, err := decoder.Token()
	return append(out, '}'), err
}

func appendString(out []byte, text string) []byte {
	out = append(out, '"')
	for _, c := range []byte(text) {
		if i := strings.IndexByte("\"\\\b\t\n\f\r", c); i >= 0 {
			out = append(out, '\\', `"\btnfr`[i])
		} else if c < ' ' {
			out = fmt.Appendf(out, `\u%04x`, c)
		} else {
			out = append(out, c)
		}
	}
	return append(out, '"')
}

// appendNumber moves digits, so that nothing is rounded.
func appendNumber(out []byte, literal string) ([]byte, error) {
	if len(literal) > longestNumber {
		return nil, fmt.Errorf("it has a number longer than %d characters", longestNumber)
	}
	mantissa, power, _ := strings.Cut(strings.ToLower(literal), "e")
	exponent, err := strconv.Atoi(first(power, "0"))
	if err != nil || exponent > largestExponent || exponent < -largestExponent {
		return nil, fmt.Errorf("it has a number whose exponent is outside -%[1]d to %[1]d", largestExponent)
	}
	whole, fraction, _ := strings.Cut(mantissa, ".")
	padded := strings.TrimLeft(whole+fraction, "-0")
	digits := strings.TrimRight(padded, "0")
	if digits == "" {
		return append(out, '0'), nil
	}
	exponent += len(padded) - len(digits) - len(fraction)
	if literal[0] == '-' {
		out = append(out, '-')
	}
	out = append(out, digits...)
	if exponent >= 0 && exponent <= plainDigits-len(digits) {
		return append(out, strings.Repeat("0", exponent)...), nil
	}
	return strconv.AppendInt(append(out, 'e'), int64(exponent), 10), nil
}
