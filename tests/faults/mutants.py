"""Servers with a safeguard taken out, which the checker must catch.

python -m tests.faults.mutants NAME serve ...
"""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from semel_server.__main__ import main
from semel_server.core import rules
from semel_server.core.commands import Abandon, Command, Finish, Renew
from semel_server.core.errors import StoreError
from semel_server.core.record import Record
from semel_server.stores.base import Write
from semel_server.stores.postgres import PostgresStore
from tests.support.losses import no_check_for_lost_writes

_decide = rules.decide
_write = PostgresStore.write

Written = tuple[int, set[bytes]]


def no_token_check() -> None:
    """Any token passes for the current one."""

    def decide(stored: Record | None, command: Command, *times: Any) -> rules.Decision:
        if stored and stored.token and isinstance(command, (Finish, Abandon, Renew)):
            command = replace(command, token=stored.token)
        return _decide(stored, command, *times)

    rules.decide = decide  # type: ignore[assignment]


def no_version_guard() -> None:
    """A write replaces whichever version the row has. The unique key still guards inserts."""

    async def write(store: PostgresStore, writes: Sequence[Write], *rest: Any) -> Written:
        rows = (await store.read([w.id for w in writes])).rows
        blind = [
            replace(w, expected=rows[w.id].version) if w.expected and w.id in rows else w
            for w in writes
        ]
        return await _write(store, blind, *rest)

    PostgresStore.write = write  # type: ignore[assignment]


def reply_before_commit() -> None:
    """An attempt's ending is confirmed if its guard holds, and sent to Postgres 0.5 s later."""
    # Or the server would notice the late commits itself, and stop before the checker could.
    no_check_for_lost_writes()
    commits: set[asyncio.Task[None]] = set()

    async def commit(store: PostgresStore, writes: Sequence[Write], *rest: Any) -> None:
        await asyncio.sleep(0.5)
        with suppress(StoreError):
            await _write(store, writes, *rest)

    async def write(store: PostgresStore, writes: Sequence[Write], *rest: Any) -> Written:
        now, rows, _ = await store.read([w.id for w in writes])
        endings = [w for w in writes if not w.open and w.id in rows]
        lost = {w.id for w in endings if w.expected != rows[w.id].version}
        if others := [w for w in writes if w.open or w.id not in rows]:
            now, refused = await _write(store, others, *rest)
            lost |= refused
        if endings:
            task = asyncio.create_task(commit(store, endings, *rest))
            commits.add(task)
            task.add_done_callback(commits.discard)
        return now, lost

    PostgresStore.write = write  # type: ignore[assignment]


MUTANTS: dict[str, Callable[[], None]] = {
    mutate.__name__: mutate
    for mutate in (no_token_check, no_version_guard, reply_before_commit, no_check_for_lost_writes)
}

if __name__ == "__main__":
    MUTANTS[sys.argv.pop(1)]()
    main()
