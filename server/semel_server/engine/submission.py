"""The commands of one call, on their way through the engine."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from semel_server.core.commands import Answer, Command, Verdict
from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import BATCH_BYTES

Outcome = Answer | Refusal

REPLY_TOO_LARGE = Refusal(
    Reason.REPLY_TOO_LARGE, "the response would pass 4 MiB; send this operation again"
)


class Submission:
    """Collects outcomes by position. `done` is cancelled if the caller goes away."""

    __slots__ = ("_missing", "_report", "_room", "done", "outcomes")

    def __init__(self, size: int) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._missing = size
        self._room = BATCH_BYTES
        self._report: Callable[[int, Outcome], None] | None = None

    def abandon(self, report: Callable[[int, Outcome], None]) -> None:
        """The caller has gone. Every outcome, past or to come, goes to `report` instead."""
        self.done.cancel()
        self._report = report
        for position, outcome in self.outcomes.items():
            report(position, outcome)

    def settle(self, position: int, outcome: Outcome) -> None:
        if isinstance(outcome, Answer) and outcome.record and outcome.record.result:
            outcome = self._bound(outcome, outcome.record.result.size)
        self.outcomes[position] = outcome
        self._missing -= 1
        if self._report is not None:
            self._report(position, outcome)
        if not self._missing and not self.done.done():
            self.done.set_result(None)

    def _bound(self, answer: Answer, size: int) -> Outcome:
        """Let go at once of results that cannot fit in the response."""
        if answer.verdict in (Verdict.HIT, Verdict.LOOKUP):
            if size > self._room:
                return REPLY_TOO_LARGE
            self._room -= size
        return answer


class Step(Struct, gc=False):
    command: Command
    submission: Submission
    position: int
