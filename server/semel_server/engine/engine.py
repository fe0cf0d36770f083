"""One store, and everything that works on it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from semel_server.core.commands import Answer, Command
from semel_server.core.observer import Observer
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.engine.committer import Committer
from semel_server.engine.copies import Copies
from semel_server.engine.reaper import reap_forever
from semel_server.engine.store_link import StoreLink
from semel_server.engine.submission import Outcome, Step
from semel_server.engine.waiters import Waiters
from semel_server.stores.redis.front import RedisFront
from semel_server.trust.notes import VOIDS

log = logging.getLogger(__name__)


class Engine:
    """Decides commands on one store, for the dispatcher and the admin service.

    It works until it is closed. Its store may be down from the start.
    """

    def __init__(self, link: StoreLink, front: RedisFront | None, observer: Observer) -> None:
        self.link = link
        self.waiters = Waiters(link)
        self._front = front
        self._redactions: dict[str, int] = {}
        self._copies = self.copies_for("")
        self._committer = Committer(link, self._copies, observer, self.waiters.changed)
        self._loops = BackgroundLoops(self.waiters.poll, partial(reap_forever, link, observer))

    async def close(self) -> None:
        await self._committer.flush()
        await self._loops.stop()

    async def submit(self, steps: list[Step]) -> None:
        """Hand over steps, which are settled one by one. Those on one key apply in order."""
        answers: dict[int, Answer] = {}
        try:
            if self._copies is not None:
                answers = await self._copies.answer([step.command for step in steps])
        except Exception:
            log.exception("copies_failed")
        finally:
            # Even if this task is cancelled: the commands may include a Complete.
            self._committer.submit([step for i, step in enumerate(steps) if i not in answers])
        for position, answer in answers.items():
            steps[position].settle(answer)

    async def execute(
        self, commands: Sequence[Command], wanted: Callable[[], bool] = lambda: True
    ) -> list[Outcome]:
        """As `submit`, but returns the outcomes together."""
        loop = asyncio.get_running_loop()
        futures: list[asyncio.Future[Outcome]] = [loop.create_future() for _ in commands]
        pairs = zip(commands, futures, strict=True)
        await self.submit([Step(command, partial(_set, f), wanted) for command, f in pairs])
        return [await future for future in futures]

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


def _set(future: asyncio.Future[Outcome], outcome: Outcome) -> None:
    if not future.cancelled():
        future.set_result(outcome)


def _redaction_note(namespace: str) -> str:
    return VOIDS + namespace
