"""The answer to "was I charged twice?", for the console and `semel lookup`.

The server counts a key's runs. This says what those counts prove, and no more.
"""

from enum import StrEnum
from typing import NamedTuple

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as base
from semel_server.wording import counted, utc

_ASK = "Check the system that does the work, such as the payment provider."
_SECOND_KEY = "If a customer sees a duplicate, look for a second key."
_SOURCES = {
    base.SOURCE_RECONCILED: "Its result was found afterwards, by asking the system that does it.",
    base.SOURCE_ADOPTED: "It was done before Semel protected it, and its result was adopted.",
    base.SOURCE_RECEIPT: "Its result was found afterwards, in its receipt.",
}


class RunVerdictKind(StrEnum):
    """The possible verdicts. Each value is the short form, which lists show."""

    ONCE = "ran once"
    NOT_RUN = "did not run"
    ERROR = "ended in an error"
    SEVERAL = "ran more than once"
    MAYBE_AGAIN = "may have run again"
    MAYBE = "may have run"
    RUNNING = "running"
    # The work succeeded, but retries are not told so.
    UNTOLD = "ran, result not stored"
    OBSERVED = "only observed"
    LOST = "may be among lost writes"
    NO_RECORD = "no record"


class RunVerdict(NamedTuple):
    """How often a key's work ran, in words and as bounds."""

    kind: RunVerdictKind
    title: str
    text: str
    # The work succeeded at least this often. A run that ended in an error is not counted.
    at_least: int
    # The work ran at most this often, or None if the record sets no limit.
    at_most: int | None


def verdict(history: pb.HistoryResponse) -> RunVerdict:
    """The verdict on a key, allowing for any writes that its store has lost."""
    told = verdict_in_list(history.entry)
    if not history.HasField("loss"):
        return told
    lost = about_loss(history.loss)
    if told.at_least > 1:
        return told._replace(text=f"{told.text} There may be more. {lost}", at_most=None)
    known = (
        ""
        if told.kind is RunVerdictKind.NO_RECORD
        else f" By the record that is left: {told.title}."
    )
    title = "This key may be among the lost writes"
    return RunVerdict(RunVerdictKind.LOST, title, f"{lost}{known} {_ASK}", told.at_least, None)


def verdict_in_list(entry: pb.Entry) -> RunVerdict:
    """The verdict from the record alone. A list does not say whether the store has lost writes."""
    if entry.record.state == base.STATE_ABSENT:
        text = "The key was never used here, or Semel has forgotten it."
        return RunVerdict(RunVerdictKind.NO_RECORD, "There is no record", text, 0, None)
    runs = entry.runs
    # A late result is always a success, whatever is stored.
    successes = max(runs.at_least - entry.record.result.failed, min(runs.late, 1))
    if runs.observed:
        return RunVerdict(
            RunVerdictKind.OBSERVED, "This key was only observed", _seen(runs), successes, None
        )
    return RunVerdict(*_protected(entry, successes), successes, runs.at_most)


def about_loss(loss: pb.StoreFinding) -> str:
    start = f"between {utc(loss.lost_from)} and" if loss.HasField("lost_from") else "before"
    when = f" {start} {utc(loss.lost_until)}" if loss.HasField("lost_until") else ""
    return f"The store lost what was written{when}, so work may have run that no record shows."


def shows_a_run(entry: pb.Entry) -> bool:
    """Whether "nothing happened" would contradict this record."""
    return entry.runs.at_least > 0 or entry.checkpoint_erased


def _protected(entry: pb.Entry, successes: int) -> tuple[RunVerdictKind, str, str]:
    """The kind, title and text of the verdict on a key that was not merely observed."""
    record, runs = entry.record, entry.runs
    if record.state == base.STATE_EXPIRED:
        return _expired(runs)
    if successes > 1:
        text = f"{successes} attempts each did it. Look for duplicates to undo."
        if runs.at_most > runs.at_least:
            text += f" {_unaccounted(runs.at_most - runs.at_least)}"
        least = "at least " if runs.at_most > successes else ""
        return RunVerdictKind.SEVERAL, f"The work ran {least}{_times(successes)}", text
    if record.result.failed:
        return _failed(entry, successes)
    if runs.at_most > 1:
        known = "It ran once for certain." if successes else "No run is certain."
        text = f"{known} {_unaccounted(runs.at_most - successes)} {_ASK}"
        return RunVerdictKind.MAYBE_AGAIN, "The work may have run more than once", text
    if successes and not record.HasField("result"):
        text = "An attempt reported that it had done the work, after it had lost the key."
        return RunVerdictKind.UNTOLD, "The work ran once, but its result was not stored", text
    if successes:
        how = _SOURCES.get(runs.source) or "One attempt did it."
        if entry.resolved.action == pb.ACTION_RESOLVED_WITH_RESULT and not runs.reported:
            how = f"That is the finding of {entry.resolved.who}."
        return RunVerdictKind.ONCE, "The work ran once", f"{how}{_ruled_out(runs)} {_SECOND_KEY}"
    if not runs.at_most:
        text = (
            "No attempt did anything." if runs.ruled_out else "Every attempt ended before acting."
        )
        return RunVerdictKind.NOT_RUN, "The work did not run", f"{text}{_ruled_out(runs)}"
    if record.state == base.STATE_STARTED:
        return (
            RunVerdictKind.RUNNING,
            "The work is running now",
            "It has not run twice under this key.",
        )
    text = "It has not run twice under this key." + (f" {_ASK}" if record.held else "")
    return RunVerdictKind.MAYBE, "The work may or may not have run", text


def _failed(entry: pb.Entry, successes: int) -> tuple[RunVerdictKind, str, str]:
    """The verdict on a key whose stored result is an error, where one run at most succeeded."""
    code, runs = entry.record.result.code, entry.runs
    error = f"an error with {'status' if entry.http else 'code'} {code}" if code else "an error"
    others = runs.at_most - runs.at_least
    if successes:
        text = (
            f"The stored result is {error}, but another attempt reported success after it had lost"
            " the key. The customer may have been charged, and told otherwise."
        )
        text += f" {_unaccounted(others)}" if others else ""
        return RunVerdictKind.UNTOLD, "The work succeeded, but retries get an error", text
    if others:
        text = f"The stored result is {error}. {_unaccounted(others)} {_ASK}"
        return RunVerdictKind.MAYBE_AGAIN, "The work may have run more than once", text
    text = f"The stored result is {error}, and no attempt succeeded.{_ruled_out(runs)}"
    return RunVerdictKind.ERROR, "The work ran once, and ended in an error", text


def _expired(runs: pb.Runs) -> tuple[RunVerdictKind, str, str]:
    gone = "Its result and history went when its retention ended."
    if runs.at_most > 1:
        text = f"It had {counted(runs.attempts, 'attempt')}. {gone} Only the logs can say more."
        return RunVerdictKind.MAYBE_AGAIN, "The work may have run more than once", text
    return RunVerdictKind.MAYBE, "The work ran once at most", gone


def _seen(runs: pb.Runs) -> str:
    known = [f"{counted(runs.at_least, 'run')} reported a result"]
    if runs.unprotected:
        known.append(f"{runs.unprotected:,} more began as duplicates")
    if runs.unknown:
        known.append(f"{runs.unknown:,} more never said what happened")
    return (
        f"Nothing stopped the work from running again. {', and '.join(known)}. Runs that Semel did"
        f" not hear of are not counted. {_ASK}"
    )


def _unaccounted(attempts: int) -> str:
    return f"{counted(attempts, 'attempt')} may have done it without saying so."


def _ruled_out(runs: pb.Runs) -> str:
    if not runs.ruled_out:
        return ""
    attempts = counted(runs.ruled_out, "attempt")
    return f" That rests on a check of {attempts} in doubt, which found no run."


def _times(number: int) -> str:
    return "twice" if number == 2 else f"{number:,} times"
