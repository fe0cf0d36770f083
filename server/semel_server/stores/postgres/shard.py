"""One shard: a whole store in a schema of its own, which Citus may keep on any of its workers."""

import contextlib

from psycopg.pq.abc import PGresult

from semel_server.core.errors import StoreError
from semel_server.stores.base import Opened, ProofError
from semel_server.stores.postgres.schema import migrate, opening_error
from semel_server.stores.postgres.search import PostgresSearch
from semel_server.stores.postgres.shard_pool import ShardPool, SharedPool
from semel_server.stores.postgres.store import PostgresStore

_NOTES = b"SELECT * FROM semel_read_notes()"
_EXISTS = b"SELECT FROM pg_tables WHERE schemaname::text = $1 AND tablename = 'semel_migrations'"


class PostgresShard(PostgresStore):
    _pool: ShardPool

    def __init__(self, shared: SharedPool, schema: str) -> None:
        self._shared, self._schema = shared, schema
        search = PostgresSearch(shared.hosts, f"{schema}.semel_records")
        super().__init__(shared.hosts, ShardPool(shared, schema), search)

    async def open(self) -> Opened:
        # Shards open in turns, so one that is down must fail before it takes its turn.
        try:
            if (await self._pool.run_in_turn(_EXISTS, self._schema.encode())).ntuples:
                await self._pool.run(b"SELECT FROM semel_migrations")
        except StoreError as error:
            raise opening_error(error) from None
        async with self._shared.opening:
            return Opened(created=await migrate(self._hosts, self._schema))

    async def distribute(self) -> None:
        """If the database has Citus, give it a shard that was made without. It copies every row."""
        await migrate(self._hosts, self._schema, distributes=True)

    async def _read_notes(self) -> PGresult:
        with contextlib.suppress(ProofError):  # the shard has just moved
            return await self._pool.run(_NOTES)
        return await self._pool.run(_NOTES)
