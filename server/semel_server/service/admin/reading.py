"""Reads whole records from the store. The engine may answer from a copy, which has no history."""

from collections.abc import Iterable

from semel_server.core import codec, rules
from semel_server.core.commands import Command
from semel_server.engine.step import Outcome
from semel_server.service.routes import Route


async def rehearse(route: Route, commands: Iterable[Command]) -> list[Outcome]:
    """Decide each command as a dry run, against the stored record. Nothing is written."""
    outcomes: list[Outcome] = []
    for command in commands:
        link = route.shard_of(command.id).engine.link
        now, rows, _ = await link.read([command.id])
        row = rows.get(command.id)
        stored = codec.decode_record(command.id, row.body) if row else None
        if row and stored is None:
            outcomes.append(codec.why_unreadable(row.body))
        else:
            outcomes.append(rules.decide(stored, command, now, link.serving_since)[1])
    return outcomes
