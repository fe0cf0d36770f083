package semel

import (
	"encoding/base64"
	"reflect"
	"strings"
	"unicode/utf8"
)

// A Go string may hold any bytes, as an HTTP header does, and a JSON string may not. A result with
// such strings is stored in a format of its own: JSON in which each is rawMark and its base64.
const (
	rawStringsFormat = "go-strings/1"
	rawMark          = "\x00base64:"
)

func escapeRaw(text string) string {
	if utf8.ValidString(text) && !strings.HasPrefix(text, rawMark) {
		return text
	}
	return rawMark + base64.StdEncoding.EncodeToString([]byte(text))
}

func unescapeRaw(text string) string {
	if strings.HasPrefix(text, rawMark) {
		if raw, err := base64.StdEncoding.DecodeString(text[len(rawMark):]); err == nil {
			return string(raw)
		}
	}
	return text
}

// withStrings returns a copy of the value with every string that its JSON shows changed.
func withStrings[T any](value T, change func(string) string) T {
	rewrite(reflect.ValueOf(&value).Elem(), func(v reflect.Value) bool {
		if marshalsItself(reflect.PointerTo(v.Type())) {
			return false
		}
		if v.Kind() == reflect.String {
			v.SetString(change(v.String()))
		}
		return true
	})
	return value
}
