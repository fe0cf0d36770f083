"""Pays as an SDK does: with one key for each payment, and retries with growing pauses."""

import asyncio
import math
import random
import time
from collections.abc import Callable

from tests.ledger.apps import App
from tests.ledger.timings import LEASE

HANG_UPS = 0.02
"""The share of first tries whose customer does not wait for the answer."""
TICK = 0.4
"""Customers send together, this many seconds apart. A busy process spends far less on a request
than one that wakes for it."""
GIVE_UP_AFTER = 180.0
TIMES_HELD = 3
"""A key that is found held this often, a lease apart, counts as held for good."""


class Customers:
    """The customers of one application."""

    def __init__(self, app: App, rate: float, seed: int) -> None:
        self.app = app
        self.started = 0
        self.served = False
        self._each_tick = math.ceil(rate * TICK)
        self._random = random.Random(f"{seed} {app.name}")
        self._phase = self._random.uniform(0, TICK)
        self._unanswered = 0
        self._note = app.world.journal.note
        self._ended: list[tuple[str, str]] = []

    async def pay_until(self, enough: Callable[[], bool]) -> None:
        """Returns once every payment that it began has ended."""
        async with asyncio.TaskGroup() as payments:
            while not enough():
                for _ in range(min(self._each_tick, self.app.room - self._unanswered)):
                    # Two accounts use each key, with the same body.
                    key, account = divmod(self.started, 2)
                    self.started += 1
                    self._unanswered += 1
                    payments.create_task(self._pay(f"{'ab'[account]}/{self.app.name}{key}"))
                await self._pause(0.01)

    async def close_ended(self) -> None:
        """Hands the payments that have ended to the checker, after the last of their effects."""
        ended, self._ended = self._ended, []
        if ended:
            await self.app.note_effects()
        for payment, ending in ended:
            self._note("closed", payment, detail=ending)
            self.app.world.provider.forget(payment)

    async def _pay(self, payment: str) -> None:
        self._note("opened", payment, detail=",".join(self.app.effects))
        answers = [await self._retry(payment, self._random.random() < HANG_UPS)]
        self._unanswered -= 1
        self.served = True
        # The first answer may have come from a process that then lost it, so everyone asks again.
        while answers[-1] != "gave_up" and not _is_settled(answers):
            await self._pause(LEASE if answers[-1] == "held" else self._random.uniform(0, LEASE))
            answers.append(await self._retry(payment, impatient=False))
        self._ended.append((payment, answers[-1]))

    async def _retry(self, payment: str, impatient: bool) -> str:
        deadline, pause = time.monotonic() + GIVE_UP_AFTER, 0.25
        while time.monotonic() < deadline:
            if (answer := await self.app.ask(payment, impatient)) != "again":
                return answer
            await self._pause(pause * self._random.uniform(0.5, 1))
            impatient, pause = False, min(pause * 2, LEASE)
        return "gave_up"

    async def _pause(self, seconds: float) -> None:
        """Sleeps for that long, and then until the next tick."""
        await asyncio.sleep(seconds + (self._phase - time.monotonic() - seconds) % TICK)


def _is_settled(answers: list[str]) -> bool:
    if answers[-1] == "held":
        return answers.count("held") >= TIMES_HELD
    return answers.count(answers[-1]) >= 2
