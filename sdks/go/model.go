package semel

import (
	"database/sql"
	"strings"
	"time"

	pb "semel/gen/semel/v1"
)

// Options say which key to claim, and how.
type Options struct {
	// Operation names the work, such as "charge". Once requires it.
	Operation string
	// Scope is the tenant or the account, from your own authentication. Whoever gives the same
	// operation, scope and key gets the same result. It is required: give AllAccounts if keys are
	// unique across all accounts.
	Scope string
	// Key is the idempotency key: 1 to 255 characters.
	Key string
	// Payload is what a retry must repeat. Only the fingerprint of its JSON leaves the process.
	Payload any
	// Fingerprint is a digest of your own, in place of Payload.
	Fingerprint string
	// Labels say what the key is for, to operators and reconcilers: 8 at most. A name is 1 to 64 of
	// A-Z, a-z, 0-9, "_", "-" and ".". A value is up to 256 characters, with no control characters.
	Labels map[string]string
	// OnUnknown says what happens after an attempt that may have acted. Once requires it.
	OnUnknown OnUnknown
	// Lease is how long the key stays taken if this process dies: 100 ms to 24 h. Zero means the
	// namespace's.
	Lease time.Duration
	// Wait is how long to wait for another attempt to end: 60 s at most. For Once, zero means long
	// enough to outlast a dead owner's lease, and NoWait means not at all.
	Wait time.Duration
	// Retention is how long the result replays, if longer than the namespace's.
	Retention time.Duration
	// Isolation is the level of OnceInTransaction's transaction. Zero means the database's default.
	Isolation sql.IsolationLevel
}

// NoWait makes Once return ErrInProgress at once while another attempt runs.
const NoWait time.Duration = -1

func (o Options) name() Name { return Name{o.Operation, o.Scope, o.Key} }

// OnUnknown says what happens after an attempt that may have acted.
type OnUnknown int32

const (
	// Retry runs the work again. It suits work that is safe to repeat.
	Retry = OnUnknown(pb.OnUnknown_ON_UNKNOWN_RETRY)
	// Hold keeps the key until someone finds out what happened.
	Hold = OnUnknown(pb.OnUnknown_ON_UNKNOWN_HOLD)
	// Reconcile holds for others, but grants to this caller, who finds out before it acts. It is
	// for Claim: OnceReconciled sets it.
	Reconcile = OnUnknown(pb.OnUnknown_ON_UNKNOWN_RECONCILE)
)

// Outcome is what a Claim decided.
type Outcome int32

// Do the work only after OutcomeAcquired.
const (
	OutcomeAcquired   = Outcome(pb.Outcome_OUTCOME_ACQUIRED)
	OutcomeReplay     = Outcome(pb.Outcome_OUTCOME_REPLAY)
	OutcomeInProgress = Outcome(pb.Outcome_OUTCOME_IN_PROGRESS)
	OutcomeMismatch   = Outcome(pb.Outcome_OUTCOME_MISMATCH)
	OutcomeExpired    = Outcome(pb.Outcome_OUTCOME_EXPIRED)
	OutcomeHeld       = Outcome(pb.Outcome_OUTCOME_HELD)
)

func (o Outcome) String() string { return strings.TrimPrefix(pb.Outcome(o).String(), "OUTCOME_") }

// Claim is the answer to Client.Claim. Outcome says which fields are set.
type Claim struct {
	Outcome Outcome
	Name    Name
	// Token is a secret that proves ownership.
	Token           string
	Attempt         int64
	Lease           time.Duration
	PreviousUnknown bool
	Checkpoint      *Checkpoint
	Result          *Result
	ExpiresAt       time.Time
	RetryAfter      time.Duration
}

// String leaves out the token, since values end up in logs.
func (c Claim) String() string { return c.Outcome.String() + " for " + c.Name.describe() }

// Checkpoint is a recovery point. The one with the highest sequence is handed to later attempts.
type Checkpoint struct {
	Sequence int64
	Data     []byte
}

// FailureKind is what a failed attempt is known to have done.
type FailureKind int32

const (
	// FailureRetryable means that nothing happened.
	FailureRetryable = FailureKind(pb.FailureKind_FAILURE_KIND_RETRYABLE)
	// FailureFinal means that the error is the result.
	FailureFinal = FailureKind(pb.FailureKind_FAILURE_KIND_FINAL)
	// FailureUnknown means that the work may have happened.
	FailureUnknown = FailureKind(pb.FailureKind_FAILURE_KIND_UNKNOWN)
)

// Failure is what Client.Fail reports.
type Failure struct {
	Kind FailureKind
	// Result is the error to replay, with FailureFinal only.
	Result *Result
	// Message is a note for operators. Its first 1,024 characters are kept.
	Message string
}

// LookupOptions are all optional.
type LookupOptions struct {
	// Wait is how long to wait for a running attempt to end: 60 s at most.
	Wait time.Duration
	// With one of these, Record.Matches says whether the key was used for it.
	Payload     any
	Fingerprint string
}

// State is where a record stands.
type State int32

// The proto describes each state.
const (
	StateAbsent    = State(pb.State_STATE_ABSENT)
	StateStarted   = State(pb.State_STATE_STARTED)
	StateCompleted = State(pb.State_STATE_COMPLETED)
	StateFailed    = State(pb.State_STATE_FAILED)
	StateUnknown   = State(pb.State_STATE_UNKNOWN)
	StateExpired   = State(pb.State_STATE_EXPIRED)
)

func (s State) String() string { return strings.TrimPrefix(pb.State(s).String(), "STATE_") }

// Record is the answer to Client.Lookup. All times are the store's, and zero if unset.
type Record struct {
	State           State
	Attempt         int64
	PreviousUnknown bool
	Held            bool
	Matches         *bool
	Result          *Result
	Checkpoint      *Checkpoint
	Message         string
	Labels          map[string]string

	CreatedAt, UpdatedAt, LeaseExpiresAt, ExpiresAt, ForgottenAt time.Time
}
