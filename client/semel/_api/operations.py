"""The five low-level operations, each defined once for both clients and for batches."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from semel._attempt.labels import Labels, checked
from semel._transport import wire
from semel._transport.call import Call
from semel._transport.session import Session
from semel._values.keys import Key, key_text, wire_scope
from semel._values.payload import identify
from semel.errors import InvalidArgumentError
from semel.model import Checkpoint, Claim, FailureKind, OnUnknown, Record, Result, Span

NO_PAYLOAD = object()
"""The default of `payload=`, for which None is a value."""


def _triple(session: Session, operation: str | None, scope: Key, key: Key) -> tuple[str, str, str]:
    text = key_text("scope", scope)
    if operation is not None:
        text = wire_scope(operation, text)
    return session.namespace, text, key_text("key", key)


def _timeout(session: Session, timeout: Span | None) -> float:
    return session.timeout if timeout is None else wire.seconds("timeout", timeout)


def _payload(
    fingerprint: str | None, json_payload: str | bytes | None, ignore_fields: Sequence[str]
) -> dict[str, Any]:
    if fingerprint is not None and json_payload is not None:
        raise InvalidArgumentError("give one of fingerprint and json_payload")
    if isinstance(ignore_fields, str):
        ignore_fields = [ignore_fields]
    return {
        "fingerprint": fingerprint,
        "json_payload": None if json_payload is None else wire.json_text(json_payload),
        "ignore_fields": ignore_fields or None,
    }


def claim(
    session: Session,
    /,
    key: Key,
    *,
    scope: Key,
    operation: str | None = None,
    fingerprint: str | None = None,
    json_payload: str | bytes | None = None,
    ignore_fields: Sequence[str] = (),
    lease: Span | None = None,
    wait: Span = 0,
    on_unknown: OnUnknown = "retry",
    attempt_id: str | None = None,
    retention: Span | None = None,
    labels: Labels | None = None,
    timeout: Span | None = None,
) -> Call[Claim]:
    """Asks for the right to run an operation. Every outcome is returned, not raised.

    Give one of `fingerprint` and `json_payload`. A random `attempt_id` is made for you and
    kept on every resend, and the Claim is withdrawn if no answer comes. One with your own
    `attempt_id` is not, since you may send it again.
    """
    if fingerprint is None and json_payload is None:
        raise InvalidArgumentError("give one of fingerprint and json_payload")
    request = wire.claim_request(
        *_triple(session, operation, scope, key),
        on_unknown,
        lease,
        attempt_id,
        retention,
        labels=None if labels is None else checked(labels() if callable(labels) else labels),
        **_payload(fingerprint, json_payload, ignore_fields),
    )
    call = Call(
        "claim", request, wire.read_claim, _timeout(session, timeout), wire.wait_seconds(wait)
    )
    if attempt_id is None:
        call.if_unheard = session.recorder.withdraw
    return call


def complete(
    session: Session,
    /,
    key: Key,
    token: str,
    result: Result | None = None,
    *,
    operation: str | None = None,
    scope: Key = "",
    timeout: Span | None = None,
) -> Call[datetime | None]:
    """Stores the result. Returns when its retention ends, or None for never."""
    triple = _triple(session, operation, scope, key)
    request = wire.complete_request(*triple, token, result or Result())
    return Call("complete", request, wire.read_complete, _timeout(session, timeout))


def fail(
    session: Session,
    /,
    key: Key,
    token: str,
    kind: FailureKind,
    result: Result | None = None,
    message: str = "",
    *,
    operation: str | None = None,
    scope: Key = "",
    timeout: Span | None = None,
) -> Call[None]:
    """Ends the attempt without success. `result` is the error to replay, for "final" only."""
    triple = _triple(session, operation, scope, key)
    request = wire.fail_request(*triple, token, kind, result, message)
    return Call("fail", request, wire.read_nothing, _timeout(session, timeout))


def lookup(
    session: Session,
    /,
    key: Key,
    *,
    operation: str | None = None,
    scope: Key = "",
    payload: object = NO_PAYLOAD,
    fingerprint: str | None = None,
    json_payload: str | bytes | None = None,
    ignore_fields: Sequence[str] = (),
    wait: Span = 0,
    timeout: Span | None = None,
) -> Call[Record]:
    """Reads a key's state. With `wait`, it first waits for a running attempt to end.

    Given a payload, as `once` takes it, the record's `matches` says whether the key is for that.
    """
    if payload is NO_PAYLOAD:
        fields = _payload(fingerprint, json_payload, ignore_fields)
    elif fingerprint is None and json_payload is None:
        pointers = [ignore_fields] if isinstance(ignore_fields, str) else ignore_fields
        digests = identify("payload", payload, pointers)
        fields = {"fingerprint": digests.basic, "strict_fingerprint": digests.strict}
    else:
        raise InvalidArgumentError("give at most one of payload, fingerprint and json_payload")
    request = wire.lookup_request(*_triple(session, operation, scope, key), **fields)
    return Call(
        "lookup", request, wire.read_lookup, _timeout(session, timeout), wire.wait_seconds(wait)
    )


def renew(
    session: Session,
    /,
    key: Key,
    token: str,
    *,
    operation: str | None = None,
    scope: Key = "",
    lease: Span | None = None,
    checkpoint: Checkpoint | None = None,
    timeout: Span | None = None,
) -> Call[float]:
    """Extends the lease, and can save a recovery point. Returns the lease in seconds."""
    triple = _triple(session, operation, scope, key)
    request = wire.renew_request(*triple, token, lease, checkpoint)
    return Call("renew", request, wire.read_renew, _timeout(session, timeout))
