"""The connections of one store."""

import math
import time

from psycopg.pq.abc import PGresult

from semel_server.core.errors import StoreError
from semel_server.stores.postgres.connect import Hosts
from semel_server.stores.postgres.session import IsolationError, Session, SilenceError

_STUCK_COMMITS = (
    b"SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE 'SELECT semel%'"
    b" AND query_start < clock_timestamp() - interval '1 second' LIMIT 1"
)
# In seconds.
_SEARCH_INTERVAL = 5.0


class Pool:
    """Holds one connection for each call that has overlapped, up to `keeps`.

    The engine bounds how many overlap. If shards share the pool, `keeps` is set.
    """

    def __init__(self, hosts: Hosts, keeps: float = math.inf) -> None:
        self._hosts = hosts
        self._keeps = keeps
        self._idle: list[Session] = []
        self._closed = False
        # Set by the first serialization failure, so that other databases pay nothing for it.
        self._isolate = False
        self._commits_may_hang = True
        self._next_search = 0.0

    def close(self) -> None:
        self._closed = True
        self.drop_idle()

    async def run(self, sql: bytes, *params: bytes | None) -> PGresult:
        session = self._take_idle() or await self._connect()
        doubts_server = True
        try:
            try:
                return await session.run(sql, params, self._isolate)
            except IsolationError:
                self._isolate = True
                if session.closed:
                    raise
                return await session.run(sql, params, True)
        except SilenceError:
            self._hosts.pass_over(session.host)
            self._commits_may_hang = True
            # One shard's silence may be its worker's, and the others need their connections.
            doubts_server = self._keeps == math.inf
            raise
        finally:
            if self._closed or len(self._idle) >= self._keeps:
                session.close()
            elif not session.closed:
                self._idle.append(session)
            elif doubts_server and session.host == self._hosts.current:
                self.drop_idle()  # they lead to the same server

    async def commit(self, sql: bytes, *params: bytes | None) -> PGresult:
        """Run a statement that writes, unless it could only join a queue of stuck commits.

        A backend that waits for a standby does not notice that its client has left. Unchecked,
        each timeout would leave one more behind, until Postgres had no connection for anybody.
        """
        if self._commits_may_hang:
            if (await self.run(_STUCK_COMMITS)).ntuples:
                await self.search_for_new_primary()
            self._commits_may_hang = False
        return await self.run(sql, *params)

    async def search_for_new_primary(self) -> None:
        """The missing standby may have been promoted. Raises StoreError if it has not."""
        stuck = self._hosts.current
        if len(self._hosts) > 1 and time.monotonic() > self._next_search:
            self._next_search = time.monotonic() + _SEARCH_INTERVAL
            self._hosts.pass_over(stuck)
            await (await self._hosts.connect()).close()
        if self._hosts.current == stuck:
            raise StoreError("Postgres: commits are waiting for a synchronous standby")

    async def _connect(self) -> Session:
        try:
            connection = await self._hosts.connect()
        except StoreError:
            # The server may only be out of connections, and one of ours may be free by now.
            if session := self._take_idle():
                return session
            raise
        return Session(connection, self._hosts.current, self._hosts.timings)

    def _take_idle(self) -> Session | None:
        while self._idle:
            session = self._idle.pop()
            if not session.closed and session.host == self._hosts.current:
                return session
            session.close()
        return None

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()
