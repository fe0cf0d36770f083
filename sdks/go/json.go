package semel

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

var (
	jsonMarshaler = reflect.TypeOf((*json.Marshaler)(nil)).Elem()
	textMarshaler = reflect.TypeOf((*encoding.TextMarshaler)(nil)).Elem()
	protoMessage  = reflect.TypeOf((*proto.Message)(nil)).Elem()
	// Every escape, so that none is matched from its middle. The group is half of a pair, alone.
	escapes = regexp.MustCompile(`(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f])|\\.`)

	errRawString = errors.New("it has a string that is not UTF-8. Give it as a []byte")
)

// marshal is json.Marshal, but fails where that would drop or change part of the value in silence.
func marshal(value any) ([]byte, error) {
	var text []byte
	var err error
	switch v := value.(type) {
	case proto.Message:
		if !v.ProtoReflect().IsValid() {
			return []byte("null"), nil
		}
		return protojson.MarshalOptions{UseProtoNames: true}.Marshal(v)
	case json.RawMessage:
		// Not the parser's error, which quotes the text.
		if text = bytes.TrimPrefix(v, byteOrderMark); !json.Valid(text) {
			err = errors.New("it is not valid JSON")
		}
	default:
		var out bytes.Buffer
		encoder := json.NewEncoder(&out)
		encoder.SetEscapeHTML(false)
		// The encoder goes first, since it finds cycles.
		if err = encoder.Encode(value); err == nil {
			err = findLoss(reflect.ValueOf(value))
		}
		text = bytes.TrimSuffix(out.Bytes(), []byte("\n"))
	}
	if err != nil {
		return nil, err
	}
	return text, checkText(text)
}

// unmarshal is json.Unmarshal, but exact: a number in an `any` becomes a json.Number.
func unmarshal(text []byte, into any) error {
	if err := checkText(text); err != nil {
		return err
	}
	if !json.Valid(text) {
		return errors.New("it is not valid JSON")
	}
	target := reflect.ValueOf(into)
	if message, ok := into.(proto.Message); ok {
		return protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(text, message)
	} else if target.Kind() == reflect.Pointer && !target.IsNil() && !isNull(text) {
		if kind := target.Type().Elem(); kind.Kind() == reflect.Pointer && kind.Implements(protoMessage) {
			target.Elem().Set(reflect.New(kind.Elem()))
			return unmarshal(text, target.Elem().Interface())
		}
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	return decoder.Decode(into)
}

func isNull(text []byte) bool { return string(bytes.TrimSpace(text)) == "null" }

// checkText finds what encoding/json would read as U+FFFD.
func checkText(text []byte) error {
	if !utf8.Valid(text) {
		return errors.New("it is not UTF-8")
	}
	if bytes.Contains(text, []byte(`\ud`)) || bytes.Contains(text, []byte(`\uD`)) {
		for _, match := range escapes.FindAllSubmatchIndex(text, -1) {
			if match[2] >= 0 {
				return errors.New("it has a string with an unpaired surrogate")
			}
		}
	}
	return nil
}

// findLoss looks for a part of the value that its JSON does not show. A type that marshals itself
// and a field tagged `semel:"-"` are taken at their word.
func findLoss(v reflect.Value) error {
	if !v.IsValid() {
		return nil
	}
	if kind := v.Type(); kind.Kind() != reflect.Pointer && kind.Kind() != reflect.Interface {
		if marshalsItself(kind) || v.CanAddr() && marshalsItself(reflect.PointerTo(kind)) {
			return findBorrowedMarshaler(v)
		}
	}
	switch v.Kind() {
	case reflect.String:
		if !utf8.ValidString(v.String()) {
			return errRawString
		}
	case reflect.Pointer, reflect.Interface:
		return findLoss(v.Elem())
	case reflect.Slice, reflect.Array:
		for i := 0; i < v.Len() && v.Type().Elem().Kind() != reflect.Uint8; i++ {
			if err := findLoss(v.Index(i)); err != nil {
				return err
			}
		}
	case reflect.Map:
		for members := v.MapRange(); members.Next(); {
			if err := findLoss(members.Key()); err != nil {
				return err
			}
			if err := findLoss(members.Value()); err != nil {
				return err
			}
		}
	case reflect.Struct:
		return findLostField(v, 0, map[string]writtenField{})
	}
	return nil
}

func marshalsItself(kind reflect.Type) bool {
	return kind.Implements(jsonMarshaler) || kind.Implements(textMarshaler)
}

// writtenField is the field that a JSON name stands for so far, and how deep it is embedded.
type writtenField struct {
	value reflect.Value
	depth int
}

func findLostField(v reflect.Value, depth int, written map[string]writtenField) error {
	isMessage := reflect.PointerTo(v.Type()).Implements(protoMessage)
	for i := 0; i < v.NumField(); i++ {
		field, value := v.Type().Field(i), v.Field(i)
		tag := field.Tag.Get("json")
		name, _, _ := strings.Cut(tag, ",")
		var err error
		switch inner := reflect.Indirect(value); {
		case tag == "-":
			err = findHidden(v, i, isMessage)
		case field.Anonymous && name == "" && !inner.IsValid():
		case field.Anonymous && name == "" && inner.Kind() == reflect.Struct && depth < deepestPayload:
			err = findLostField(inner, depth+1, written)
		case !field.IsExported():
			err = findHidden(v, i, isMessage)
		default:
			name = first(name, field.Name)
			// Of two fields with one name, JSON has the shallower, or neither.
			other, taken := written[name]
			if taken && (other.depth <= depth && !value.IsZero() || other.depth >= depth && !other.value.IsZero()) {
				return fmt.Errorf("two fields have the JSON name %q", name)
			}
			if !taken || depth < other.depth {
				written[name] = writtenField{value, depth}
			}
			err = findLoss(value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// findHidden refuses a field that JSON leaves out, unless it is unset or is tagged as not needed.
func findHidden(v reflect.Value, i int, isMessage bool) error {
	field := v.Type().Field(i)
	if isMessage || field.Tag.Get("semel") == "-" || v.Field(i).IsZero() {
		return nil
	}
	return fmt.Errorf("JSON leaves out the field %s of %v: export it with a JSON name, or tag it "+
		"`semel:\"-\"` if a retry can do without it", field.Name, v.Type())
}

// findBorrowedMarshaler catches a struct that embeds a type such as time.Time, and so is written
// as that type alone.
func findBorrowedMarshaler(v reflect.Value) error {
	if v.Kind() != reflect.Struct || !v.CanInterface() {
		return nil
	}
	var embedded, others []reflect.Value
	for i := 0; i < v.NumField(); i++ {
		field, value := v.Type().Field(i), v.Field(i)
		if field.Anonymous && value.CanInterface() && (marshalsItself(field.Type) || marshalsItself(reflect.PointerTo(field.Type))) {
			embedded = append(embedded, value)
		} else if field.IsExported() && field.Tag.Get("semel") != "-" && !value.IsZero() {
			others = append(others, value)
		}
	}
	for _, part := range embedded {
		if len(others) > 0 && bytes.Equal(plainJSON(part), plainJSON(v)) {
			return fmt.Errorf("%v is written as the %v that it embeds, without its other fields", v.Type(), part.Type())
		}
	}
	return nil
}

func plainJSON(v reflect.Value) []byte {
	if v.CanAddr() {
		v = v.Addr()
	}
	text, _ := json.Marshal(v.Interface())
	return text
}
