"""Keeps the endings that a store could not take, and applies them when it is back.

Their callers were answered UNAVAILABLE and will send them again, unless they die first. A kept
ending goes through the rules as any other does, so it counts only while its attempt owns the key.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Mapping
from itertools import islice

from semel_server.core.commands import Abandon, Command, Finish
from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import KIB, MIB
from semel_server.core.observer import Observer
from semel_server.engine.step import Step
from semel_server.service.reporting import report
from semel_server.service.routes import Route
from semel_server.service.survey import KEY_HASH, RECORD_HASH

log = logging.getLogger(__name__)

MAX_BYTES = 64 * MIB
# An outage brings withdrawals for as long as it lasts, and they must leave room for results.
_WITHDRAWALS_SHARE = 0.25
# What Python needs for an ending and for each of its headers, beside their text.
_ENDING_BYTES = 2 * KIB
_HEADER_BYTES = 256
# In seconds: the pause after a try that the store refused, and how long a stopping server tries.
_PAUSE = 0.1
_PATIENCE_AT_STOP = 5.0
_KEYS_IN_A_TRY = 500

# The reasons that say nothing about the ending itself.
_STORE_TROUBLE = (Reason.STORE_UNAVAILABLE, Reason.STORE_LOST_WRITES)

Ending = Finish | Abandon
# By record id, and then by the token or attempt id that each ending names.
_Line = dict[bytes, dict[str, Ending]]


class KeptEndings:
    """The dispatcher gives it each command that was refused as STORE_UNAVAILABLE."""

    def __init__(self, routes: Mapping[str, Route], observer: Observer) -> None:
        self.count = 0
        self.size = 0
        self.dropped = 0
        self._routes = routes
        self._observer = observer
        # Each namespace has a line and a task, so that one store's outage delays no other's.
        self._lines: dict[str, _Line] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def keep(self, command: Command | None) -> None:
        """Keep it if it is an ending that says what happened, and there is room."""
        if not (
            isinstance(command, Finish) or (isinstance(command, Abandon) and not command.unknown)
        ):
            return
        namespace, owner = command.policy.namespace, _owner(command)
        if (route := self._routes.get(namespace)) is None or route.remote:
            return  # Its home region keeps it.
        line = self._lines.get(namespace)
        if line is not None and owner in line.get(command.id, ()):
            return
        size = _size(command)
        if self.size + size > MAX_BYTES * (1 if command.token else _WITHDRAWALS_SHARE):
            self.dropped += 1
            log.warning("ending_not_kept", extra=_about(command))
            return
        if line is None:
            line = self._lines[namespace] = {}
            task = asyncio.get_running_loop().create_task(self._apply_all(namespace, line))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        line.setdefault(command.id, {})[owner] = command
        self.count += 1
        self.size += size

    def submit_ahead_of(self, route: Route, commands: Iterable[Command]) -> None:
        """Have the kept endings on these keys decided first, so that none is taken over."""
        if line := self._lines.get(route.policy.namespace):
            keys = dict.fromkeys([command.id for command in commands])
            steps = [Step(command=ending) for key in keys for ending in line.get(key, {}).values()]
            for shard, some in route.split(steps):
                shard.engine.submit(some, self._settle_all)

    def _settle_all(self, steps: list[Step]) -> None:
        """Take the outcomes of one more try at some endings."""
        for step in steps:
            self._settle(step.command, step.outcome)

    def _settle(self, ending: Ending, outcome: object) -> None:
        if isinstance(outcome, Refusal) and outcome.reason in _STORE_TROUBLE:
            return
        line = self._lines.get(ending.policy.namespace, {})
        if line.get(ending.id, {}).get(_owner(ending)) is not ending:
            return
        del line[ending.id][_owner(ending)]
        if not line[ending.id]:
            del line[ending.id]
        self.count -= 1
        self.size -= _size(ending)
        report(self._observer, ending, outcome)

    async def close(self) -> None:
        """Try for a little longer, and log each ending that is left."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_PATIENCE_AT_STOP)
        for task in list(self._tasks):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def _apply_all(self, namespace: str, line: _Line) -> None:
        try:
            # While the store refuses, one key is enough to learn when it is back.
            most = 1
            while line and (route := self._routes.get(namespace)) and not route.remote:
                if await self._try(route, line, most):
                    most = _KEYS_IN_A_TRY
                else:
                    most = 1
                    await asyncio.sleep(_PAUSE)
        finally:
            del self._lines[namespace]
            for endings in line.values():
                for ending in endings.values():
                    self.count -= 1
                    self.size -= _size(ending)
                    self.dropped += 1
                    log.error("ending_abandoned", extra=_about(ending))

    async def _try(self, route: Route, line: _Line, most: int) -> bool:
        """Try the first keys in the line, and return whether the store decided any."""
        # The keys of a shard that is down must not hold up the others'.
        able = {shard for shard in route.shards if shard.is_open}
        if not able:
            return False
        steps: list[Step] = []
        for record_id in list(islice((it for it in line if route.shard_of(it) in able), most)):
            # It goes to the back, so that a row that stays locked holds up no other.
            line[record_id] = line.pop(record_id)
            steps += [Step(command=ending) for ending in line[record_id].values()]
        await route.decide(steps)
        self._settle_all(steps)
        return any(not isinstance(step.outcome, Refusal) for step in steps)


def _owner(ending: Ending) -> str:
    return ending.attempt_id if isinstance(ending, Abandon) and not ending.token else ending.token


def _size(ending: Ending) -> int:
    size = _ENDING_BYTES + len(f"{ending.scope}{ending.key}{ending.message}".encode())
    if isinstance(ending, Finish):
        size += ending.result.size + _HEADER_BYTES * len(ending.result.headers)
    return size


def _about(ending: Ending) -> dict[str, str]:
    kind = "result" if isinstance(ending, Finish) else "retryable" if ending.token else "withdrawal"
    return {
        "kind": kind,
        "namespace": ending.policy.namespace,
        "key_hash": ending.id[KEY_HASH].hex(),
        "record_hash": ending.id[RECORD_HASH].hex(),
    }
