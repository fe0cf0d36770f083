package semel

import (
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The kinds of error, for errors.Is. They have the names of the Python client's.
var (
	// ErrInProgress means that another attempt owns the key. Ask again after Error.RetryAfter.
	ErrInProgress = errors.New("semel: the key is in progress")
	// ErrMismatch means that the key was first used with another payload.
	ErrMismatch = errors.New("semel: the key was first used with another payload")
	// ErrExpired means that the key was used, and its result is no longer kept.
	ErrExpired = errors.New("semel: the key has expired")
	// ErrOutcomeUnknown means that an earlier attempt may have acted, so the key is held.
	ErrOutcomeUnknown = errors.New("semel: the key is held")
	// ErrStored means that the operation failed for good. The error is a *StoredError.
	ErrStored = errors.New("semel: the operation failed for good")
	// ErrResultOmitted means that the operation has finished, but its result was not stored or
	// cannot be rebuilt.
	ErrResultOmitted = errors.New("semel: the result is omitted")
	// ErrLeaseLost means that this attempt no longer owns the key.
	ErrLeaseLost = errors.New("semel: the lease is lost")
	// ErrAlreadyFinished means that this attempt has ended in another way. It is also ErrLeaseLost.
	ErrAlreadyFinished = fmt.Errorf("%w: the attempt has already ended", ErrLeaseLost)
	// ErrUnavailable means that the service gave no answer in time. A write may have landed.
	ErrUnavailable = errors.New("semel: the service is unavailable")
	// ErrInvalidArgument means that an input or a setting is malformed or over its limit.
	ErrInvalidArgument = errors.New("semel: invalid argument")
	// ErrUnknownNamespace means that the server has no such namespace.
	ErrUnknownNamespace = errors.New("semel: unknown namespace")
	// ErrAuth means that the token is missing or unknown, or lacks the namespace or the role.
	ErrAuth = errors.New("semel: not allowed")
	// ErrReceipt means that a receipt could not be read or written, or that the work ended the
	// transaction that it belongs to.
	ErrReceipt = errors.New("semel: the receipt failed")
	// ErrUnrecorded accompanies one of the others when the work succeeded, but its result is
	// not stored yet. Once then returns the work's value too.
	ErrUnrecorded = errors.New("semel: the work ran, but its result is not recorded")
)

// Error has the details of any error above but ErrStored, for errors.As.
type Error struct {
	// Reason is a stable name, such as "LEASE_LOST".
	Reason string
	// Code is the gRPC status, or OK if there was none.
	Code codes.Code
	// RetryAfter is set with ErrInProgress.
	RetryAfter time.Duration

	kind       error
	message    string
	unrecorded bool
}

func (e *Error) Error() string {
	if e.unrecorded {
		return fmt.Sprintf("%v: %s", ErrUnrecorded, e.message)
	}
	return "semel: " + e.message
}

func (e Error) asUnrecorded() *Error {
	e.unrecorded = true
	return &e
}

// Is makes errors.Is match the error's kind.
func (e *Error) Is(target error) bool {
	return errors.Is(e.kind, target) || e.unrecorded && target == ErrUnrecorded
}

// StoredError is a final failure. The call that failed and every replay return the same fields.
type StoredError struct {
	TypeName string
	Message  string
	Data     map[string]any

	cause error
	// causes is set in a replay. It has the causeID of each error that cause wrapped.
	causes []string
}

func (e *StoredError) Error() string { return e.TypeName + ": " + e.Message }

// Is makes errors.Is match ErrStored. In a replay it also matches an error with the same type and
// text as one that the first call's error wrapped.
func (e *StoredError) Is(target error) bool {
	return target == ErrStored || target != ErrUnrecorded && slices.Contains(e.causes, causeID(target))
}

// causeID stands for an error in another process. It is a hash, since the text may hold user data.
func causeID(err error) string {
	id := digest(fmt.Sprintf("%T", err), fmt.Sprint(err))
	return hex.EncodeToString(id[:8])
}

// appendCauses adds the causeID of err and of every error that it wraps, up to mostCauses in all.
func appendCauses(ids []string, err error) []string {
	if err == nil || len(ids) == mostCauses {
		return ids
	}
	ids = append(ids, causeID(err))
	switch err := err.(type) {
	case *StoredError:
		ids = append(ids, err.causes[:min(len(err.causes), mostCauses-len(ids))]...)
		return appendCauses(ids, err.cause)
	case settled:
		return appendCauses(ids, err.cause)
	case interface{ Unwrap() []error }:
		for _, part := range err.Unwrap() {
			ids = appendCauses(ids, part)
		}
		return ids
	}
	return appendCauses(ids, errors.Unwrap(err))
}

// Unwrap returns what was given to Final, or nil in a replay.
func (e *StoredError) Unwrap() error { return e.cause }

func newError(kind error, reason, format string, args ...any) *Error {
	return &Error{Reason: reason, kind: kind, message: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error {
	return newError(ErrInvalidArgument, "INVALID_ARGUMENT", format, args...)
}

// receiptError keeps the database's error, if there is one, for errors.As.
func receiptError(cause error, format string, args ...any) error {
	err := newError(ErrReceipt, "RECEIPT", format, args...)
	if cause == nil {
		return err
	}
	return fmt.Errorf("%w: %w", err, cause)
}

var kindByReason = map[string]error{
	"LEASE_LOST":        ErrLeaseLost,
	"ALREADY_FINISHED":  ErrAlreadyFinished,
	"UNKNOWN_NAMESPACE": ErrUnknownNamespace,
}

var kindByCode = map[codes.Code]error{
	codes.InvalidArgument:   ErrInvalidArgument,
	codes.Unauthenticated:   ErrAuth,
	codes.PermissionDenied:  ErrAuth,
	codes.Unavailable:       ErrUnavailable,
	codes.DeadlineExceeded:  ErrUnavailable,
	codes.ResourceExhausted: ErrUnavailable,
	// gRPC's core sheds load as CANCELLED, and reports a broken stream as INTERNAL or UNKNOWN.
	codes.Canceled: ErrUnavailable,
	codes.Internal: ErrUnavailable,
	codes.Unknown:  ErrUnavailable,
}

// statusError returns the error for a status. After an ErrUnavailable, a request is sent again.
func statusError(code codes.Code, reason, message string) *Error {
	kind := kindByReason[reason]
	if kind == nil {
		kind = kindByCode[code]
	}
	if reason == "" && kind == ErrUnavailable {
		reason = "UNAVAILABLE"
	}
	return &Error{Reason: reason, Code: code, kind: kind, message: message}
}

var leadingReason = regexp.MustCompile(`^([A-Z_]+): `)

func streamError(err error) *Error {
	s := status.Convert(err)
	if s.Code() == codes.Unimplemented {
		return statusError(s.Code(), "UNIMPLEMENTED", "the server has no Stream call: upgrade the servers first")
	}
	reason := ""
	if match := leadingReason.FindStringSubmatch(s.Message()); match != nil {
		reason = match[1]
	}
	return statusError(s.Code(), reason, s.Message())
}
