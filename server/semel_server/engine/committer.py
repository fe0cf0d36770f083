"""Group commit: the keys that queue up while a statement is in flight share the next one."""

import asyncio
import logging
from collections.abc import Callable
from itertools import islice
from operator import attrgetter

from semel_server.core.commands import (
    REPLACES_RESULT,
    Answer,
    Claim,
    Command,
    Finish,
    Lookup,
    Renew,
)
from semel_server.core.errors import INTERNAL, Reason, Refusal, StoreError
from semel_server.core.limits import KIB, MIB
from semel_server.core.observer import Observer
from semel_server.core.record import Record
from semel_server.engine.copies import Copies
from semel_server.engine.decider import Decider, Slot
from semel_server.engine.store_link import StoreLink
from semel_server.engine.submission import Outcome, Step

log = logging.getLogger(__name__)

GROUP_KEYS = 500
GROUP_BYTES = 4 * MIB
# One group is in flight at a time, unless it has taken PATIENCE seconds or the next one is full.
MAX_GROUPS = 4
PATIENCE = 0.005
# gRPC hands single calls over too slowly to fill a group during one statement, which costs as much
# as a dozen operations in it. So once several calls have queued, a small group gathers for as long
# as every tick brings another, up to PATIENCE. One caller, or two, never wait for this.
SMALL_GROUP = 32
TICK = 0.001
# A key that keeps losing is locked or fought over. It pauses between tries, then gives up.
QUICK_RACES = 3
MAX_RACES = 25
RACE_PAUSE = 0.005
# A result's body that is larger is copied before its reply, so that copies cannot pile up.
_LARGE_BODY = 16 * KIB

UNAVAILABLE = Refusal(Reason.STORE_UNAVAILABLE, "the store did not confirm; send the request again")
_LOCKED = Refusal(Reason.STORE_UNAVAILABLE, "the key's row stayed locked; send the request again")
_TOO_LATE = Refusal(Reason.OVERLOADED, "the request's time ran out before its turn came")


class Committer:
    """Works in tasks of its own, so that a caller's cancellation never cancels a write."""

    def __init__(
        self,
        link: StoreLink,
        copies: Copies | None,
        observer: Observer,
        changed: Callable[[bytes, Record | None], None],
    ) -> None:
        self._decider = Decider(link)
        self._copies = copies
        self._observer = observer
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._monotonic = link.machine.monotonic
        # Keys ready for a group. Owners' calls, and keys already tried, go before new Claims.
        self._urgent: dict[bytes, Slot] = {}
        self._ordinary: dict[bytes, Slot] = {}
        # For each key that a group has taken, the steps that have arrived since.
        self._behind: dict[bytes, list[Step]] = {}
        self._groups = 0
        self._last_start = 0.0
        # How many calls have arrived since then.
        self._calls = 0
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, steps: list[Step]) -> None:
        for step in steps:
            self._enqueue(step)
        self._calls += bool(steps)
        self._pump()

    async def flush(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _enqueue(self, step: Step) -> None:
        key = step.command.id
        if key in self._behind:
            self._behind[key].append(step)
        elif slot := self._urgent.get(key) or self._ordinary.get(key):
            slot.steps.append(step)
        else:
            queue = self._ordinary if isinstance(step.command, (Claim, Lookup)) else self._urgent
            queue[key] = Slot(key, [step])

    def _pump(self) -> None:
        """Start as many groups as are due."""
        while (queued := len(self._urgent) + len(self._ordinary)) and self._groups < MAX_GROUPS:
            now = self._monotonic()
            if now - self._last_start < PATIENCE and self._can_grow(queued):
                if self._timer is None:
                    self._timer = self._loop.call_later(TICK, self._tick, self._calls)
                return
            if slots := self._take():
                self._groups += 1
                self._last_start = now
                self._calls = 0
                task = self._loop.create_task(self._run(slots))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _can_grow(self, queued: int) -> bool:
        if self._groups:
            return queued < GROUP_KEYS
        return self._calls > 1 and queued < SMALL_GROUP

    def _tick(self, calls_before: int) -> None:
        self._timer = None
        if self._calls == calls_before and not self._groups:
            self._calls = 0
        self._pump()

    def _take(self) -> list[Slot]:
        slots: list[Slot] = []
        size = operations = 0
        for queue in (self._urgent, self._ordinary):
            for slot in list(islice(queue.values(), GROUP_KEYS - len(slots))):
                if size > GROUP_BYTES:
                    break
                del queue[slot.id]
                wanted = []
                for step in slot.steps:
                    command = step.command
                    if isinstance(command, Finish):
                        size += command.result.size
                    elif isinstance(command, Renew) and command.checkpoint:
                        size += len(command.checkpoint.data)
                    # A grant to a caller that has gone would only lapse into doubt.
                    elif isinstance(command, (Claim, Lookup)) and not step.wanted():
                        self._loop.call_soon(step.settle, _TOO_LATE)
                        continue
                    wanted.append(step)
                if wanted:
                    slot.steps = wanted
                    operations += len(wanted)
                    self._behind[slot.id] = []
                    slots.append(slot)
        if slots:
            self._observer.group_started(operations)
        slots.sort(key=attrgetter("id"))
        return slots

    async def _run(self, slots: list[Slot]) -> None:
        failure = None
        try:
            await self._decider.run(slots)
        except StoreError:
            failure = UNAVAILABLE
        except Exception:
            log.exception("group_failed")
            failure = INTERNAL
        settled: list[tuple[Step, Outcome]] = []
        for slot in slots:
            if slot.outcomes is not None:
                settled += zip(slot.steps, slot.outcomes, strict=True)
            elif failure is not None or slot.races_lost >= MAX_RACES:
                settled += [(step, failure or _LOCKED) for step in slot.steps]
            else:
                self._retry(slot)
                continue
            for step in self._behind.pop(slot.id):
                self._enqueue(step)
            if slot.changed:
                answers = [o for o in slot.outcomes or () if isinstance(o, Answer)]
                self._changed(slot.id, answers[-1].record if answers else None)
        self._groups -= 1
        self._pump()
        await self._reply(settled)

    async def _reply(self, settled: list[tuple[Step, Outcome]]) -> None:
        """Most replies leave before their copies: a retry that beats its copy asks the store."""
        answered = [(step.command, o) for step, o in settled if isinstance(o, Answer)]
        try:
            if self._copies is not None and _must_await_copies(answered):
                copied, answered = self._copies.keep(answered), []
                if copied:
                    await copied
        finally:
            for step, outcome in settled:
                step.settle(outcome)
        if self._copies is not None and (copied := self._copies.keep(answered)):
            await copied

    def _retry(self, slot: Slot) -> None:
        if slot.races_lost < QUICK_RACES:
            self._requeue(slot)
        else:
            self._loop.call_later(RACE_PAUSE * slot.races_lost, self._resume, slot)

    def _requeue(self, slot: Slot) -> None:
        slot.steps += self._behind.pop(slot.id)
        self._urgent[slot.id] = slot

    def _resume(self, slot: Slot) -> None:
        self._requeue(slot)
        self._pump()


def _must_await_copies(answered: list[tuple[Command, Answer]]) -> bool:
    """A result that is replaced must be gone from Redis before anyone is told that it is."""
    for _, answer in answered:
        result = answer.record and answer.record.result
        if answer.verdict in REPLACES_RESULT or (result and len(result.body) > _LARGE_BODY):
            return True
    return False
