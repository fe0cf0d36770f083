"""The connections that the shards of one database share, and each shard's turns on them."""

import asyncio

import psycopg
from psycopg.pq.abc import PGresult

from semel_server.core.errors import StoreError
from semel_server.stores.postgres.connect import Hosts, ask, describe
from semel_server.stores.postgres.pool import Pool
from semel_server.stores.postgres.session import SilenceError

# How many statements a server has in flight on all of a database's shards, and on one of them.
CONNECTIONS = 8
_PER_SHARD = 2
# A statement that has used up this part of its time no longer counts towards CONNECTIONS.
_PATIENCE = 1 / 20
_STUCK_COMMITS = b"SELECT semel_stuck_commits()"
# The timeout ends the coordinator's wait for a worker, which closing the connection would not.
_PROBE = b"SET LOCAL statement_timeout = %d; SELECT count(*) FROM %b.semel_migrations"


class SharedPool:
    """Closes with the last of its shards."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.pool = Pool(hosts, keeps=CONNECTIONS)
        self.shards: set[ShardPool] = set()
        self.turns = asyncio.Semaphore(CONNECTIONS)
        # Opening a shard and probing one each take a connection of their own, one at a time.
        self.opening = asyncio.Lock()
        self.probing = asyncio.Lock()


class ShardPool:
    """What `Pool` is to a whole database, for one shard.

    A shard whose worker is frozen holds up the others only until its statements lose their turns.
    Once one has timed out, no more are sent until a probe gets through, because each would leave a
    backend of the coordinator waiting. They cannot be given a timeout there: Citus would cancel the
    worker's wait for its standby, and so make a commit visible that no standby has.
    """

    def __init__(self, shared: SharedPool, schema: str) -> None:
        shared.shards.add(self)
        self._shared = shared
        self._schema = schema.encode()
        self._timings = shared.hosts.timings
        self._turns = asyncio.Semaphore(_PER_SHARD)
        self._silent = self._is_probing = False
        self._commits_may_hang = True

    def close(self) -> None:
        self._shared.shards.discard(self)
        if not self._shared.shards:
            self._shared.pool.close()

    async def run(self, sql: bytes, *params: bytes | None) -> PGresult:
        async with self._turns:
            return await self._run(sql, *params)

    async def commit(self, sql: bytes, *params: bytes | None) -> PGresult:
        """As `Pool.commit`."""
        async with self._turns:
            if self._commits_may_hang:
                if (await self._run(_STUCK_COMMITS)).ntuples:
                    await self._shared.pool.search_for_new_primary()
                self._commits_may_hang = False
            return await self._run(sql, *params)

    async def _run(self, sql: bytes, *params: bytes | None) -> PGresult:
        if self._silent:
            await self._probe_in_turn()
        sql = sql.replace(b" semel_", b" %b.semel_" % self._schema)
        try:
            return await self.run_in_turn(sql, *params)
        except SilenceError:
            self._silent = self._commits_may_hang = True
            raise

    async def _probe_in_turn(self) -> None:
        """Raises StoreError unless the shard's node answers. It leaves no backend waiting."""
        if self._is_probing:
            raise StoreError("Postgres: the shard does not answer")
        self._is_probing = True
        try:
            async with self._shared.probing:
                await self._probe()
        finally:
            self._is_probing = False
        self._silent = False

    async def _probe(self) -> None:
        hosts, seconds = self._shared.hosts, self._timings.store_call
        # A new connection, since Citus cannot cancel a statement that a frozen worker has taken.
        try:
            connection = await hosts.connect()
        except StoreError:
            self._shared.pool.drop_idle()  # they lead to the same server
            raise
        try:
            await ask(connection.pgconn, _PROBE % (seconds * 500, self._schema), seconds)
        except psycopg.Error as error:
            raise StoreError(f"Postgres: the shard does not answer: {describe(error)}") from None
        finally:
            connection.pgconn.finish()

    async def run_in_turn(self, sql: bytes, *params: bytes | None) -> PGresult:
        """Runs the statement as it is, and whether or not the shard answers."""
        shared, has_turn = self._shared, True

        def end_turn() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                shared.turns.release()

        await shared.turns.acquire()
        patience = self._timings.store_call * _PATIENCE
        timer = asyncio.get_running_loop().call_later(patience, end_turn)
        try:
            return await shared.pool.run(sql, *params)
        finally:
            timer.cancel()
            end_turn()
