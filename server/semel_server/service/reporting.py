"""The one place where an operation's outcome is reported to telemetry."""

import asyncio
from collections.abc import Awaitable

from semel_server.core.commands import Answer, Command
from semel_server.core.errors import Refusal
from semel_server.core.observer import Observer
from semel_server.engine.submission import Outcome
from semel_server.service.call import Call

_unfinished: set[asyncio.Task[Outcome]] = set()


def report(
    observer: Observer, command: Command | None, outcome: object, home: str | None = None
) -> None:
    """Call this once for each operation, whether or not its caller is there to hear."""
    if isinstance(outcome, Refusal):
        observer.refused(outcome, command)
    elif command is not None:
        if isinstance(outcome, Answer):
            observer.decided(command, outcome)
        else:
            observer.forwarded(command, home or "")


async def carry_out(
    observer: Observer, call: Call, command: Command, deciding: Awaitable[Outcome]
) -> Outcome:
    """Decide an operator's command and report it. Its caller's leaving stops neither."""

    async def decide() -> Outcome:
        outcome = await deciding
        report(observer, command, outcome)
        call.command, call.outcomes = command, [outcome]
        return outcome

    task = asyncio.create_task(decide())
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    return await asyncio.shield(task)
