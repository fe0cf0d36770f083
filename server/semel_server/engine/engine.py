"""One store, and everything that works on it."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from semel_server.core.commands import Answer, Command, Redact, Verdict
from semel_server.core.errors import StoreError
from semel_server.core.limits import SECOND
from semel_server.core.observer import Observer
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.engine.committer import UNAVAILABLE, Committer
from semel_server.engine.copies import Copies
from semel_server.engine.reaper import reap_forever
from semel_server.engine.store_link import StoreLink
from semel_server.engine.submission import Outcome, Step, Submission
from semel_server.engine.waiters import Waiters
from semel_server.stores.redis.front import RedisFront


class Engine:
    """Takes a link that has been refreshed once, and works until it is closed."""

    def __init__(self, link: StoreLink, front: RedisFront | None, observer: Observer) -> None:
        self.link = link
        self.waiters = Waiters(link)
        self._front = front
        self._observer = observer
        self._redactions: dict[str, int] = {}
        self._copies = self.copies_for("")
        self._committer = Committer(link, self._copies, observer, self.waiters.wake)
        self._loops = BackgroundLoops(
            link.keep_watch, self.waiters.poll, partial(reap_forever, link, observer)
        )

    async def close(self) -> None:
        await self._committer.flush()
        await self._loops.stop()

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        """An outcome for each of one or more commands. Those on one key apply in order."""
        submission = Submission(len(commands))
        outcomes = submission.outcomes
        try:
            try:
                if self._copies is not None:
                    for position, answer in (await self._copies.answer(commands)).items():
                        submission.settle(position, answer)
            except asyncio.CancelledError:
                submission.done.cancel()
                raise
            finally:
                # Even for a caller that has gone: the commands may include a Complete.
                steps = [
                    Step(c, submission, i) for i, c in enumerate(commands) if i not in outcomes
                ]
                self._committer.submit(steps)
            await submission.done
        except asyncio.CancelledError:
            submission.abandon(partial(self._report_unheard, commands))
            raise
        return [outcomes[position] for position in range(len(commands))]

    def _report_unheard(self, commands: Sequence[Command], position: int, outcome: Outcome) -> None:
        if isinstance(outcome, Answer):
            self._observer.decided(commands[position], outcome)

    async def wait(self, command: Command, outcome: Outcome, seconds: float) -> Outcome:
        """Decide a command again whenever its key may have stopped being in progress."""
        deadline = time.monotonic() + seconds
        while isinstance(outcome, Answer) and outcome.pending_for and not self.waiters.released:
            left = deadline - time.monotonic()
            if left <= 0:
                break
            pause = min(left, outcome.pending_for / SECOND + 0.001)
            await self.waiters.park(command.id, outcome.version, pause)
            (outcome,) = await self.execute([command])
        return outcome

    async def redact(self, command: Redact) -> Outcome:
        """Erase a result, then void the namespace's older copies in every server's Redis."""
        (outcome,) = await self.execute([command])
        if isinstance(outcome, Answer) and outcome.verdict is Verdict.REDACTED:
            self.hear_of_redaction(command.policy.namespace, self.link.clock.now() + SECOND)
            try:
                await self.share_redactions()
            except StoreError:
                return UNAVAILABLE
        return outcome

    def copies_for(self, home: str) -> Copies | None:
        """The copies of this store's records, or of those that it holds for another region."""
        if self._front is None:
            return None
        identity = f"{self.link.instance}/{home}" if home else self.link.instance
        return Copies(self._front, identity, self.link.clock, self.redacted_until)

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
        return int(self.link.notes.get(_redaction_note(namespace), 0))


def _redaction_note(namespace: str) -> str:
    return f"redacted/{namespace}"
