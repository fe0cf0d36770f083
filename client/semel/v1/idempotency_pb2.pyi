from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_ACQUIRED: _ClassVar[Outcome]
    OUTCOME_REPLAY: _ClassVar[Outcome]
    OUTCOME_IN_PROGRESS: _ClassVar[Outcome]
    OUTCOME_MISMATCH: _ClassVar[Outcome]
    OUTCOME_EXPIRED: _ClassVar[Outcome]
    OUTCOME_HELD: _ClassVar[Outcome]

class FailureKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_KIND_UNSPECIFIED: _ClassVar[FailureKind]
    FAILURE_KIND_RETRYABLE: _ClassVar[FailureKind]
    FAILURE_KIND_FINAL: _ClassVar[FailureKind]
    FAILURE_KIND_UNKNOWN: _ClassVar[FailureKind]

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_UNSPECIFIED: _ClassVar[State]
    STATE_ABSENT: _ClassVar[State]
    STATE_STARTED: _ClassVar[State]
    STATE_COMPLETED: _ClassVar[State]
    STATE_FAILED: _ClassVar[State]
    STATE_UNKNOWN: _ClassVar[State]
    STATE_EXPIRED: _ClassVar[State]

class OnUnknown(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ON_UNKNOWN_UNSPECIFIED: _ClassVar[OnUnknown]
    ON_UNKNOWN_RETRY: _ClassVar[OnUnknown]
    ON_UNKNOWN_HOLD: _ClassVar[OnUnknown]
    ON_UNKNOWN_RECONCILE: _ClassVar[OnUnknown]

class Source(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SOURCE_UNSPECIFIED: _ClassVar[Source]
    SOURCE_WORK: _ClassVar[Source]
    SOURCE_RECONCILED: _ClassVar[Source]
    SOURCE_ADOPTED: _ClassVar[Source]
    SOURCE_RECEIPT: _ClassVar[Source]
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_ACQUIRED: Outcome
OUTCOME_REPLAY: Outcome
OUTCOME_IN_PROGRESS: Outcome
OUTCOME_MISMATCH: Outcome
OUTCOME_EXPIRED: Outcome
OUTCOME_HELD: Outcome
FAILURE_KIND_UNSPECIFIED: FailureKind
FAILURE_KIND_RETRYABLE: FailureKind
FAILURE_KIND_FINAL: FailureKind
FAILURE_KIND_UNKNOWN: FailureKind
STATE_UNSPECIFIED: State
STATE_ABSENT: State
STATE_STARTED: State
STATE_COMPLETED: State
STATE_FAILED: State
STATE_UNKNOWN: State
STATE_EXPIRED: State
ON_UNKNOWN_UNSPECIFIED: OnUnknown
ON_UNKNOWN_RETRY: OnUnknown
ON_UNKNOWN_HOLD: OnUnknown
ON_UNKNOWN_RECONCILE: OnUnknown
SOURCE_UNSPECIFIED: Source
SOURCE_WORK: Source
SOURCE_RECONCILED: Source
SOURCE_ADOPTED: Source
SOURCE_RECEIPT: Source

class Header(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("code", "headers", "body", "failed", "omitted")
    CODE_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    code: int
    headers: _containers.RepeatedCompositeFieldContainer[Header]
    body: bytes
    failed: bool
    omitted: bool
    def __init__(self, code: _Optional[int] = ..., headers: _Optional[_Iterable[_Union[Header, _Mapping]]] = ..., body: _Optional[bytes] = ..., failed: bool = ..., omitted: bool = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("sequence", "data")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    data: bytes
    def __init__(self, sequence: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class ClaimRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "fingerprint", "json_payload", "ignore_fields", "attempt_id", "lease", "wait", "on_unknown", "strict_fingerprint", "retention", "has_receipt", "http", "labels", "observed")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    JSON_PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELDS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    ON_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    STRICT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    HAS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    HTTP_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    fingerprint: str
    json_payload: str
    ignore_fields: _containers.RepeatedScalarFieldContainer[str]
    attempt_id: str
    lease: _duration_pb2.Duration
    wait: _duration_pb2.Duration
    on_unknown: OnUnknown
    strict_fingerprint: str
    retention: _duration_pb2.Duration
    has_receipt: bool
    http: bool
    labels: _containers.ScalarMap[str, str]
    observed: bool
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., fingerprint: _Optional[str] = ..., json_payload: _Optional[str] = ..., ignore_fields: _Optional[_Iterable[str]] = ..., attempt_id: _Optional[str] = ..., lease: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., wait: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., on_unknown: _Optional[_Union[OnUnknown, str]] = ..., strict_fingerprint: _Optional[str] = ..., retention: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., has_receipt: bool = ..., http: bool = ..., labels: _Optional[_Mapping[str, str]] = ..., observed: bool = ...) -> None: ...

class ClaimResponse(_message.Message):
    __slots__ = ("outcome", "token", "attempt", "lease", "previous_unknown", "checkpoint", "result", "expires_at", "retry_after")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    token: str
    attempt: int
    lease: _duration_pb2.Duration
    previous_unknown: bool
    checkpoint: Checkpoint
    result: Result
    expires_at: _timestamp_pb2.Timestamp
    retry_after: _duration_pb2.Duration
    def __init__(self, outcome: _Optional[_Union[Outcome, str]] = ..., token: _Optional[str] = ..., attempt: _Optional[int] = ..., lease: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., previous_unknown: bool = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., expires_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., retry_after: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class CompleteRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "token", "result", "source")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    token: str
    result: Result
    source: Source
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., token: _Optional[str] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., source: _Optional[_Union[Source, str]] = ...) -> None: ...

class CompleteResponse(_message.Message):
    __slots__ = ("expires_at",)
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    expires_at: _timestamp_pb2.Timestamp
    def __init__(self, expires_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class FailRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "token", "kind", "result", "message", "unbind", "attempt_id", "source")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    UNBIND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    token: str
    kind: FailureKind
    result: Result
    message: str
    unbind: bool
    attempt_id: str
    source: Source
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., token: _Optional[str] = ..., kind: _Optional[_Union[FailureKind, str]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., message: _Optional[str] = ..., unbind: bool = ..., attempt_id: _Optional[str] = ..., source: _Optional[_Union[Source, str]] = ...) -> None: ...

class FailResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "wait", "fingerprint", "json_payload", "ignore_fields", "strict_fingerprint")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    JSON_PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELDS_FIELD_NUMBER: _ClassVar[int]
    STRICT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    wait: _duration_pb2.Duration
    fingerprint: str
    json_payload: str
    ignore_fields: _containers.RepeatedScalarFieldContainer[str]
    strict_fingerprint: str
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., wait: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., fingerprint: _Optional[str] = ..., json_payload: _Optional[str] = ..., ignore_fields: _Optional[_Iterable[str]] = ..., strict_fingerprint: _Optional[str] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("state", "attempt", "previous_unknown", "held", "result", "checkpoint", "message", "created_at", "updated_at", "lease_expires_at", "expires_at", "forgotten_at", "matches", "labels", "downstream_key")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    UPDATED_AT_FIELD_NUMBER: _ClassVar[int]
    LEASE_EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_AT_FIELD_NUMBER: _ClassVar[int]
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DOWNSTREAM_KEY_FIELD_NUMBER: _ClassVar[int]
    state: State
    attempt: int
    previous_unknown: bool
    held: bool
    result: Result
    checkpoint: Checkpoint
    message: str
    created_at: _timestamp_pb2.Timestamp
    updated_at: _timestamp_pb2.Timestamp
    lease_expires_at: _timestamp_pb2.Timestamp
    expires_at: _timestamp_pb2.Timestamp
    forgotten_at: _timestamp_pb2.Timestamp
    matches: bool
    labels: _containers.ScalarMap[str, str]
    downstream_key: str
    def __init__(self, state: _Optional[_Union[State, str]] = ..., attempt: _Optional[int] = ..., previous_unknown: bool = ..., held: bool = ..., result: _Optional[_Union[Result, _Mapping]] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., message: _Optional[str] = ..., created_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., updated_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., lease_expires_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., expires_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., forgotten_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., matches: bool = ..., labels: _Optional[_Mapping[str, str]] = ..., downstream_key: _Optional[str] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "token", "lease", "checkpoint")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    token: str
    lease: _duration_pb2.Duration
    checkpoint: Checkpoint
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., token: _Optional[str] = ..., lease: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ...) -> None: ...

class RenewResponse(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: _duration_pb2.Duration
    def __init__(self, lease: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("claim", "complete", "fail", "lookup", "renew")
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    FAIL_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    claim: ClaimRequest
    complete: CompleteRequest
    fail: FailRequest
    lookup: LookupRequest
    renew: RenewRequest
    def __init__(self, claim: _Optional[_Union[ClaimRequest, _Mapping]] = ..., complete: _Optional[_Union[CompleteRequest, _Mapping]] = ..., fail: _Optional[_Union[FailRequest, _Mapping]] = ..., lookup: _Optional[_Union[LookupRequest, _Mapping]] = ..., renew: _Optional[_Union[RenewRequest, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("claim", "complete", "fail", "lookup", "renew", "error")
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    FAIL_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    claim: ClaimResponse
    complete: CompleteResponse
    fail: FailResponse
    lookup: LookupResponse
    renew: RenewResponse
    error: Error
    def __init__(self, claim: _Optional[_Union[ClaimResponse, _Mapping]] = ..., complete: _Optional[_Union[CompleteResponse, _Mapping]] = ..., fail: _Optional[_Union[FailResponse, _Mapping]] = ..., lookup: _Optional[_Union[LookupResponse, _Mapping]] = ..., renew: _Optional[_Union[RenewResponse, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class BatchRequest(_message.Message):
    __slots__ = ("operations",)
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    operations: _containers.RepeatedCompositeFieldContainer[Operation]
    def __init__(self, operations: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ...) -> None: ...

class BatchResponse(_message.Message):
    __slots__ = ("replies",)
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    def __init__(self, replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ...) -> None: ...

class StreamOperation(_message.Message):
    __slots__ = ("id", "operation", "timeout_ms", "traceparent", "tracestate")
    ID_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    id: int
    operation: Operation
    timeout_ms: int
    traceparent: str
    tracestate: str
    def __init__(self, id: _Optional[int] = ..., operation: _Optional[_Union[Operation, _Mapping]] = ..., timeout_ms: _Optional[int] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("operations",)
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    operations: _containers.RepeatedCompositeFieldContainer[StreamOperation]
    def __init__(self, operations: _Optional[_Iterable[_Union[StreamOperation, _Mapping]]] = ...) -> None: ...

class StreamReply(_message.Message):
    __slots__ = ("id", "reply")
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    id: int
    reply: Reply
    def __init__(self, id: _Optional[int] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("replies",)
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[StreamReply]
    def __init__(self, replies: _Optional[_Iterable[_Union[StreamReply, _Mapping]]] = ...) -> None: ...
