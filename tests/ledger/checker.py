"""Judges each payment from the journal alone. It imports nothing from Semel.

It keeps only the payments that are open, and a few facts about each process.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.ledger.journal import Note

SECOND_EFFECT = "second effects"
LOST_EFFECT = "lost effects"
WRONG_REPLAY = "wrong replays"
NEEDLESS_DOUBT = "keys in doubt for no good reason"
COUNTS = (SECOND_EFFECT, LOST_EFFECT, WRONG_REPLAY, NEEDLESS_DOUBT)

HANDLER_FAILED = "its handler failed"
SERVICE_KILLED = "the service behind the gateway was killed before it answered"
KNOWERS_DIED = "every process that knew died"
GOOD_REASONS = (HANDLER_FAILED, SERVICE_KILLED, KNOWERS_DIED)

_RUNS = ("began", "reran")
# A gateway may take this many seconds to notice that an idle connection's service is dead.
_STALE_CONNECTION = 1.0


class Problem(NamedTuple):
    count: str
    payment: str
    why: str
    story: list[Note]

    def __str__(self) -> str:
        lines = [f"{self.count}: {self.payment}: {self.why}"]
        for note in self.story:
            lines.append(f"    {note.time:.3f} {note.pid} {note.kind} {note.step} {note.detail}")
        return "\n".join(lines)


@dataclass
class Process:
    killed: float = math.inf
    exited: float = math.inf
    may_exit: float = math.inf
    """When it will have tried for as long as a stopping process must."""
    services: list[Note] = field(default_factory=list)
    unstarted: dict[str, set[str]] = field(default_factory=dict)
    """For each batch of a consumer, the payments that it was granted since its last run."""
    notes: list[Note] = field(default_factory=list)


class Checker:
    """Give it every note, in the journal's order."""

    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self.endings: Counter[str] = Counter()
        self.good_reasons: Counter[str] = Counter()
        self.held_for_a_while = 0
        """Payments that were told `held`, and were answered later."""
        self.stories: dict[str, list[Note]] = {}
        self._processes: defaultdict[int, Process] = defaultdict(Process)

    def read(self, note: Note) -> list[Problem]:
        """Returns the problems that this note settles."""
        problems = []
        if note.payment == "-":
            self._about_a_process(note)
        elif note.kind == "opened":
            self.stories[note.payment] = [note]
        elif (story := self.stories.get(note.payment)) is not None:
            story.append(note)
            if note.kind in ("granted", *_RUNS):
                self._follow_queue(note, story)
            elif note.kind == "closed":
                problems = self._judge(self.stories.pop(note.payment))
        elif note.kind == "effect":
            why = "it came after the customer had its last answer"
            problems = [Problem(SECOND_EFFECT, note.payment, why, [note])]
        self.counts.update(problem.count for problem in problems)
        return problems

    def _about_a_process(self, note: Note) -> None:
        process = self._processes[note.pid]
        if note.kind == "fault":
            return
        if process.exited < math.inf and note.kind != "exited":  # The pid has a new owner.
            process = self._processes[note.pid] = Process()
        process.notes.append(note)
        if note.kind == "killed":
            process.killed = note.time
        elif note.kind == "exited":
            process.exited = min(process.exited, note.time)
        elif note.kind == "stopping":
            process.may_exit = note.time + float(note.detail)
        elif note.kind == "serves":
            self._processes[int(note.detail)].services.append(note)

    def _follow_queue(self, note: Note, story: list[Note]) -> None:
        """Marks the keys that a consumer holds while it starts another of their batch."""
        if not (queued := [it for it in _find(story, "queued") if it.pid == note.pid]):
            return
        unstarted = self._processes[note.pid].unstarted.setdefault(queued[-1].detail, set())
        if note.kind == "granted":
            unstarted.add(note.payment)
            return
        for other in (unstarted - {note.payment}) & self.stories.keys():
            self.stories[other].append(note._replace(kind="overtaken", detail=note.payment))
        unstarted.clear()

    def _judge(self, story: list[Note]) -> list[Problem]:
        opened, closed = story[0], story[-1]
        self.endings[closed.detail] += 1
        self.held_for_a_while += closed.detail == "answered" and bool(_find(story, "held"))
        found = dict(_effects_and_answers(story))
        for reason in self._reasons_for_doubt(story):
            if reason in GOOD_REASONS:
                self.good_reasons[reason] += 1
            else:
                found[NEEDLESS_DOUBT] = reason
        return [Problem(c, opened.payment, why, self._told(story)) for c, why in found.items()]

    def _reasons_for_doubt(self, story: list[Note]) -> Iterator[str]:
        """One for each time that work ran again in doubt, and one if the key stayed held."""
        for rerun in _find(story, "reran"):
            notes = [note for note in story if note.step in (rerun.step, "-")]
            earlier = [n for n in _attempts(notes) if n < int(rerun.detail)]
            ran = [int(run.detail) for run in _find(notes, *_RUNS) if int(run.detail) in earlier]
            # Doubt outlasts later attempts that never began, so any of those may be its source.
            suspects = [max(ran)] if ran else earlier
            reasons = [self._reason(notes, attempt, rerun.time) for attempt in suspects]
            good = [reason for reason in reasons if reason in GOOD_REASONS]
            yield (good or reasons or ["no attempt came before"])[0]
        if story[-1].detail == "held":
            held = _find(story, "held")[-1]
            notes = [note for note in story if note.step in (held.step, "-")]
            if not (attempts := _attempts(notes)):
                yield "no attempt came before"
                return
            first = min(n.time for n in _find(notes, "granted", "owned", attempt=max(attempts)))
            seen = next((n.time for n in _find(notes, "held") if n.time > first), story[-1].time)
            yield self._reason(notes, max(attempts), seen)

    def _reason(self, notes: list[Note], attempt: int, seen: float) -> str:
        """Why an attempt was in doubt at the time `seen`."""
        if _find(notes, "failed", attempt=attempt):
            return HANDLER_FAILED
        grant = _find(notes, "granted", "owned", attempt=attempt)[0]
        runs = _find(notes, *_RUNS, attempt=attempt)
        finished = _find(notes, "finished", attempt=attempt)
        if not finished and self._service_killed(grant, runs, seen):
            return SERVICE_KILLED
        state = "finished" if finished else "was running" if runs else "never began"
        if alive := self._no_excuse(grant.pid, notes[0].time, seen):
            return f"attempt {attempt} {state}, and its owner {alive}"
        if not runs and any(n.time > grant.time for n in _find(notes, "overtaken")):
            return f"attempt {attempt} never began, and was claimed before its turn"
        for heard in _find(notes, "heard"):
            alive = self._no_excuse(heard.pid, heard.time - 1, seen)
            if alive and grant.time < heard.time < seen:
                return f"attempt {attempt} {state}, and a server that had its result {alive}"
        return KNOWERS_DIED

    def _service_killed(self, grant: Note, runs: list[Note], seen: float) -> bool:
        services = self._processes[grant.pid].services
        if not services or grant.kind != "granted":
            return False
        if runs:
            return self._processes[runs[0].pid].killed < seen
        # The request may have been on its way to the service, which then wrote nothing down.
        current = [note for note in services if note.time < grant.time] or services[:1]
        service = self._processes[current[-1].pid]
        return service.killed < seen and grant.time < service.exited + _STALE_CONNECTION

    def _no_excuse(self, pid: int, since: float, seen: float) -> str:
        """Empty if the process died between those times, and could have done no more."""
        process = self._processes[pid]
        if process.exited < since or min(process.killed, process.exited) > seen:
            return f"({pid}) was alive"
        if process.killed > seen and process.exited < process.may_exit:
            return f"({pid}) exited without waiting"
        return ""

    def _told(self, story: list[Note]) -> list[Note]:
        """The story with what befell its processes, and each repeated line only once."""
        pids = {note.pid for note in story}
        pids |= {note.pid for pid in pids for note in self._processes[pid].services[-2:]}
        fates = [note for pid in pids for note in self._processes[pid].notes]
        notes = sorted(story + [n for n in fates if story[0].time < n.time < story[-1].time])
        return sorted({note[1:]: note for note in reversed(notes)}.values())


def _effects_and_answers(story: list[Note]) -> Iterator[tuple[str, str]]:
    effects = _find(story, "effect")
    made = Counter(effect.step for effect in effects)
    answers = {note.detail for note in _find(story, "answered")}
    if twice := [step for step, times in made.items() if times > 1]:
        yield SECOND_EFFECT, f"{twice[0]} happened {made[twice[0]]} times"
    if answers and (missing := set(story[0].detail.split(",")) - made.keys()):
        yield LOST_EFFECT, f"it was acknowledged, and {min(missing)} never happened"
    elif story[-1].detail == "gave_up":
        yield LOST_EFFECT, "its retries never got an answer"
    if refusals := _find(story, "refused"):
        yield WRONG_REPLAY, f"a true retry was refused as {refusals[0].detail}"
    elif len(answers) > 1:
        yield WRONG_REPLAY, "its answers differ"
    elif any(set(it.split("+")) - {e.detail for e in effects} for it in answers - {"-"}):
        yield WRONG_REPLAY, "its answer names an effect that is not its own"


def _find(notes: list[Note], *kinds: str, attempt: int | None = None) -> list[Note]:
    found = [note for note in notes if note.kind in kinds]
    return found if attempt is None else [note for note in found if int(note.detail) == attempt]


def _attempts(notes: list[Note]) -> list[int]:
    return sorted({int(note.detail) for note in _find(notes, "granted", "owned")})
