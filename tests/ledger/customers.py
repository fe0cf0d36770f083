"""Pays as an SDK does: with one key for each payment, and retries with growing pauses."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable

from tests.ledger.apps import App
from tests.ledger.timings import LEASE

HANG_UPS = 0.02
"""The share of first tries whose customer does not wait for the answer."""
GIVE_UP_AFTER = 180.0
TIMES_HELD = 3
"""A key that is found held this often, a lease apart, counts as held for good."""


class Customers:
    """The customers of one application."""

    def __init__(self, app: App, rate: float, seed: int) -> None:
        self.app = app
        self.started = 0
        self.served = False
        self._rate = rate
        self._random = random.Random(f"{seed} {app.name}")
        self._room = asyncio.Semaphore(app.room)
        self._note = app.world.journal.note
        self._ended: list[tuple[str, str]] = []

    async def pay_until(self, enough: Callable[[], bool]) -> None:
        """Returns once every payment that it began has ended."""
        due = time.monotonic()
        async with asyncio.TaskGroup() as payments:
            for number in itertools.count():
                await self._room.acquire()
                # Time that an outage took is not made up for.
                due = max(due + 1 / self._rate, time.monotonic() - 0.2)
                await asyncio.sleep(due - time.monotonic())
                if enough():
                    return
                self.started += 1
                # Two accounts use each key, with the same body.
                payments.create_task(self._pay(f"{'ab'[number % 2]}/{self.app.name}{number // 2}"))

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
        try:
            answers = [await self._retry(payment, self._random.random() < HANG_UPS)]
        finally:
            self._room.release()
        self.served = True
        # The first answer may have come from a process that then lost it, so everyone asks again.
        while answers[-1] != "gave_up" and not _is_settled(answers):
            await asyncio.sleep(LEASE if answers[-1] == "held" else self._random.uniform(0, LEASE))
            answers.append(await self._retry(payment, impatient=False))
        self._ended.append((payment, answers[-1]))

    async def _retry(self, payment: str, impatient: bool) -> str:
        deadline, pause = time.monotonic() + GIVE_UP_AFTER, 0.25
        while time.monotonic() < deadline:
            if (answer := await self.app.ask(payment, impatient)) != "again":
                return answer
            await asyncio.sleep(pause * self._random.uniform(0.5, 1))
            impatient, pause = False, min(pause * 2, LEASE)
        return "gave_up"


def _is_settled(answers: list[str]) -> bool:
    if answers[-1] == "held":
        return answers.count("held") >= TIMES_HELD
    return answers.count(answers[-1]) >= 2
