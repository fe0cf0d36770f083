"""Pays as an SDK does: with one key for each payment, and retries with growing pauses."""

import asyncio
import math
import random
import time
from collections.abc import Callable

from tests.ledger.apps import App
from tests.ledger.timings import LEASE, TIMEOUT

HANG_UPS = 0.02
"""The share of first tries whose customer does not wait for the answer."""
TICK = 0.4
"""Customers send together, this many seconds apart. A busy process spends far less on a request
than one that wakes for it."""
GIVE_UP_AFTER = 180.0
TIMES_HELD = 3
"""A key that is promptly found held this often in a row, a lease apart, is held for good."""
MOST_ANSWERS = 20


class Customers:
    """The customers of one application."""

    def __init__(self, app: App, rate: float, seed: int) -> None:
        self.app = app
        self.started = 0
        self.served = False
        self._each_tick = math.ceil(rate * TICK)
        self._random = random.Random(f"{seed} {app.name}")
        self._phase = self._random.uniform(0, TICK)
        self._waiting = 0
        self._note = app.world.journal.note
        self._ended: list[tuple[str, str]] = []

    async def pay_until(self, enough: Callable[[], bool]) -> None:
        """Returns once every payment that it began has ended."""
        async with asyncio.TaskGroup() as payments:
            while not enough():
                for _ in range(min(self._each_tick, self.app.room - self._waiting)):
                    # Two accounts use each key, with the same body.
                    key, account = divmod(self.started, 2)
                    self.started += 1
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
        answers: list[str] = []
        times_held = 0
        # The first answer may have come from a process that then lost it, so everyone asks again.
        for _ in range(MOST_ANSWERS):
            asked = time.monotonic()
            impatient = not answers and self._random.random() < HANG_UPS
            answers.append(answer := await self._retry(payment, impatient))
            self.served = True
            # While Semel is slow, a process that knows better may not have got through to it.
            prompt = time.monotonic() - asked < TIMEOUT
            times_held = times_held * prompt + 1 if answer == "held" else 0
            if answer == "gave_up" or times_held == TIMES_HELD:
                break
            if answer != "held" and answers.count(answer) == 2:
                break
            await self._pause(LEASE if answer == "held" else self._random.uniform(0, LEASE))
        self._ended.append((payment, answers[-1]))

    async def _retry(self, payment: str, impatient: bool) -> str:
        deadline, pause = time.monotonic() + GIVE_UP_AFTER, 0.25
        self._waiting += 1
        try:
            while time.monotonic() < deadline:
                if (answer := await self.app.ask(payment, impatient)) != "again":
                    return answer
                await self._pause(pause * self._random.uniform(0.5, 1))
                impatient, pause = False, min(pause * 2, LEASE)
            return "gave_up"
        finally:
            self._waiting -= 1

    async def _pause(self, seconds: float) -> None:
        """Sleeps for that long, and then until the next tick."""
        await asyncio.sleep(seconds + (self._phase - time.monotonic() - seconds) % TICK)


class CustomersWhoAskOnce(Customers):
    """They never retry, so the audit judges their payments, and the checker does not."""

    async def _pay(self, payment: str) -> None:
        self._note("opened", payment, detail=",".join(self.app.effects))
        self._waiting += 1
        await self.app.ask_once(payment, self._random.random() < HANG_UPS)
        self._waiting -= 1
        self.served = True
