"""Reads whole records from the store. The engine may answer from a copy, which has no history."""

from collections.abc import Iterable

from semel_server.core import codec, rules
from semel_server.core.commands import Command
from semel_server.engine.step import Outcome
from semel_server.engine.store_link import StoreLink
from semel_server.service.reach import Reach, out_of_reach
from semel_server.service.routes import Route


async def rehearse(route: Route, commands: Iterable[Command]) -> list[Outcome]:
    """Decide each command as a dry run, against the stored record. Nothing is written."""
    outcomes: list[Outcome] = []
    reach = Reach(route)
    for command in commands:
        shard, outcome = route.shard_of(command.id), None
        if reach.includes(shard):
            with reach.trying(shard):
                outcome = await _rehearse(shard.engine.link, command)
        outcomes.append(out_of_reach(shard) if outcome is None else outcome)
    return outcomes


async def _rehearse(link: StoreLink, command: Command) -> Outcome:
    now, rows, _ = await link.read([command.id])
    row = rows.get(command.id)
    stored = codec.decode_record(command.id, row.body) if row else None
    if row and stored is None:
        return codec.why_unreadable(row.body)
    return rules.decide(stored, command, now, link.serving_since)[1]
