"""Python values to requests, and responses to Python values."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from semel import limits
from semel._transport.labels import problem_with
from semel.errors import InvalidArgumentError
from semel.model import Checkpoint, Claim, Outcome, Record, Result, Source, Span, State
from semel.v1 import idempotency_pb2 as pb

_ON_UNKNOWN = {
    "retry": pb.ON_UNKNOWN_RETRY,
    "hold": pb.ON_UNKNOWN_HOLD,
    "reconcile": pb.ON_UNKNOWN_RECONCILE,
}
_FAILURE_KINDS = {
    "retryable": pb.FAILURE_KIND_RETRYABLE,
    "final": pb.FAILURE_KIND_FINAL,
    "unknown": pb.FAILURE_KIND_UNKNOWN,
}
SOURCES: dict[Source, pb.Source] = {
    "work": pb.SOURCE_WORK,
    "reconciled": pb.SOURCE_RECONCILED,
    "adopted": pb.SOURCE_ADOPTED,
    "receipt": pb.SOURCE_RECEIPT,
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_SPAN = 10 * 365 * 86400


def seconds(name: str, span: Span) -> float:
    value = span.total_seconds() if isinstance(span, timedelta) else span
    if not isinstance(value, (int, float)) or not 0 <= value <= _LONGEST_SPAN:
        raise InvalidArgumentError(f"{name} must be seconds or a timedelta, from 0 up: {span!r}")
    return value


def wait_seconds(span: Span) -> float:
    value = seconds("wait", span)
    if value > limits.WAIT_SECONDS:
        raise InvalidArgumentError(f"wait may be {limits.WAIT_SECONDS} s at most, not {value:g} s")
    return value


def on_unknown_value(name: str) -> pb.OnUnknown:
    if name not in _ON_UNKNOWN:
        raise InvalidArgumentError(f'on_unknown must be "retry", "hold" or "reconcile": {name!r}')
    return _ON_UNKNOWN[name]


def failure_kind_value(kind: str | None) -> pb.FailureKind:
    if kind not in _FAILURE_KINDS:
        raise InvalidArgumentError(f'kind must be "retryable", "final" or "unknown": {kind!r}')
    return _FAILURE_KINDS[kind]


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    """Makes a message, or raises an error that names the field that it cannot hold."""
    try:
        return kind(**fields)
    except (TypeError, ValueError):
        for name, value in fields.items():
            try:
                kind(**{name: value})
            except (TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{name} cannot be sent: {error}") from None
        raise


def _request(kind: Any, namespace: str, scope: str, key: str, /, **fields: Any) -> Any:
    if len(key) > limits.KEY_CHARACTERS or not key:
        raise InvalidArgumentError(f"key must have 1 to {limits.KEY_CHARACTERS} characters")
    if len(scope) > limits.SCOPE_CHARACTERS:
        raise InvalidArgumentError(f"scope may have {limits.SCOPE_CHARACTERS} characters at most")
    fields["namespace"], fields["scope"], fields["key"] = namespace, scope, key
    return _build(kind, fields)


def _set_lease(request: Any, lease: Span) -> None:
    request.lease.FromNanoseconds(round(seconds("lease", lease) * 1e6) * 1000)


def claim_request(
    namespace: str,
    scope: str,
    key: str,
    on_unknown: str,
    lease: Span | None,
    attempt_id: str | None = None,
    retention: Span | None = None,
    labels: Mapping[str, str] | None = None,
    **payload: Any,
) -> Any:
    request = _request(
        pb.ClaimRequest,
        namespace,
        scope,
        key,
        attempt_id=os.urandom(16).hex() if attempt_id is None else attempt_id,
        on_unknown=_ON_UNKNOWN.get(on_unknown) or on_unknown_value(on_unknown),
        **payload,
    )
    if lease is not None:
        _set_lease(request, lease)
    if retention is not None:
        request.retention.FromMicroseconds(round(seconds("retention", retention) * 1e6))
    if labels:
        if problem := problem_with(labels):
            raise InvalidArgumentError(problem)
        request.labels.update(labels)
    return request


def json_text(payload: str | bytes) -> str:
    data = payload.encode(errors="surrogatepass") if isinstance(payload, str) else payload
    if len(data) > limits.JSON_PAYLOAD_BYTES:
        raise InvalidArgumentError("json_payload may take 1 MiB at most")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise InvalidArgumentError("json_payload must be valid UTF-8") from None


def complete_request(namespace: str, scope: str, key: str, token: str, result: Result) -> Any:
    return _request(
        pb.CompleteRequest, namespace, scope, key, token=token, result=result_message(result)
    )


def fail_request(
    namespace: str,
    scope: str,
    key: str,
    token: str,
    kind: str | None,
    result: Result | None,
    message: str,
) -> Any:
    return _request(
        pb.FailRequest,
        namespace,
        scope,
        key,
        token=token,
        kind=failure_kind_value(kind),
        result=None if result is None else result_message(result),
        message=message,
    )


def withdrawal(claim: pb.ClaimRequest) -> pb.FailRequest:
    return pb.FailRequest(
        namespace=claim.namespace,
        scope=claim.scope,
        key=claim.key,
        attempt_id=claim.attempt_id,
        kind=pb.FAILURE_KIND_RETRYABLE,
        message="never started",
    )


def lookup_request(namespace: str, scope: str, key: str, **payload: Any) -> Any:
    return _request(pb.LookupRequest, namespace, scope, key, **payload)


def renew_request(
    namespace: str,
    scope: str,
    key: str,
    token: str,
    lease: Span | None,
    checkpoint: Checkpoint | None,
) -> Any:
    point = None
    if checkpoint is not None:
        if len(checkpoint.data) > limits.CHECKPOINT_BYTES:
            raise InvalidArgumentError("checkpoint may take 64 KiB at most")
        point = _build(pb.Checkpoint, {"sequence": checkpoint.sequence, "data": checkpoint.data})
    request = _request(pb.RenewRequest, namespace, scope, key, token=token, checkpoint=point)
    if lease is not None:
        _set_lease(request, lease)
    return request


def fits(result: Result) -> bool:
    return result.size <= limits.RESULT_BYTES and len(result.headers) <= limits.RESULT_HEADERS


def within_limits(result: Result) -> Result:
    """Returns the result, or what can be kept of one that is too large, marked as omitted."""
    if not isinstance(result, Result):
        raise InvalidArgumentError(
            f"result must be a semel.Result, such as Result.from_json(value), "
            f"not {type(result).__name__}"
        )
    if fits(result):
        return result
    bare = Result(result.code, result.headers, failed=result.failed, omitted=True)
    return bare if fits(bare) else Result(result.code, failed=result.failed, omitted=True)


def result_message(result: Result) -> Any:
    if not fits(result):
        raise InvalidArgumentError("result may take 1 MiB and 1,000 headers at most")
    if not (result.code or result.headers or result.failed or result.omitted):
        return _build(pb.Result, {"body": result.body})
    fields = {"code": result.code, "failed": result.failed, "omitted": result.omitted}
    headers = [_build(pb.Header, {"name": name, "value": value}) for name, value in result.headers]
    return _build(pb.Result, {"body": result.body, "headers": headers, **fields})


def read_result(message: pb.Result) -> Result:
    headers: Sequence[tuple[str, str]] = ()
    if message.headers:
        headers = tuple([(header.name, header.value) for header in message.headers])
    return Result(message.code, headers, message.body, message.failed, message.omitted)


def read_seconds(duration: Any) -> float:
    return float(duration.seconds + duration.nanos / 1e9)


def read_checkpoint(response: pb.ClaimResponse | pb.LookupResponse) -> Checkpoint | None:
    if not response.HasField("checkpoint"):
        return None
    return Checkpoint(response.checkpoint.sequence, response.checkpoint.data)


def _read_time(response: Any, name: str) -> datetime | None:
    if not response.HasField(name):
        return None
    time = getattr(response, name)
    return _EPOCH + timedelta(0, time.seconds, time.nanos // 1000)


def read_claim(response: pb.ClaimResponse) -> Claim:
    if response.outcome == pb.OUTCOME_ACQUIRED:
        return Claim(
            Outcome.ACQUIRED,
            response.token,
            response.attempt,
            read_seconds(response.lease),
            response.previous_unknown,
            read_checkpoint(response),
        )
    if response.outcome == pb.OUTCOME_REPLAY:
        return Claim(
            Outcome.REPLAY,
            attempt=response.attempt,
            result=read_result(response.result),
            expires_at=_read_time(response, "expires_at"),
        )
    return Claim(Outcome(response.outcome), retry_after=read_seconds(response.retry_after))


def read_complete(response: pb.CompleteResponse) -> datetime | None:
    return _read_time(response, "expires_at")


def read_nothing(response: object) -> None:
    return None


def read_renew(response: pb.RenewResponse) -> float:
    return read_seconds(response.lease)


def read_lookup(response: pb.LookupResponse) -> Record:
    return Record(
        state=State(response.state),
        attempt=response.attempt,
        previous_unknown=response.previous_unknown,
        held=response.held,
        result=read_result(response.result) if response.HasField("result") else None,
        checkpoint=read_checkpoint(response),
        matches=response.matches if response.HasField("matches") else None,
        message=response.message,
        created_at=_read_time(response, "created_at"),
        updated_at=_read_time(response, "updated_at"),
        lease_expires_at=_read_time(response, "lease_expires_at"),
        expires_at=_read_time(response, "expires_at"),
        forgotten_at=_read_time(response, "forgotten_at"),
        labels=dict(response.labels),
        downstream_key=response.downstream_key,
    )
