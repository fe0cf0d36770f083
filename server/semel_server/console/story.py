"""A record in plain words. Every judgement here is the server's: this only words it."""

from typing import Literal, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as base
from semel_server import wording

Tone = Literal["good", "warn", "bad", "busy", "quiet"]


class Telling(NamedTuple):
    tone: Tone
    title: str
    text: str = ""


class Moment(NamedTuple):
    """One step of a timeline. A lapse has no `event`, since nobody was there to report it."""

    at: Timestamp
    attempt: int
    telling: Telling
    event: pb.Event | None = None


_ACTIONS = {
    pb.ACTION_GRANTED: Telling("busy", "Started"),
    pb.ACTION_TAKEN_OVER: Telling(
        "warn", "Took over", "The attempt before it had gone silent, and may have done the work."
    ),
    pb.ACTION_COMPLETED: Telling("good", "Finished, and its result was stored"),
    pb.ACTION_FAILED_RETRYABLE: Telling(
        "quiet", "Failed without acting", "The service reported that nothing happened."
    ),
    pb.ACTION_FAILED_FINAL: Telling(
        "quiet", "Ended in a final error", "The error was stored as the result."
    ),
    pb.ACTION_FAILED_UNKNOWN: Telling(
        "warn", "Failed with an unknown outcome", "The service could not tell if the work happened."
    ),
    pb.ACTION_LATE_COMPLETE_REFUSED: Telling(
        "bad",
        "Finished too late",
        "It did the work after it had lost the key. Its result was not kept.",
    ),
    pb.ACTION_RESOLVED_WITH_RESULT: Telling("good", "Resolved: the work happened"),
    pb.ACTION_RESOLVED_AS_NOT_RUN: Telling("good", "Resolved: nothing happened"),
    pb.ACTION_REDACTED: Telling("quiet", "The result was redacted"),
    pb.ACTION_CORRECTED: Telling("quiet", "The result was corrected"),
    pb.ACTION_ERASED: Telling("quiet", "The account's data was erased"),
}
_LAPSE = Telling("warn", "Went silent", "Its lease ran out before it said how the work ended.")
_TONES: dict[str, Tone] = {"held": "warn", "in doubt": "warn", "completed": "good"}

RUNS_AGAIN = "The next retry runs the work."


def badge(entry: pb.Entry) -> Telling:
    if entry.record.state == base.STATE_STARTED:
        return Telling("busy", "In progress")
    word = wording.state(entry).rpartition(", ")[2]
    return Telling(_TONES.get(word, "quiet"), word.capitalize())


def timeline(history: pb.HistoryResponse) -> list[Moment]:
    moments = [
        Moment(
            event.at,
            event.attempt,
            _ACTIONS.get(event.action)
            or Telling("quiet", wording.action(event.action).capitalize()),
            event,
        )
        for event in history.events
    ]
    record = history.entry.record
    if record.state == base.STATE_UNKNOWN and record.HasField("lease_expires_at"):
        lapsed = record.lease_expires_at
        before = sum(it.at.ToMicroseconds() <= lapsed.ToMicroseconds() for it in moments)
        moments.insert(before, Moment(lapsed, record.attempt, _LAPSE))
    return moments


def verdict(history: pb.HistoryResponse) -> Telling:
    """The answer to "was I charged twice?"."""
    entry = history.entry
    if history.rerun == pb.RERUN_REPORTED:
        text = "Two attempts each reported that they had done it. Look for a duplicate to undo."
        return Telling("bad", "The work ran twice", text)
    if history.rerun != pb.RERUN_NO:
        text = (
            "Another attempt started although an earlier one may have acted. Check the system that"
            " does the work, such as the payment provider, for a duplicate."
        )
        if entry.record.state == base.STATE_EXPIRED:
            text = "It had several attempts, and their history is gone. Only the logs can say more."
        return Telling("warn", "The work may have run twice", text)
    late = any(it.action == pb.ACTION_LATE_COMPLETE_REFUSED for it in history.events)
    if late and not entry.record.HasField("result"):
        text = "An attempt reported too late that it had done it. No second run is on record."
        return Telling("warn", "The work ran, but its result was not stored", text)
    if entry.in_doubt:
        text = "It has not run twice under this key."
        if entry.record.held:
            text += " To find out, check the system that does it, such as the payment provider."
        return Telling("warn", "The work may or may not have happened", text)
    why = "By what was reported, one attempt at most has acted."
    if entry.has_receipt:
        why = "It commits together with a receipt, which lets only one attempt through."
    text = f"{why} If a customer sees a duplicate, look for a second key."
    return Telling("good", "The work has not run twice under this key", text)


def next_retry(entry: pb.Entry) -> str:
    record = entry.record
    if record.HasField("result"):
        return replay(record.result, http=entry.http)
    if record.state == base.STATE_STARTED:
        return "A retry waits for this attempt, or is told that it is in progress."
    if record.state == base.STATE_EXPIRED:
        return "A retry is told that the key has expired. The work does not run."
    if record.held:
        other = "" if entry.checkpoint_erased else ", or a service reconciles it"
        return f"Retries are refused until someone resolves this key{other}."
    if entry.in_doubt and entry.has_receipt:
        return "The next retry finds out from the receipt what happened. Nobody needs to act."
    if entry.in_doubt:
        return "The next retry runs the work, and is told that an earlier attempt may have acted."
    return RUNS_AGAIN


def replay(result: base.Result, *, http: bool) -> str:
    """What retries get from a key that has this result."""
    status = f"status {result.code}" if http else ""
    if result.omitted and http:
        what = f"gets {status} with no body"
    elif result.omitted:
        what = f"is told that the work {'failed' if result.failed else 'is done'}, with no result"
    else:
        what = f"gets the stored {'error' if result.failed else 'result'}"
        what += f", with {status}" if http else ""
    return f"The next retry {what}. The work does not run again."
