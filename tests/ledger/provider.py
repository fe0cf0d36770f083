"""The mock provider. It writes down every effect, and knows a repeat only by a given key.

A call is one line on a Unix socket: the effect's name, the payment, and a key or `-`. The answer
is the effect's id, or `error`. With `?` before the name it only looks, and may answer `none`.
"""

import asyncio
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from tests.ledger.journal import Journal

ERRORS = 0.002
"""The share of calls that fail. Half of them have had their effect."""


class Provider:
    def __init__(self, journal: Journal, seed: int) -> None:
        self._journal = journal
        self._random = random.Random(seed)
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._made: defaultdict[str, dict[tuple[str, str], str]] = defaultdict(dict)
        self._stalls: list[set[str]] = []
        self.unanswered: list[tuple[str, asyncio.Transport, str]] = []

    def answer(self, line: str, caller: asyncio.Transport) -> None:
        step, payment, key = line.split()
        if step.startswith("?"):
            step = step[1:]
            answer = self.find(step, payment, key) or "none"
        else:
            luck = self._random.random()
            effect = None if luck < ERRORS / 2 else self._effect(step, payment, key)
            answer = effect if effect and luck > ERRORS else "error"
        self.unanswered.append((step, caller, answer))
        self._send_answers()

    def find(self, step: str, payment: str, key: str = "-") -> str | None:
        return self._made.get(payment, {}).get((step, key))

    def forget(self, payment: str) -> None:
        self._made.pop(payment, None)

    @contextmanager
    def stalled(self, steps: set[str]) -> Iterator[None]:
        """These effects still happen, and their answers wait. Any thread may use it."""
        self._loop.call_soon_threadsafe(self._stalls.append, steps)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._stalls.remove, steps)
            self._loop.call_soon_threadsafe(self._send_answers)

    def _effect(self, step: str, payment: str, key: str) -> str:
        if key != "-" and (earlier := self.find(step, payment, key)):
            self._journal.note("repeat", payment, step)
            return earlier
        effect = f"{step}_{next(self._ids)}"
        self._journal.note("effect", payment, step, effect)
        self._made[payment][step, key] = effect
        return effect

    def _send_answers(self) -> None:
        stalled = set().union(*self._stalls)
        calls, self.unanswered = self.unanswered, [c for c in self.unanswered if c[0] in stalled]
        for step, caller, answer in calls:
            if step not in stalled and not caller.is_closing():
                caller.write(answer.encode())


class Connection(asyncio.Protocol):
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._line = b""

    def connection_made(self, transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._line += data
        if self._line.endswith(b"\n"):
            line, self._line = self._line, b""
            self._provider.answer(line.decode(), self._transport)
