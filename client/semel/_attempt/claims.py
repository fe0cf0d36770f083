"""The Claim that an attempt sends, and the errors for the answers that stop it."""

from collections.abc import Mapping

from semel._attempt.options import AttemptOptions
from semel._transport import wire
from semel._transport.call import Call
from semel._transport.session import Session
from semel._values.fingerprints import Fingerprints
from semel.errors import (
    ExpiredError,
    InProgressError,
    MismatchError,
    OutcomeUnknownError,
    SemelError,
)
from semel.v1 import idempotency_pb2 as pb


def claim_call(
    session: Session,
    options: AttemptOptions,
    scope: str,
    key: str,
    fingerprints: Fingerprints,
    labels: Mapping[str, str] | None,
) -> Call[None]:
    request = wire.claim_request(
        session.namespace,
        scope,
        key,
        options.on_unknown if options.enforce else "retry",
        options.lease,
        retention=options.retention,
        fingerprint=fingerprints.basic,
        strict_fingerprint=fingerprints.strict,
    )
    if labels:
        request.labels.update(labels)  # They have been checked.
    if options.has_receipt:
        request.has_receipt = True
    if options.http:
        request.http = True
    if not options.enforce:
        request.observed = True
    call = Call("claim", request, wire.read_nothing, session.timeout, options.wait)
    # Work that is only observed runs without an answer, so its Claim cannot be taken back.
    if options.enforce:
        call.if_unheard = session.recorder.withdraw
    return call


def is_grant(claim: Call[None]) -> bool:
    return claim.error is None and claim.response.outcome == pb.OUTCOME_ACQUIRED


def mismatch(name: str) -> MismatchError:
    return MismatchError(f"{name} was first used with another payload")


def refusal(name: str, response: pb.ClaimResponse) -> SemelError:
    """The error for an answer that is neither a grant nor a replay."""
    match response.outcome:
        case pb.OUTCOME_IN_PROGRESS:
            retry_after = wire.read_seconds(response.retry_after)
            return InProgressError(f"{name} is in progress", retry_after=retry_after)
        case pb.OUTCOME_MISMATCH:
            return mismatch(name)
        case pb.OUTCOME_EXPIRED:
            return ExpiredError(f"{name} was used, and its result is no longer kept")
        case pb.OUTCOME_HELD:
            return OutcomeUnknownError(f"{name} is held: an earlier attempt may have acted")
    return SemelError(f"{name} got outcome {response.outcome}, which this client does not know")
