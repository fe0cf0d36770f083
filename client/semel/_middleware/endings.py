"""What an app's answer means for its key."""

from typing import Literal, get_args

from semel._attempt.ending import Ending
from semel.model import Result

Verdict = Literal["store", "retryable", "unknown"]
_VERDICTS = get_args(Verdict)


def stored(result: Result, *, failed: bool, message: str) -> Ending:
    return Ending("final", result, message) if failed else Ending(None, result)


def unknown(message: str) -> Ending:
    return Ending("unknown", message=message)


def judge(
    result: Result,
    *,
    failed: bool,
    message: str,
    declared: Verdict | None,
    by_status: Verdict,
    handler_ran: bool,
    may_have_acted: bool,
) -> Ending:
    """Decide an answer's ending. `declared` is the user's word, and `by_status` the default."""
    verdict = declared
    if verdict is None:
        verdict = by_status if handler_ran else "retryable"
        if verdict == "retryable" and may_have_acted:
            verdict = "unknown"
    if verdict not in _VERDICTS:
        raise ValueError(
            f'classify must return "store", "retryable", "unknown" or None, not {verdict!r}'
        )
    if verdict == "store":
        return stored(result, failed=failed, message=message)
    unbind = verdict == "retryable" and not handler_ran and not may_have_acted
    return Ending(verdict, None, message, unbind)
