from google.protobuf import timestamp_pb2 as _timestamp_pb2
from semel.v1 import idempotency_pb2 as _idempotency_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExpectedFingerprints(_message.Message):
    __slots__ = ("position", "fingerprint", "strict_fingerprint")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    STRICT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    position: int
    fingerprint: str
    strict_fingerprint: str
    def __init__(self, position: _Optional[int] = ..., fingerprint: _Optional[str] = ..., strict_fingerprint: _Optional[str] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("operations", "region", "expected")
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    operations: _containers.RepeatedCompositeFieldContainer[_idempotency_pb2.Operation]
    region: str
    expected: _containers.RepeatedCompositeFieldContainer[ExpectedFingerprints]
    def __init__(self, operations: _Optional[_Iterable[_Union[_idempotency_pb2.Operation, _Mapping]]] = ..., region: _Optional[str] = ..., expected: _Optional[_Iterable[_Union[ExpectedFingerprints, _Mapping]]] = ...) -> None: ...

class FinishedRecord(_message.Message):
    __slots__ = ("position", "record", "read_at", "confirmed")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    READ_AT_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    position: int
    record: _idempotency_pb2.LookupResponse
    read_at: _timestamp_pb2.Timestamp
    confirmed: bool
    def __init__(self, position: _Optional[int] = ..., record: _Optional[_Union[_idempotency_pb2.LookupResponse, _Mapping]] = ..., read_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., confirmed: bool = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("replies", "finished")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[_idempotency_pb2.Reply]
    finished: _containers.RepeatedCompositeFieldContainer[FinishedRecord]
    def __init__(self, replies: _Optional[_Iterable[_Union[_idempotency_pb2.Reply, _Mapping]]] = ..., finished: _Optional[_Iterable[_Union[FinishedRecord, _Mapping]]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("namespaces",)
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    namespaces: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, namespaces: _Optional[_Iterable[str]] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("namespace", "decider", "redacted_until")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    DECIDER_FIELD_NUMBER: _ClassVar[int]
    REDACTED_UNTIL_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    decider: str
    redacted_until: _timestamp_pb2.Timestamp
    def __init__(self, namespace: _Optional[str] = ..., decider: _Optional[str] = ..., redacted_until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("region", "placements", "regions")
    REGION_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    region: str
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    regions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, region: _Optional[str] = ..., placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ..., regions: _Optional[_Iterable[str]] = ...) -> None: ...
