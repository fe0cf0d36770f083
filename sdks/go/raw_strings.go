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
	rewrite(reflect.ValueOf(&value).Elem(), change)
	return value
}

// rewrite changes v itself, and copies whatever v refers to.
func rewrite(v reflect.Value, change func(string) string) {
	if v.IsZero() || marshalsItself(reflect.PointerTo(v.Type())) || !v.CanSet() && v.Kind() != reflect.Struct {
		return
	}
	rewritten := func(part reflect.Value) reflect.Value {
		own := reflect.New(part.Type()).Elem()
		own.Set(part)
		rewrite(own, change)
		return own
	}
	switch v.Kind() {
	case reflect.String:
		v.SetString(change(v.String()))
	case reflect.Pointer:
		v.Set(rewritten(v.Elem()).Addr())
	case reflect.Interface:
		v.Set(rewritten(v.Elem()))
	case reflect.Slice:
		v.Set(reflect.AppendSlice(reflect.MakeSlice(v.Type(), 0, v.Len()), v))
		fallthrough
	case reflect.Array:
		for i := 0; i < v.Len() && v.Type().Elem().Kind() != reflect.Uint8; i++ {
			rewrite(v.Index(i), change)
		}
	case reflect.Map:
		own := reflect.MakeMap(v.Type())
		for members := v.MapRange(); members.Next(); {
			own.SetMapIndex(rewritten(members.Key()), rewritten(members.Value()))
		}
		v.Set(own)
	case reflect.Struct:
		for i := 0; i < v.NumField(); i++ {
			if v.Type().Field(i).Tag.Get("json") != "-" {
				rewrite(v.Field(i), change)
			}
		}
	}
}
