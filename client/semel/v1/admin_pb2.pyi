from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from semel.v1 import idempotency_pb2 as _idempotency_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTION_UNSPECIFIED: _ClassVar[Action]
    ACTION_GRANTED: _ClassVar[Action]
    ACTION_TAKEN_OVER: _ClassVar[Action]
    ACTION_COMPLETED: _ClassVar[Action]
    ACTION_FAILED_RETRYABLE: _ClassVar[Action]
    ACTION_FAILED_FINAL: _ClassVar[Action]
    ACTION_FAILED_UNKNOWN: _ClassVar[Action]
    ACTION_LATE_COMPLETE_REFUSED: _ClassVar[Action]
    ACTION_RESOLVED_WITH_RESULT: _ClassVar[Action]
    ACTION_RESOLVED_AS_NOT_RUN: _ClassVar[Action]
    ACTION_REDACTED: _ClassVar[Action]
    ACTION_CORRECTED: _ClassVar[Action]
    ACTION_ERASED: _ClassVar[Action]
    ACTION_RAN_UNPROTECTED: _ClassVar[Action]

class Rerun(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RERUN_UNSPECIFIED: _ClassVar[Rerun]
    RERUN_NO: _ClassVar[Rerun]
    RERUN_POSSIBLE: _ClassVar[Rerun]
    RERUN_REPORTED: _ClassVar[Rerun]
ACTION_UNSPECIFIED: Action
ACTION_GRANTED: Action
ACTION_TAKEN_OVER: Action
ACTION_COMPLETED: Action
ACTION_FAILED_RETRYABLE: Action
ACTION_FAILED_FINAL: Action
ACTION_FAILED_UNKNOWN: Action
ACTION_LATE_COMPLETE_REFUSED: Action
ACTION_RESOLVED_WITH_RESULT: Action
ACTION_RESOLVED_AS_NOT_RUN: Action
ACTION_REDACTED: Action
ACTION_CORRECTED: Action
ACTION_ERASED: Action
ACTION_RAN_UNPROTECTED: Action
RERUN_UNSPECIFIED: Rerun
RERUN_NO: Rerun
RERUN_POSSIBLE: Rerun
RERUN_REPORTED: Rerun

class Runs(_message.Message):
    __slots__ = ("at_least", "at_most", "attempts", "reported", "late", "not_run", "unknown", "ruled_out", "observed", "unprotected", "source")
    AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    AT_MOST_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    REPORTED_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    NOT_RUN_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    RULED_OUT_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_FIELD_NUMBER: _ClassVar[int]
    UNPROTECTED_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    at_least: int
    at_most: int
    attempts: int
    reported: int
    late: int
    not_run: int
    unknown: int
    ruled_out: int
    observed: bool
    unprotected: int
    source: _idempotency_pb2.Source
    def __init__(self, at_least: _Optional[int] = ..., at_most: _Optional[int] = ..., attempts: _Optional[int] = ..., reported: _Optional[int] = ..., late: _Optional[int] = ..., not_run: _Optional[int] = ..., unknown: _Optional[int] = ..., ruled_out: _Optional[int] = ..., observed: bool = ..., unprotected: _Optional[int] = ..., source: _Optional[_Union[_idempotency_pb2.Source, str]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("at", "action", "attempt", "who", "where", "reason", "source", "code", "reconciling")
    AT_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    WHO_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    RECONCILING_FIELD_NUMBER: _ClassVar[int]
    at: _timestamp_pb2.Timestamp
    action: Action
    attempt: int
    who: str
    where: str
    reason: str
    source: _idempotency_pb2.Source
    code: int
    reconciling: bool
    def __init__(self, at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., action: _Optional[_Union[Action, str]] = ..., attempt: _Optional[int] = ..., who: _Optional[str] = ..., where: _Optional[str] = ..., reason: _Optional[str] = ..., source: _Optional[_Union[_idempotency_pb2.Source, str]] = ..., code: _Optional[int] = ..., reconciling: bool = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("namespace", "scope", "key", "key_hash", "record_hash", "record", "in_doubt", "since", "revision", "has_receipt", "http", "checkpoint_erased", "body_bytes", "operation", "account", "runs", "resolved")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    KEY_HASH_FIELD_NUMBER: _ClassVar[int]
    RECORD_HASH_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    HAS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    HTTP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ERASED_FIELD_NUMBER: _ClassVar[int]
    BODY_BYTES_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    ACCOUNT_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    RESOLVED_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    key_hash: str
    record_hash: str
    record: _idempotency_pb2.LookupResponse
    in_doubt: bool
    since: _timestamp_pb2.Timestamp
    revision: str
    has_receipt: bool
    http: bool
    checkpoint_erased: bool
    body_bytes: int
    operation: str
    account: str
    runs: Runs
    resolved: Event
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., key_hash: _Optional[str] = ..., record_hash: _Optional[str] = ..., record: _Optional[_Union[_idempotency_pb2.LookupResponse, _Mapping]] = ..., in_doubt: bool = ..., since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., revision: _Optional[str] = ..., has_receipt: bool = ..., http: bool = ..., checkpoint_erased: bool = ..., body_bytes: _Optional[int] = ..., operation: _Optional[str] = ..., account: _Optional[str] = ..., runs: _Optional[_Union[Runs, _Mapping]] = ..., resolved: _Optional[_Union[Event, _Mapping]] = ...) -> None: ...

class NamespacesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StoreFinding(_message.Message):
    __slots__ = ("kind", "summary", "found_at", "lost_from", "lost_until", "accepted_at")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    FOUND_AT_FIELD_NUMBER: _ClassVar[int]
    LOST_FROM_FIELD_NUMBER: _ClassVar[int]
    LOST_UNTIL_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_AT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    summary: str
    found_at: _timestamp_pb2.Timestamp
    lost_from: _timestamp_pb2.Timestamp
    lost_until: _timestamp_pb2.Timestamp
    accepted_at: _timestamp_pb2.Timestamp
    def __init__(self, kind: _Optional[str] = ..., summary: _Optional[str] = ..., found_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., lost_from: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., lost_until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., accepted_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class StoreHealth(_message.Message):
    __slots__ = ("name", "up", "cause", "finding")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    name: str
    up: bool
    cause: str
    finding: StoreFinding
    def __init__(self, name: _Optional[str] = ..., up: bool = ..., cause: _Optional[str] = ..., finding: _Optional[_Union[StoreFinding, _Mapping]] = ...) -> None: ...

class Namespace(_message.Message):
    __slots__ = ("name", "home", "store", "blocked", "missing_shards")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOME_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    home: str
    store: StoreHealth
    blocked: str
    missing_shards: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., home: _Optional[str] = ..., store: _Optional[_Union[StoreHealth, _Mapping]] = ..., blocked: _Optional[str] = ..., missing_shards: _Optional[_Iterable[str]] = ...) -> None: ...

class NamespacesResponse(_message.Message):
    __slots__ = ("namespaces", "caller", "role", "authenticated")
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    AUTHENTICATED_FIELD_NUMBER: _ClassVar[int]
    namespaces: _containers.RepeatedCompositeFieldContainer[Namespace]
    caller: str
    role: str
    authenticated: bool
    def __init__(self, namespaces: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., caller: _Optional[str] = ..., role: _Optional[str] = ..., authenticated: bool = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("namespace", "key", "key_hash", "scope", "state", "in_doubt", "held", "older_than", "newer_than", "page_size", "page_token", "account", "operation", "oldest_first", "labels", "since_from", "since_until", "with_checkpoints")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    KEY_HASH_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    OLDER_THAN_FIELD_NUMBER: _ClassVar[int]
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ACCOUNT_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIRST_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SINCE_FROM_FIELD_NUMBER: _ClassVar[int]
    SINCE_UNTIL_FIELD_NUMBER: _ClassVar[int]
    WITH_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    key: str
    key_hash: str
    scope: str
    state: _idempotency_pb2.State
    in_doubt: bool
    held: bool
    older_than: _duration_pb2.Duration
    newer_than: _duration_pb2.Duration
    page_size: int
    page_token: str
    account: str
    operation: str
    oldest_first: bool
    labels: _containers.ScalarMap[str, str]
    since_from: _timestamp_pb2.Timestamp
    since_until: _timestamp_pb2.Timestamp
    with_checkpoints: bool
    def __init__(self, namespace: _Optional[str] = ..., key: _Optional[str] = ..., key_hash: _Optional[str] = ..., scope: _Optional[str] = ..., state: _Optional[_Union[_idempotency_pb2.State, str]] = ..., in_doubt: bool = ..., held: bool = ..., older_than: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., newer_than: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., account: _Optional[str] = ..., operation: _Optional[str] = ..., oldest_first: bool = ..., labels: _Optional[_Mapping[str, str]] = ..., since_from: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., since_until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., with_checkpoints: bool = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("entries", "next_page_token", "corrupt_ids", "rows_read", "progress", "total", "partial", "missing_shards")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_IDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_READ_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    next_page_token: str
    corrupt_ids: _containers.RepeatedScalarFieldContainer[str]
    rows_read: int
    progress: float
    total: int
    partial: bool
    missing_shards: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., corrupt_ids: _Optional[_Iterable[str]] = ..., rows_read: _Optional[int] = ..., progress: _Optional[float] = ..., total: _Optional[int] = ..., partial: bool = ..., missing_shards: _Optional[_Iterable[str]] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "without_payloads")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    without_payloads: bool
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., without_payloads: bool = ...) -> None: ...

class HistoryResponse(_message.Message):
    __slots__ = ("entry", "events", "rerun", "payloads_withheld", "loss")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    RERUN_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_WITHHELD_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    entry: Entry
    events: _containers.RepeatedCompositeFieldContainer[Event]
    rerun: Rerun
    payloads_withheld: bool
    loss: StoreFinding
    def __init__(self, entry: _Optional[_Union[Entry, _Mapping]] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., rerun: _Optional[_Union[Rerun, str]] = ..., payloads_withheld: bool = ..., loss: _Optional[_Union[StoreFinding, _Mapping]] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ("namespace",)
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    def __init__(self, namespace: _Optional[str] = ...) -> None: ...

class OpenRecords(_message.Message):
    __slots__ = ("count", "oldest")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    count: int
    oldest: _duration_pb2.Duration
    def __init__(self, count: _Optional[int] = ..., oldest: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class StatsResponse(_message.Message):
    __slots__ = ("in_progress", "in_doubt", "held", "partial", "completed", "failed", "expired", "corrupt", "estimated", "missing_shards")
    IN_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    in_progress: OpenRecords
    in_doubt: OpenRecords
    held: OpenRecords
    partial: bool
    completed: int
    failed: int
    expired: int
    corrupt: int
    estimated: bool
    missing_shards: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, in_progress: _Optional[_Union[OpenRecords, _Mapping]] = ..., in_doubt: _Optional[_Union[OpenRecords, _Mapping]] = ..., held: _Optional[_Union[OpenRecords, _Mapping]] = ..., partial: bool = ..., completed: _Optional[int] = ..., failed: _Optional[int] = ..., expired: _Optional[int] = ..., corrupt: _Optional[int] = ..., estimated: bool = ..., missing_shards: _Optional[_Iterable[str]] = ...) -> None: ...

class ResolveRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "attempt", "result", "not_run", "reason", "operator", "revision", "reconciler", "fingerprint", "strict_fingerprint")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    NOT_RUN_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    RECONCILER_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    STRICT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    attempt: int
    result: _idempotency_pb2.Result
    not_run: bool
    reason: str
    operator: str
    revision: str
    reconciler: bool
    fingerprint: str
    strict_fingerprint: str
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., attempt: _Optional[int] = ..., result: _Optional[_Union[_idempotency_pb2.Result, _Mapping]] = ..., not_run: bool = ..., reason: _Optional[str] = ..., operator: _Optional[str] = ..., revision: _Optional[str] = ..., reconciler: bool = ..., fingerprint: _Optional[str] = ..., strict_fingerprint: _Optional[str] = ...) -> None: ...

class ResolveResponse(_message.Message):
    __slots__ = ("entry",)
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    entry: Entry
    def __init__(self, entry: _Optional[_Union[Entry, _Mapping]] = ...) -> None: ...

class ResolveManyRequest(_message.Message):
    __slots__ = ("namespace", "resolutions", "dry_run")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    RESOLUTIONS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    resolutions: _containers.RepeatedCompositeFieldContainer[ResolveRequest]
    dry_run: bool
    def __init__(self, namespace: _Optional[str] = ..., resolutions: _Optional[_Iterable[_Union[ResolveRequest, _Mapping]]] = ..., dry_run: bool = ...) -> None: ...

class Resolution(_message.Message):
    __slots__ = ("entry", "error", "current")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CURRENT_FIELD_NUMBER: _ClassVar[int]
    entry: Entry
    error: _idempotency_pb2.Error
    current: Entry
    def __init__(self, entry: _Optional[_Union[Entry, _Mapping]] = ..., error: _Optional[_Union[_idempotency_pb2.Error, _Mapping]] = ..., current: _Optional[_Union[Entry, _Mapping]] = ...) -> None: ...

class ResolveManyResponse(_message.Message):
    __slots__ = ("resolutions",)
    RESOLUTIONS_FIELD_NUMBER: _ClassVar[int]
    resolutions: _containers.RepeatedCompositeFieldContainer[Resolution]
    def __init__(self, resolutions: _Optional[_Iterable[_Union[Resolution, _Mapping]]] = ...) -> None: ...

class RedactRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "reason", "operator", "revision")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    reason: str
    operator: str
    revision: str
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., reason: _Optional[str] = ..., operator: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class RedactResponse(_message.Message):
    __slots__ = ("entry",)
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    entry: Entry
    def __init__(self, entry: _Optional[_Union[Entry, _Mapping]] = ...) -> None: ...

class CorrectRequest(_message.Message):
    __slots__ = ("namespace", "scope", "key", "result", "reason", "operator", "revision")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    scope: str
    key: str
    result: _idempotency_pb2.Result
    reason: str
    operator: str
    revision: str
    def __init__(self, namespace: _Optional[str] = ..., scope: _Optional[str] = ..., key: _Optional[str] = ..., result: _Optional[_Union[_idempotency_pb2.Result, _Mapping]] = ..., reason: _Optional[str] = ..., operator: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class CorrectResponse(_message.Message):
    __slots__ = ("entry",)
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    entry: Entry
    def __init__(self, entry: _Optional[_Union[Entry, _Mapping]] = ...) -> None: ...

class EraseRequest(_message.Message):
    __slots__ = ("namespace", "account", "scope", "reason", "operator", "dry_run", "page_token")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    ACCOUNT_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    account: str
    scope: str
    reason: str
    operator: str
    dry_run: bool
    page_token: str
    def __init__(self, namespace: _Optional[str] = ..., account: _Optional[str] = ..., scope: _Optional[str] = ..., reason: _Optional[str] = ..., operator: _Optional[str] = ..., dry_run: bool = ..., page_token: _Optional[str] = ...) -> None: ...

class EraseResponse(_message.Message):
    __slots__ = ("matched", "erased", "held", "in_progress", "corrupt_ids", "next_page_token", "progress", "with_receipt", "missing_shards")
    MATCHED_FIELD_NUMBER: _ClassVar[int]
    ERASED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    IN_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_IDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    WITH_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    matched: int
    erased: int
    held: int
    in_progress: int
    corrupt_ids: _containers.RepeatedScalarFieldContainer[str]
    next_page_token: str
    progress: float
    with_receipt: int
    missing_shards: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, matched: _Optional[int] = ..., erased: _Optional[int] = ..., held: _Optional[int] = ..., in_progress: _Optional[int] = ..., corrupt_ids: _Optional[_Iterable[str]] = ..., next_page_token: _Optional[str] = ..., progress: _Optional[float] = ..., with_receipt: _Optional[int] = ..., missing_shards: _Optional[_Iterable[str]] = ...) -> None: ...
