"""What an app's status says, by default, about whether its request took effect."""

from contextlib import suppress

from semel._middleware.endings import Verdict
from semel._middleware.http import codings
from semel._middleware.http.response import Headers, header
from semel._middleware.refusals import PROBLEM_HEADER, is_unsettled

STAND_IF_COMMITTED = (307, 308, 401, 403)
"""The statuses that free a key, but are stored if the handler's writes commit.

A 429 is not one, since it would invite a retry even then.
"""
_NOT_ALLOWED_IN = (401, 403, 429)
# A handler may pass these statuses on from a dependency after it has acted.
_TRY_AGAIN = (408, 421, 423, 425)
_REFUSAL_BYTES = 64 << 10


def default_verdict(status: int, headers: Headers, body: bytes) -> Verdict:
    if status >= 500 or status in _TRY_AGAIN:
        return "unknown"
    text = _text(headers, body) if status == 409 else ""
    if status >= 400 and is_unsettled(header(headers, PROBLEM_HEADER.lower()), text):
        return "unknown"
    if status in _NOT_ALLOWED_IN:
        return "retryable"
    if status >= 400 and header(headers, "retry-after"):
        return "unknown"
    # These ask for the same request, with its key, at another address.
    if status in (307, 308):
        return "unused"
    return "store"


def _text(headers: Headers, body: bytes) -> str:
    with suppress(codings.Undecodable):
        body = codings.decode(body, header(headers, "content-encoding"), _REFUSAL_BYTES)
    return body.decode("latin-1")
