package semel

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	pb "semel/gen/semel/v1"
)

// These formats are stored, so they never change. README.md and docs/reference/client-formats.md
// specify them.
const (
	formatHeader = "semel-format"
	errorFormat  = "error/1"
	// Lists the positions of the headers whose bytes were not UTF-8, and are stored as Latin-1.
	latin1Header = "semel-latin1-1"
	// Lists the errors that a final error wraps, each as its causeID.
	causesHeader = "semel-go-causes-1"

	resultBytes            = 1 << 20
	mostCauses             = 32
	resultHeaders          = 1000
	errorMessageCharacters = 10_000
)

var errTooLarge = errors.New("it takes more than 1 MiB")

// Result is what an operation produced, as the low-level calls see it. The body and the headers
// may take 1 MiB in all.
type Result struct {
	Code    int32
	Headers []Header
	Body    []byte
	// Failed means that the result is a final error. Fail sets it.
	Failed bool
	// Omitted means that the operation finished, but its body is not stored.
	Omitted bool
}

// Header is one header of a Result. It replays byte for byte, even if it is not UTF-8.
type Header struct{ Name, Value string }

// message copies the body, since a call may outlive its caller.
func (r Result) message() (*pb.Result, error) {
	message := &pb.Result{Code: r.Code, Body: append([]byte(nil), r.Body...), Failed: r.Failed, Omitted: r.Omitted}
	var latin1 []string
	for i, h := range r.Headers {
		if !utf8.ValidString(h.Name) || !utf8.ValidString(h.Value) {
			h = Header{fromLatin1(h.Name), fromLatin1(h.Value)}
			latin1 = append(latin1, strconv.Itoa(i))
		}
		message.Headers = append(message.Headers, &pb.Header{Name: h.Name, Value: h.Value})
	}
	if latin1 != nil {
		message.Headers = append(message.Headers, &pb.Header{Name: latin1Header, Value: strings.Join(latin1, ",")})
	}
	size := len(r.Body)
	for _, h := range message.Headers {
		size += len(h.Name) + len(h.Value)
	}
	if size > resultBytes || len(message.Headers) > resultHeaders {
		return nil, invalid("a result may take 1 MiB and 1,000 headers at most")
	}
	return message, nil
}

func readResult(message *pb.Result) *Result {
	if message == nil {
		return nil
	}
	r := &Result{Code: message.Code, Body: message.Body, Failed: message.Failed, Omitted: message.Omitted}
	for _, h := range message.Headers {
		if h.Name != latin1Header {
			r.Headers = append(r.Headers, Header{h.Name, h.Value})
			continue
		}
		for _, position := range strings.Split(h.Value, ",") {
			if i, err := strconv.Atoi(position); err == nil && i >= 0 && i < len(r.Headers) {
				r.Headers[i] = Header{toLatin1(r.Headers[i].Name), toLatin1(r.Headers[i].Value)}
			}
		}
	}
	return r
}

func fromLatin1(raw string) string {
	var text []rune
	for _, b := range []byte(raw) {
		text = append(text, rune(b))
	}
	return string(text)
}

func toLatin1(text string) string {
	var raw []byte
	for _, r := range text {
		raw = append(raw, byte(r))
	}
	return string(raw)
}

// storeValue returns the value's JSON, if that is seen to give the value back.
func storeValue[T any](value T) (result *pb.Result, err error) {
	defer func() {
		// The work has run, and must be recorded as finished whatever its marshaler does.
		if cause := recover(); cause != nil {
			result, err = nil, fmt.Errorf("its marshaler panicked: %v", cause)
		}
	}()
	if isNothing[T]() {
		return &pb.Result{Body: []byte("null")}, nil
	}
	var headers []Header
	text, err := marshal(value)
	if err == errRawString {
		headers = []Header{{formatHeader, rawStringsFormat}}
		text, err = marshal(withStrings(value, escapeRaw))
	}
	if err != nil {
		return nil, err
	}
	if result, err = (Result{Headers: headers, Body: text}).message(); err != nil {
		return nil, errTooLarge
	}
	var rebuilt T
	if err := unmarshal(text, &rebuilt); err != nil {
		return nil, err
	}
	if again, err := marshal(rebuilt); err != nil || !sameJSON(text, again) {
		return nil, errors.New("its JSON does not give it back")
	}
	return result, nil
}

func sameJSON(a, b []byte) bool {
	if bytes.Equal(a, b) {
		return true
	}
	a, errA := canonical(a)
	b, errB := canonical(b)
	return errA == nil && errB == nil && bytes.Equal(a, b)
}

// isNothing says whether T is struct{}, the result of work that has none.
func isNothing[T any]() bool {
	_, ok := any((*T)(nil)).(*struct{})
	return ok
}

// storedErrorBody is the body of a result in the format error/1.
type storedErrorBody struct {
	Type    string         `json:"type"`
	Message string         `json:"message"`
	Data    map[string]any `json:"data"`
}

// storeError keeps the type and the message even when the data cannot be kept, and then says why.
func storeError(e *StoredError) (*pb.Result, error) {
	body := storedErrorBody{truncate(e.TypeName, 255), truncate(e.Message, errorMessageCharacters), e.Data}
	headers := []*pb.Header{{Name: formatHeader, Value: errorFormat}}
	causes := strings.Join(appendCauses(nil, e.cause), ",")
	if causes != "" {
		headers = append(headers, &pb.Header{Name: causesHeader, Value: causes})
	}
	result, lost := storeValue(body)
	if lost == nil && len(result.Headers) > 0 {
		lost = errRawString
	} else if lost == nil && len(result.Body) > resultBytes-len(formatHeader+errorFormat+causesHeader+causes) {
		lost = errTooLarge
	}
	if lost != nil || e.Data == nil {
		body.Data = map[string]any{}
		result, _ = storeValue(body)
	}
	result.Headers = headers
	return result, lost
}

// replay returns the first call's value, or its final error.
func replay[T any](name Name, result *pb.Result) (value T, err error) {
	omitted := func(format string, args ...any) (zero T, err error) {
		return zero, newError(ErrResultOmitted, "RESULT_OMITTED", "%s has %s", name.describe(), fmt.Sprintf(format, args...))
	}
	format, body := "", result.GetBody()
	var causes []string
	for _, h := range result.GetHeaders() {
		switch h.Name {
		case formatHeader:
			format = h.Value
		case causesHeader:
			causes = strings.Split(h.Value, ",")
		}
	}
	switch {
	case result.GetOmitted() && result.Failed:
		return omitted("failed, but its error is not kept")
	case result.GetOmitted():
		return omitted("finished, but its result is not kept")
	case result.GetFailed():
		var stored storedErrorBody
		if format != errorFormat || unmarshal(body, &stored) != nil { // An operator or a plain stub stored it.
			code := json.Number(strconv.Itoa(int(result.Code)))
			stored = storedErrorBody{"Error", strings.ToValidUTF8(string(body), "\uFFFD"), map[string]any{"code": code}}
		}
		if causes == nil { // Another language stored it, or an earlier release, so only its text is known.
			causes = []string{causeID(errors.New(stored.Message))}
		}
		return value, &StoredError{TypeName: stored.Type, Message: stored.Message, Data: stored.Data, causes: causes}
	case isNothing[T]():
		return value, nil
	case format != "" && format != rawStringsFormat:
		return omitted("finished, but its result is in the format %q, which this client cannot read", format)
	case len(body) == 0 || isNull(body):
		if zero, _ := json.Marshal(value); !isNull(zero) {
			return omitted("finished with no value, which a %T cannot show", value)
		}
		body = []byte("null")
	}
	if err := unmarshal(body, &value); err != nil {
		return omitted("finished, but its result does not fit a %T: %v", value, err)
	}
	if isOfAnotherShape(body, value) {
		return omitted("finished, but its result fills no field of a %T", value)
	}
	if format == rawStringsFormat {
		value = withStrings(value, unescapeRaw)
	}
	return value, nil
}

// isOfAnotherShape says that the JSON left a struct empty, and has members that the struct lacks.
// Unknown members alone are no error, since a deploy may have removed a field.
func isOfAnotherShape(body []byte, value any) bool {
	v := reflect.Indirect(reflect.ValueOf(value))
	if _, isMessage := value.(proto.Message); isMessage || v.Kind() != reflect.Struct || !v.IsZero() {
		return false
	}
	strict := json.NewDecoder(bytes.NewReader(body))
	strict.DisallowUnknownFields()
	return strict.Decode(reflect.New(v.Type()).Interface()) != nil
}
