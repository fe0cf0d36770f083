"""Group commit: the keys that queue up while a statement is in flight share the next one."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from itertools import islice
from operator import attrgetter

from semel_server.core.commands import Answer, Claim, Finish, Lookup, Renew
from semel_server.core.errors import INTERNAL, Reason, Refusal, StoreError
from semel_server.core.limits import MIB
from semel_server.core.observer import Observer
from semel_server.core.record import Record
from semel_server.engine.copies import Copies
from semel_server.engine.decider import Decider, Slot
from semel_server.engine.step import Step, settle_all
from semel_server.engine.store_link import StoreLink

log = logging.getLogger(__name__)

GROUP_KEYS = 500
GROUP_BYTES = 4 * MIB
# One group is in flight at a time, unless it has taken PATIENCE seconds or the next one is full.
MAX_GROUPS = 4
PATIENCE = 0.005
# The event loop's timers count whole milliseconds.
_TIMER_ERROR = 0.001
# A key that keeps losing is locked or fought over. It pauses between tries, then gives up.
QUICK_RACES = 3
MAX_RACES = 25
RACE_PAUSE = 0.005
_NEW_WORK = (Claim, Lookup)
_BY_ID = attrgetter("id")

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
        # A group's task has been made, and takes its keys in the loop's next turn.
        self._starting = False
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, steps: Sequence[Step]) -> None:
        self._enqueue(steps)
        self._pump()

    async def flush(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _enqueue(self, steps: Sequence[Step]) -> None:
        behind, urgent, ordinary = self._behind, self._urgent, self._ordinary
        for step in steps:
            key = step.command.id
            if key in behind:
                behind[key].append(step)
            elif key in urgent or key in ordinary:
                (urgent.get(key) or ordinary[key]).steps.append(step)
            else:
                (ordinary if type(step.command) in _NEW_WORK else urgent)[key] = Slot(key, [step])

    def _pump(self) -> None:
        """Start a group if one is due. No timer delays it while the store is idle."""
        queued = len(self._urgent) + len(self._ordinary)
        if not queued or self._starting or self._groups >= MAX_GROUPS:
            return
        if self._groups and queued < GROUP_KEYS:
            rest = self._last_start + PATIENCE - self._monotonic()
            if rest > _TIMER_ERROR:
                self._timer = self._timer or self._loop.call_later(rest, self._lose_patience)
                return
        self._starting = True
        self._groups += 1
        task = self._loop.create_task(self._run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _lose_patience(self) -> None:
        self._timer = None
        self._pump()

    def _take(self) -> list[Slot]:
        """The next group's keys, in the order of their ids."""
        slots: list[Slot] = []
        size = operations = 0
        now = self._last_start = self._monotonic()
        for queue in (self._urgent, self._ordinary):
            for slot in list(islice(queue.values(), GROUP_KEYS - len(slots))):
                if size > GROUP_BYTES:
                    break
                del queue[slot.id]
                for step in slot.steps:
                    command = step.command
                    if type(command) is Finish:
                        size += command.result.size
                    elif type(command) is Renew and command.checkpoint:
                        size += len(command.checkpoint.data)
                    # A grant to a caller that has gone would only lapse into doubt.
                    elif step.deadline <= now and type(command) in _NEW_WORK:
                        slot.steps = [other for other in slot.steps if other is not step]
                        step.outcome = _TOO_LATE
                        self._loop.call_soon(step.settle, [step])
                if slot.steps:
                    operations += len(slot.steps)
                    self._behind[slot.id] = []
                    slots.append(slot)
        if slots:
            self._observer.group_started(operations)
        slots.sort(key=_BY_ID)
        return slots

    async def _run(self) -> None:
        slots, failure = self._take(), None
        self._starting = False
        self._pump()
        try:
            await self._decider.run(slots)
        except StoreError:
            failure = UNAVAILABLE
        except Exception:
            log.exception("group_failed")
            failure = INTERNAL
        decided = self._finish(slots, failure)
        self._groups -= 1
        self._pump()
        try:
            if (copies := self._copies) and copies.keep(
                [(step.command, step.outcome) for step in decided if type(step.outcome) is Answer]
            ):
                await copies.write()
        finally:
            settle_all(decided)

    def _finish(self, slots: list[Slot], failure: Refusal | None) -> list[Step]:
        """Give steps their outcomes and return them. Keys that lost a race go round again."""
        decided: list[Step] = []
        for slot in slots:
            outcomes = slot.outcomes
            if outcomes is None:
                if failure is None and slot.races_lost < MAX_RACES:
                    self._retry(slot)
                    continue
                outcomes = [failure or _LOCKED] * len(slot.steps)
            for position, step in enumerate(slot.steps):
                step.outcome = outcomes[position]
            decided += slot.steps
            if behind := self._behind.pop(slot.id):
                self._enqueue(behind)
            if slot.written is not None:
                self._changed(slot.id, slot.written)
        return decided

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
