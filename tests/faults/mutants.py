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
from semel_server.core.commands import Abandon, Command, Correct, Finish, Renew
from semel_server.core.errors import StoreError
from semel_server.core.record import Record
from semel_server.service.kept_endings import KeptEndings
from semel_server.stores.base import Store, Write
from semel_server.stores.postgres import PostgresStore
from tests.support import losses

# Sets an attribute, as `setattr` does.
Patch = Callable[[object, str, object], None]
# Takes that, and the class of the store that the servers use.
Mutant = Callable[[Patch, Any], None]
Written = tuple[int, set[bytes]]


def no_token_check(patch: Patch, _: Any) -> None:
    """Any token passes for the current one."""
    real = rules.decide

    def decide(stored: Record | None, command: Command, *times: Any) -> rules.Decision:
        if stored and stored.token and isinstance(command, (Finish, Abandon, Renew)):
            command = replace(command, token=stored.token)
        return real(stored, command, *times)

    patch(rules, "decide", decide)


def no_version_guard(patch: Patch, store_type: Any) -> None:
    """A write replaces whichever version the row has. The unique key still guards inserts."""
    real = store_type.write

    async def write(store: Store, writes: Sequence[Write], *rest: Any) -> Written:
        rows = (await store.read([w.id for w in writes])).rows
        blind = [
            replace(w, expected=rows[w.id].version) if w.expected and w.id in rows else w
            for w in writes
        ]
        return await real(store, blind, *rest)

    patch(store_type, "write", write)


def reply_before_commit(patch: Patch, store_type: Any) -> None:
    """An attempt's ending is confirmed if its guard holds, and sent to the store 0.5 s later."""
    # Or the server would notice the late commits itself, and stop before the checker could.
    no_check_for_lost_writes(patch, store_type)
    real = store_type.write
    commits: set[asyncio.Task[None]] = set()

    async def commit(store: Store, writes: Sequence[Write], *rest: Any) -> None:
        await asyncio.sleep(0.5)
        with suppress(StoreError):
            await real(store, writes, *rest)

    async def write(store: Store, writes: Sequence[Write], *rest: Any) -> Written:
        now, rows, _ = await store.read([w.id for w in writes])
        endings = [w for w in writes if not w.open and w.id in rows]
        lost = {w.id for w in endings if w.expected != rows[w.id].version}
        if others := [w for w in writes if w.open or w.id not in rows]:
            now, refused = await real(store, others, *rest)
            lost |= refused
        if endings:
            task = asyncio.create_task(commit(store, endings, *rest))
            commits.add(task)
            task.add_done_callback(commits.discard)
        return now, lost

    patch(store_type, "write", write)


def no_check_for_lost_writes(patch: Patch, _: Any) -> None:
    losses.no_check_for_lost_writes(patch)


def kept_result_always_wins(patch: Patch, _: Any) -> None:
    """A result that the server kept through an outage replaces whichever the key has by then."""
    real_keep, real_decide = KeptEndings.keep, rules.decide
    kept: set[str] = set()

    def keep(endings: KeptEndings, command: Command | None) -> None:
        if isinstance(command, Finish):
            kept.add(command.token)
        real_keep(endings, command)

    def decide(stored: Record | None, command: Command, *times: Any) -> rules.Decision:
        late = isinstance(command, Finish) and command.token in kept
        if late and stored and stored.result and stored.token != command.token:
            named = command.id, command.policy, command.scope, command.key, command.actor
            command = Correct(*named, command.result, "kept")
        return real_decide(stored, command, *times)

    patch(KeptEndings, "keep", keep)
    patch(rules, "decide", decide)


MUTANTS: dict[str, Mutant] = {
    mutate.__name__: mutate
    for mutate in (
        no_token_check,
        no_version_guard,
        reply_before_commit,
        no_check_for_lost_writes,
        kept_result_always_wins,
    )
}

if __name__ == "__main__":
    MUTANTS[sys.argv.pop(1)](setattr, PostgresStore)
    main()
