"""Describes a record and its history in plain words. The server makes every judgement."""

from typing import Literal, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from semel._for_server import labels as helper_labels
from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as base
from semel_server import wording
from semel_server.verdict import RunVerdict, RunVerdictKind

Tone = Literal["good", "warn", "bad", "busy", "quiet"]


class Description(NamedTuple):
    """The words and colour in which a page shows a state or an event."""

    tone: Tone
    title: str
    text: str = ""


class TimelineStep(NamedTuple):
    """One step of a timeline. A lapse has no `event`, since nobody was there to report it."""

    at: Timestamp
    attempt: int
    telling: Description
    event: pb.Event | None = None


_ACTIONS = {
    pb.ACTION_GRANTED: Description("busy", "Started"),
    pb.ACTION_TAKEN_OVER: Description(
        "warn", "Took over", "The attempt before it had gone silent, and may have done the work."
    ),
    pb.ACTION_COMPLETED: Description("good", "Finished, and its result was stored"),
    pb.ACTION_FAILED_RETRYABLE: Description(
        "quiet", "Failed without acting", "The service reported that nothing happened."
    ),
    pb.ACTION_FAILED_FINAL: Description(
        "quiet", "Ended in a final error", "The error was stored as the result."
    ),
    pb.ACTION_FAILED_UNKNOWN: Description(
        "warn", "Failed with an unknown outcome", "The service could not tell if the work happened."
    ),
    pb.ACTION_LATE_COMPLETE_REFUSED: Description(
        "warn",
        "Finished too late",
        "It did the work after it had lost the key. Its result was not kept.",
    ),
    pb.ACTION_RESOLVED_WITH_RESULT: Description("good", "Resolved: the work happened"),
    pb.ACTION_RESOLVED_AS_NOT_RUN: Description("good", "Resolved: nothing happened"),
    pb.ACTION_REDACTED: Description("quiet", "The result was redacted"),
    pb.ACTION_CORRECTED: Description("quiet", "The result was corrected"),
    pb.ACTION_ERASED: Description("quiet", "The account's data was erased"),
    pb.ACTION_RAN_UNPROTECTED: Description(
        "bad", "A duplicate ran", "Its service only observes, so nothing stopped it."
    ),
}
# These replace the descriptions above when the attempt found a result and did no work itself.
_FOUND = {
    base.SOURCE_RECONCILED: Description("good", "Found an earlier attempt's result, and stored it"),
    base.SOURCE_RECEIPT: Description("good", "Found an earlier attempt's receipt, and stored it"),
    base.SOURCE_ADOPTED: Description(
        "good", "Adopted a result from before Semel protected the work"
    ),
}
_VERDICT_TONES: dict[RunVerdictKind, Tone] = {
    RunVerdictKind.ONCE: "good",
    RunVerdictKind.NOT_RUN: "quiet",
    RunVerdictKind.ERROR: "quiet",
    RunVerdictKind.RUNNING: "busy",
    RunVerdictKind.UNTOLD: "bad",
}
_LAPSE = Description("warn", "Went silent", "Its lease ran out before it said how the work ended.")
_TONES: dict[str, Tone] = {"held": "warn", "in doubt": "warn", "completed": "good"}

RUNS_AGAIN = "The next retry runs the work."
REDACTED = (
    "The next retry is told that the work has ended, with no body to replay. The work does not run"
    " again."
)
SHOWS_A_RUN = "Its own record says that work was done."


def badge(entry: pb.Entry) -> Description:
    if entry.record.state == base.STATE_STARTED:
        return Description("busy", "In progress")
    word = wording.state(entry).rpartition(", ")[2]
    return Description(_TONES.get(word, "quiet"), word.capitalize())


def timeline(history: pb.HistoryResponse) -> list[TimelineStep]:
    moments = [TimelineStep(it.at, it.attempt, _telling(it), it) for it in history.events]
    record = history.entry.record
    if record.state == base.STATE_UNKNOWN and record.HasField("lease_expires_at"):
        lapsed = record.lease_expires_at
        before = sum(it.at.ToMicroseconds() <= lapsed.ToMicroseconds() for it in moments)
        moments.insert(before, TimelineStep(lapsed, record.attempt, _LAPSE))
    return moments


def _telling(event: pb.Event) -> Description:
    if event.action in (pb.ACTION_COMPLETED, pb.ACTION_FAILED_FINAL) and event.source in _FOUND:
        return _FOUND[event.source]
    if event.action == pb.ACTION_LATE_COMPLETE_REFUSED and event.source in _FOUND:
        return Description("quiet", "Found a result too late", "It did no work of its own.")
    return _ACTIONS.get(event.action) or Description(
        "quiet", wording.action(event.action).capitalize()
    )


def tone(told: RunVerdict, entry: pb.Entry) -> Tone:
    if told.at_least > 1 or entry.runs.unprotected:
        return "bad"
    return _VERDICT_TONES.get(told.kind, "warn")


def labels(entry: pb.Entry) -> list[tuple[str, str]]:
    """The service's own labels, and then those that the helpers add."""
    return sorted(entry.record.labels.items(), key=lambda it: (it[0].startswith("semel."), it[0]))


def downstream_step(entry: pb.Entry) -> str:
    """Name the step whose downstream key the entry shows. Other steps have other keys."""
    return f"step {entry.record.labels.get(helper_labels.STEP)}"


def next_retry(entry: pb.Entry) -> str:
    if entry.runs.observed:
        return f"A service that only observes runs the work again. Otherwise: {_enforced(entry)}"
    return _enforced(entry)


def _enforced(entry: pb.Entry) -> str:
    """What the next retry gets from a service that enforces the key."""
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
