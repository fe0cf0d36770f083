"""What the gateway tells the service about an attempt, and what the service may say of it."""

import logging
from contextlib import suppress

import semel
from semel._for_server import downstream_key, labels
from semel._for_server.grpc import VERDICTS, Verdict
from semel_server.gateway.exchange import Exchange
from semel_server.gateway.headers import RawHeaders

log = logging.getLogger(__name__)

_OUTCOMES = {name.encode(): name for name in VERDICTS}


def begin_forwarding(exchange: Exchange) -> RawHeaders:
    """Note that the rules have let a request through. Return its headers for the service."""
    exchange.forwarded = True
    with suppress(LookupError):
        if (work := semel.current()).protected:
            exchange.attempt = work.attempt
            return [*exchange.headers, *_attempt_headers(work)]
    return exchange.headers


def _attempt_headers(work: semel.Work) -> RawHeaders:
    # Asking `work` would say that the upstream has used the key, and then even its 401 would hold.
    key = downstream_key(work.namespace, work.scope, work.key, labels.GATEWAY_STEP)
    return [
        (b"semel-attempt", b"%d" % work.attempt),
        (b"semel-previous-unknown", b"true" if work.previous_unknown else b"false"),
        (b"semel-downstream-key", key.encode()),
    ]


def declared_verdict(outcomes: list[bytes]) -> Verdict | None:
    """What the service's values of Semel-Outcome say."""
    if not outcomes:
        return None
    verdict = _OUTCOMES.get(b",".join({outcome.lower() for outcome in outcomes}))
    if verdict is None:
        log.warning("bad_semel_outcome", extra={"allowed": list(_OUTCOMES.values())})
    return verdict or "unknown"
