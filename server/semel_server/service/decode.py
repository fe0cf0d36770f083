"""Turns requests into commands, or refuses them."""

from collections.abc import Callable
from typing import Any, Protocol

from semel.fingerprint import FingerprintError, json_fingerprint
from semel.v1 import idempotency_pb2 as pb
from semel_server.core import limits
from semel_server.core.commands import (
    Abandon,
    Actor,
    Claim,
    Command,
    Finish,
    Lookup,
    OnUnknown,
    Policy,
    Renew,
)
from semel_server.core.record import record_id
from semel_server.service import fields
from semel_server.service.access import Role
from semel_server.service.call import Call
from semel_server.service.fields import invalid, text

_ON_UNKNOWN = {
    pb.ON_UNKNOWN_UNSPECIFIED: OnUnknown.RETRY,
    pb.ON_UNKNOWN_RETRY: OnUnknown.RETRY,
    pb.ON_UNKNOWN_HOLD: OnUnknown.HOLD,
    pb.ON_UNKNOWN_RECONCILE: OnUnknown.RECONCILE,
}


class Keyed(Protocol):
    scope: str
    key: str


def target(request: Keyed, policy: Policy, actor: Actor) -> tuple[bytes, Policy, str, str, Actor]:
    """The fields with which every command starts."""
    key = text("key", request.key, 1, limits.KEY_CHARACTERS)
    scope = text("scope", request.scope, 0, limits.SCOPE_CHARACTERS)
    return record_id(policy.namespace, scope, key), policy, scope, key, actor


def _claim(request: pb.ClaimRequest, policy: Policy, call: Call) -> Command:
    named = target(request, policy, call.actor)
    if attempt_id := request.attempt_id:
        _check_attempt_id(attempt_id)
    on_unknown = _ON_UNKNOWN.get(request.on_unknown)
    if on_unknown is None:
        raise invalid(
            "on_unknown must be ON_UNKNOWN_RETRY, ON_UNKNOWN_HOLD or ON_UNKNOWN_RECONCILE"
        )
    if request.has_receipt and on_unknown is not OnUnknown.RECONCILE:
        raise invalid("has_receipt applies only to ON_UNKNOWN_RECONCILE")
    lease = _lease(request, policy)
    return Claim(
        *named,
        _fingerprint(request),
        call.machine.random_bytes(16).hex(),
        lease,
        attempt_id,
        on_unknown,
        _strict_fingerprint(request),
        request.has_receipt,
        request.http,
        fields.retention(request.retention, policy) if request.HasField("retention") else 0,
        fields.labels(labels) if (labels := request.labels) else (),
        request.observed,
    )


def _check_attempt_id(attempt_id: str) -> None:
    shortest, longest = limits.MIN_ATTEMPT_ID_CHARACTERS, limits.MAX_ATTEMPT_ID_CHARACTERS
    text("attempt_id", attempt_id, shortest, longest)


def _strict_fingerprint(request: pb.ClaimRequest | pb.LookupRequest) -> str:
    return text("strict_fingerprint", request.strict_fingerprint, 0, limits.FINGERPRINT_CHARACTERS)


def _fingerprint(request: pb.ClaimRequest | pb.LookupRequest) -> str:
    payload = request.WhichOneof("payload")
    if payload is None:
        raise invalid("fingerprint or json_payload is required")
    if payload == "json_payload":
        try:
            return json_fingerprint(request.json_payload, request.ignore_fields)
        except FingerprintError as error:
            raise invalid(str(error)) from None
    if request.ignore_fields:
        raise invalid("ignore_fields applies only to json_payload")
    return text("fingerprint", request.fingerprint, 1, limits.FINGERPRINT_CHARACTERS)


def _complete(request: pb.CompleteRequest, policy: Policy, call: Call) -> Command:
    named, token = target(request, policy, call.actor), _token(request.token)
    source = request.source and fields.source(request.source)
    return Finish(*named, token, fields.result(request.result), "", source)


def _fail(request: pb.FailRequest, policy: Policy, call: Call) -> Command:
    named = target(request, policy, call.actor)
    if attempt_id := request.attempt_id:
        _check_attempt_id(attempt_id)
        if request.token or request.kind != pb.FAILURE_KIND_RETRYABLE:
            raise invalid("attempt_id applies only to FAILURE_KIND_RETRYABLE, in place of token")
    token = "" if attempt_id else _token(request.token)
    message = fields.message(request.message)
    if request.unbind and request.kind != pb.FAILURE_KIND_RETRYABLE:
        raise invalid("unbind applies only to FAILURE_KIND_RETRYABLE")
    if request.kind == pb.FAILURE_KIND_FINAL:
        result = fields.result(request.result, failed=True)
        return Finish(*named, token, result, message, fields.source(request.source))
    if request.kind not in (pb.FAILURE_KIND_RETRYABLE, pb.FAILURE_KIND_UNKNOWN):
        raise invalid(
            "kind must be FAILURE_KIND_RETRYABLE, FAILURE_KIND_FINAL or FAILURE_KIND_UNKNOWN"
        )
    if request.result.ByteSize():
        raise invalid("result is stored only when kind is FAILURE_KIND_FINAL")
    unknown = request.kind == pb.FAILURE_KIND_UNKNOWN
    return Abandon(*named, token, unknown, message, request.unbind or bool(attempt_id), attempt_id)


def _renew(request: pb.RenewRequest, policy: Policy, call: Call) -> Command:
    named = target(request, policy, call.actor)
    saved = fields.checkpoint(request.checkpoint) if request.HasField("checkpoint") else None
    return Renew(*named, _token(request.token), _lease(request, policy), saved)


def _lookup(request: pb.LookupRequest, policy: Policy, call: Call) -> Command:
    named = target(request, policy, call.actor)
    if request.HasField("payload") or request.ignore_fields or request.strict_fingerprint:
        return Lookup(*named, _fingerprint(request), _strict_fingerprint(request))
    return Lookup(*named)


def _token(token: str) -> str:
    # Never empty: a record whose token was revoked holds the empty string.
    return text("token", token, 1, limits.TOKEN_CHARACTERS)


def _lease(request: pb.ClaimRequest | pb.RenewRequest, policy: Policy) -> int:
    return fields.lease(request.lease) if request.HasField("lease") else policy.lease


# For each kind of operation, the least role that may send it, and its decoder.
OPERATIONS: dict[str, tuple[Role, Callable[[Any, Policy, Call], Command]]] = {
    "claim": (Role.WRITE, _claim),
    "complete": (Role.WRITE, _complete),
    "fail": (Role.WRITE, _fail),
    "renew": (Role.WRITE, _renew),
    "lookup": (Role.READ, _lookup),
}
