package semel

import (
	"database/sql"
	"encoding/json"
	"errors"
	"math"
	"math/big"
	"net/http"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "semel/gen/semel/v1"
)

func TestTheReferenceVectors(t *testing.T) {
	var vectors struct {
		Accepted, Refused []struct {
			Name, Text, Fingerprint string
			Texts                   []string
			IgnoreFields            []string `json:"ignore_fields"`
		}
	}
	text, err := os.ReadFile("../../docs/reference/fingerprint-vectors.json")
	if err != nil || json.Unmarshal(text, &vectors) != nil || len(vectors.Accepted) == 0 {
		t.Fatal("cannot read the vectors", err)
	}
	for _, vector := range vectors.Accepted {
		for _, text := range vector.Texts {
			if got, err := Fingerprint(json.RawMessage(text)); len(vector.IgnoreFields) == 0 && got != vector.Fingerprint {
				t.Errorf("%s: %q gave %q, %v", vector.Name, text, got, err)
			}
		}
	}
	for _, vector := range vectors.Refused {
		if _, err := Fingerprint(json.RawMessage(vector.Text)); len(vector.IgnoreFields) == 0 && !errors.Is(err, ErrInvalidArgument) {
			t.Errorf("%s: got %v", vector.Name, err)
		}
	}
}

type base struct{ ID int }

type shadowing struct {
	base
	ID int
}

type stamped struct {
	time.Time
	Amount int
}

// ownWord embeds a marshaler, but has one of its own.
type ownWord stamped

func (o ownWord) MarshalJSON() ([]byte, error) { return json.Marshal(o.Amount) }

type loop struct{ Next *loop }

type panicking struct{}

func (panicking) MarshalJSON() ([]byte, error) { panic("no") }

func TestWhatJSONWouldLoseIsRefusedAsAPayloadAndNotStoredAsAResult(t *testing.T) {
	cycle := &loop{}
	cycle.Next = cycle
	for name, value := range map[string]any{
		"an unexported field": struct{ amount int }{1},
		"a field tagged -": struct {
			ChargeID string `json:"-"`
		}{"ch_1"},
		"one deep inside":       map[string][]any{"items": {&struct{ amount int }{1}}},
		"an error":              map[string]any{"cause": errors.New("declined")},
		"a shadowed field":      shadowing{base{1}, 2},
		"a borrowed marshaler":  stamped{time.Now(), 100},
		"a big.Int by value":    struct{ Amount big.Int }{*big.NewInt(5)},
		"half a surrogate pair": json.RawMessage(`"\ud800"`),
		"NaN":                   math.NaN(),
		"a cycle":               cycle,
	} {
		if _, err := Fingerprint(value); !errors.Is(err, ErrInvalidArgument) {
			t.Errorf("%s as a payload: got %v", name, err)
		}
		if result, err := storeValue(value); err == nil {
			t.Errorf("%s as a result: stored %s", name, result.Body)
		}
	}
	if _, err := storeValue(ownWord{Amount: 1}); err == nil {
		t.Error("stored a type that cannot be read back")
	}
	if _, err := storeValue(panicking{}); err == nil {
		t.Error("stored a value whose marshaler panics")
	}
}

func TestPayloadsCountByTheirJSON(t *testing.T) {
	type payment struct {
		base
		Amount uint64 `json:"amount"`
		Note   string `json:"note,omitempty"`
		Trace  string `json:"-" semel:"-"`
		cache  []byte
	}
	for text, value := range map[string]any{
		`{"ID": 1, "amount": 18446744073709551615}`: payment{base{1}, math.MaxUint64, "", "t", nil},
		`{"ID": 2}`:              shadowing{ID: 2},
		`100`:                    ownWord{time.Now(), 100},
		`"\\ud800 \ud83d\udd11"`: `\ud800 🔑`,
		`{"attempt_id": "a", "fingerprint": "f"}`: &pb.ClaimRequest{AttemptId: "a", Payload: &pb.ClaimRequest_Fingerprint{Fingerprint: "f"}},
	} {
		want, _ := Fingerprint(json.RawMessage(text))
		if got, err := Fingerprint(value); err != nil || got != want {
			t.Errorf("%s: got %q, %v", text, got, err)
		}
	}
}

func TestOneInstantIsOnePayloadInEveryZone(t *testing.T) {
	type embedding struct{ time.Time }
	type order struct {
		At    time.Time
		Due   *time.Time
		Paid  sql.NullTime
		Sent  embedding
		Notes map[string]any
	}
	digests := func(at time.Time) fingerprints {
		value := &order{at, &at, sql.NullTime{Time: at, Valid: true}, embedding{at}, map[string]any{"seen": []any{at}}}
		got, err := fingerprintsOf(value, "")
		if released, _ := Fingerprint(value); err != nil || got.basic != released || value.Due.Location() != value.At.Location() {
			t.Fatalf("got %v, %v, and the caller has %v", got, err, value)
		}
		return got
	}
	at := time.Unix(1_900_000_000, 5).UTC()
	inTokyo := digests(at.In(time.FixedZone("JST", 9*3600)))
	if !inTokyo.matches(digests(at)) || inTokyo.matches(digests(at.Add(1))) {
		t.Error("the zone counts, or the instant does not")
	}
	if !inTokyo.matches(fingerprints{basic: inTokyo.basic}) {
		t.Error("a record from before the strict fingerprint no longer matches")
	}
	if got, _ := fingerprintsOf("2030-01-02T03:04:05+09:00", ""); got.strict != "" {
		t.Error("text was taken for a time")
	}
}

func replayed[T any](t *testing.T, value T) T {
	t.Helper()
	result, err := storeValue(value)
	if err == nil {
		value, err = replay[T](Name{}, result)
	}
	if err != nil {
		t.Fatalf("%T: %v", value, err)
	}
	return value
}

func TestResultsReplay(t *testing.T) {
	type charge struct {
		ID    uint64
		Total *big.Int
		At    time.Time
		Raw   []byte
		Tags  map[int]string
	}
	total, _ := new(big.Int).SetString("123456789012345678901234567890", 10)
	want := charge{math.MaxUint64, total, time.Date(2030, 1, 2, 3, 4, 5, 6, time.UTC), []byte{0xe9}, map[int]string{1: "<a>"}}
	if got := replayed(t, want); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	if got := replayed(t, base{}); got != (base{}) {
		t.Errorf("got %+v", got)
	}
	if now := time.Now(); !replayed(t, now).Equal(now) {
		t.Error("the time changed")
	}
	if replayed[*charge](t, nil) != nil || replayed[*pb.Reply](t, nil) != nil || replayed[any](t, nil) != nil {
		t.Error("nil replayed as a value")
	}
	if got := replayed(t, map[string]any{"id": int64(1<<53 + 1)}); got["id"] != json.Number("9007199254740993") {
		t.Errorf("got %#v", got)
	}
	message := &pb.Reply{Reply: &pb.Reply_Claim{Claim: &pb.ClaimResponse{Attempt: 1<<53 + 1}}}
	if got := replayed(t, message); !proto.Equal(got, message) {
		t.Errorf("got %v", got)
	}
}

func TestStringsThatAreNotUTF8ReplayButAreNoPayload(t *testing.T) {
	type status struct{ Reason string }
	type response struct {
		status
		Header http.Header
		Parts  []any
		Note   *string
		At     time.Time
	}
	build := func() response {
		note := rawMark + "YQ=="
		header := http.Header{"Name": {"caf\xe9", "café"}, "\xff": nil}
		return response{status{"\xfe"}, header, []any{"\xe9", nil}, &note, time.Unix(1, 0).UTC()}
	}
	value := build()
	if got := replayed(t, value); !reflect.DeepEqual(got, build()) || !reflect.DeepEqual(value, build()) {
		t.Errorf("got %q, and the first caller has %q", got.Header, value.Header)
	}
	if _, err := Fingerprint(value); !errors.Is(err, ErrInvalidArgument) {
		t.Errorf("as a payload: got %v", err)
	}
}

func TestAResultThatDoesNotFitItsTypeIsNotGuessedAt(t *testing.T) {
	for _, body := range []string{"", "null", `"paid"`, `{"charge_id": 1}`, `{"ID": 1.5}`, `{"ID": 1} x`, `{"ID": 1, "note": "\udc00"}`} {
		if _, err := replay[base](Name{}, &pb.Result{Body: []byte(body)}); !errors.Is(err, ErrResultOmitted) {
			t.Errorf("%q: got %v", body, err)
		}
	}
}

func TestAFinalErrorOutlivesDataThatCannotBeStored(t *testing.T) {
	for _, data := range []any{math.Inf(1), "\xff", strings.Repeat("x", resultBytes-60)} {
		result, lost := storeError(&StoredError{TypeName: "Declined", Message: "caf\xe9", Data: map[string]any{"x": data}})
		if want := "{\"type\":\"Declined\",\"message\":\"caf\uFFFD\",\"data\":{}}"; lost == nil || string(result.Body) != want {
			t.Errorf("got %.80s, %v", result.Body, lost)
		}
	}
}
