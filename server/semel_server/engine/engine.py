"""One store, and everything that works on it."""

import asyncio
from collections.abc import Sequence
from functools import partial

from semel_server.core.commands import Answer
from semel_server.core.observer import Observer
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.engine.committer import Committer
from semel_server.engine.copies import Copies
from semel_server.engine.front_calls import FrontCalls
from semel_server.engine.reaper import reap_forever
from semel_server.engine.step import Settle, Step
from semel_server.engine.store_link import StoreLink
from semel_server.engine.waiters import Waiters, wake
from semel_server.trust.notes import VOIDS


class Engine:
    """Decides commands on one store, for the dispatcher and the admin service.

    It works until it is closed. Its store may be down from the start.
    """

    def __init__(self, link: StoreLink, front: FrontCalls | None, observer: Observer) -> None:
        self.link = link
        self.waiters = Waiters(link)
        self._front = front
        self._redactions: dict[str, int] = {}
        self._copies = self.copies_for("")
        self._committer = Committer(link, self._copies, observer, self.waiters.changed)
        self._loops = BackgroundLoops(self.waiters.poll, partial(reap_forever, link, observer))

    async def close(self) -> None:
        # Steps that wait for Redis go on to the committer, and its results go on to Redis.
        if self._front is not None:
            await self._front.flush()
        await self._committer.flush()
        if self._front is not None:
            await self._front.flush()
        await self._loops.stop()

    def submit(self, steps: Sequence[Step], settle: Settle) -> None:
        """Start deciding steps. Those on one key apply in order.

        `settle` is given each step once, in a later turn of the loop, as groups of them finish.
        """
        for step in steps:
            step.settle = settle
        then = partial(self._looked_up, steps)
        if self._copies is None or not self._copies.look_up([s.command for s in steps], then):
            self._committer.submit(steps)

    def _looked_up(self, steps: Sequence[Step], answers: dict[int, Answer]) -> None:
        if not answers:
            return self._committer.submit(steps)
        self._committer.submit([step for i, step in enumerate(steps) if i not in answers])
        for position, answer in answers.items():
            steps[position].outcome = answer
        steps[0].settle([steps[position] for position in answers])

    async def decide(self, steps: Sequence[Step]) -> None:
        """As `submit`, but returns once every step has its outcome."""
        done, left = asyncio.get_running_loop().create_future(), len(steps)

        def settle(decided: list[Step]) -> None:
            nonlocal left
            left -= len(decided)
            if not left:
                wake(done)

        if steps:
            self.submit(steps, settle)
            await done

    @property
    def has_front(self) -> bool:
        return self._front is not None

    def copies_for(self, home: str) -> Copies | None:
        """The copies of this store's records, or of those that it holds for another region."""
        if self._front is None:
            return None
        return Copies(self._front, self.link, home, self.redacted_until)

    def hear_of_redaction(self, namespace: str, until: int) -> None:
        """Void older copies for this server, whether or not its store can be reached."""
        self._redactions[namespace] = max(until, self._redactions.get(namespace, 0))

    async def share_redactions(self) -> None:
        """Void them for every server of the store."""
        for namespace, until in list(self._redactions.items()):
            while self._shared_redaction(namespace) < until:
                await self.link.put_note(_redaction_note(namespace), str(until))

    def redacted_until(self, namespace: str) -> int:
        """Copies made before this time may hold a result that has since been redacted."""
        return max(self._shared_redaction(namespace), self._redactions.get(namespace, 0))

    def _shared_redaction(self, namespace: str) -> int:
        return self.link.trust.voids.get(_redaction_note(namespace), 0)


def _redaction_note(namespace: str) -> str:
    return VOIDS + namespace
