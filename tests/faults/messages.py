"""The history's requests and answers, as they go over the wire."""

from datetime import timedelta
from typing import Any

import grpc

from semel.v1 import admin_pb2
from semel.v1 import idempotency_pb2 as pb
from tests.faults.history import ERASED, NO_ANSWER, Answer, Kind, Request, Status

_FAILURES = {
    Kind.FAIL_FINAL: pb.FAILURE_KIND_FINAL,
    Kind.FAIL_RETRYABLE: pb.FAILURE_KIND_RETRYABLE,
    Kind.FAIL_UNKNOWN: pb.FAILURE_KIND_UNKNOWN,
}
_OUTCOMES = {n: Status[name.removeprefix("OUTCOME_")] for name, n in pb.Outcome.items() if n}
_STATES = {n: Status[name.removeprefix("STATE_")] for name, n in pb.State.items() if n}
_REFUSALS = {
    "LEASE_LOST": Answer(Status.LEASE_LOST),
    "ALREADY_FINISHED": Answer(Status.ALREADY_FINISHED),
    "OVERLOADED": Answer(Status.OVERLOADED),
    "STORE_UNAVAILABLE": NO_ANSWER,
    "STORE_LOST_WRITES": NO_ANSWER,
    "HOME_UNAVAILABLE": NO_ANSWER,
}
_OK = Answer(Status.OK)


def encode(request: Request) -> tuple[str, Any]:
    kind, key = request.kind, request.key
    fields: dict[str, Any] = {"namespace": key.namespace, "scope": key.scope, "key": key.key}
    if request.lease:
        fields["lease"] = timedelta(seconds=request.lease)
    if request.wait:
        fields["wait"] = timedelta(seconds=request.wait)
    if request.result:
        fields["result"] = pb.Result(body=request.result.encode())
    if request.checkpoint:
        fields["checkpoint"] = pb.Checkpoint(sequence=request.checkpoint, data=b"step")
    if kind is Kind.CLAIM:
        return "claim", pb.ClaimRequest(
            fingerprint=request.fingerprint,
            attempt_id=request.attempt_id,
            on_unknown=f"ON_UNKNOWN_{request.on_unknown.upper()}",
            **fields,
        )
    if kind is Kind.LOOKUP:
        return "lookup", pb.LookupRequest(**fields)
    if kind is Kind.COMPLETE:
        return "complete", pb.CompleteRequest(token=request.token, **fields)
    if kind is Kind.RENEW:
        return "renew", pb.RenewRequest(token=request.token, **fields)
    if kind is Kind.WITHDRAW:
        retryable = pb.FAILURE_KIND_RETRYABLE
        return "fail", pb.FailRequest(attempt_id=request.attempt_id, kind=retryable, **fields)
    return "fail", pb.FailRequest(token=request.token, kind=_FAILURES[kind], **fields)


def encode_admin(request: Request) -> tuple[str, Any]:
    """The admin method and its request. A key that is erased must be alone in its scope."""
    key, result = request.key, pb.Result(body=request.result.encode())
    common = {"namespace": key.namespace, "scope": key.scope, "reason": "a drill"}
    if request.kind is Kind.RESOLVE:
        common |= {"key": key.key, "attempt": request.attempt, "result": result}
        return "Resolve", admin_pb2.ResolveRequest(**common)
    if request.result == ERASED:
        return "Erase", admin_pb2.EraseRequest(**common)
    return "Correct", admin_pb2.CorrectRequest(key=key.key, result=result, **common)


def decode_reply(reply: pb.Reply) -> Answer:
    return decode(getattr(reply, reply.WhichOneof("reply")))


def decode(reply: object) -> Answer:
    if isinstance(reply, pb.Error):
        return refusal(reply.reason)
    if isinstance(reply, pb.ClaimResponse):
        status, token = _OUTCOMES[reply.outcome], reply.token
    elif isinstance(reply, pb.LookupResponse):
        status, token = _STATES[reply.state], ""
    else:
        return _OK
    return Answer(
        status,
        reply.attempt,
        ERASED if reply.result.omitted else reply.result.body.decode(),
        token,
        reply.previous_unknown,
        reply.checkpoint.sequence,
    )


def decode_status(error: grpc.aio.AioRpcError) -> Answer:
    """Only the server's own errors carry details. The rest come from a broken connection."""
    if "grpc-status-details-bin" not in error.trailing_metadata():
        return NO_ANSWER
    return refusal((error.details() or "").partition(":")[0])


def refusal(reason: str) -> Answer:
    return _REFUSALS.get(reason) or Answer(Status.ERROR, result=reason)
