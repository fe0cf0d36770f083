"""One held connection, driven through psycopg's libpq layer.

psycopg's cursors ask the server to cancel a statement that is given up. Cancelling a commit that
waits for a standby makes it succeed unreplicated, so a session is closed instead.
"""

import asyncio
from collections.abc import Sequence

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult
from psycopg.rows import TupleRow

from semel_server.errors import StoreError
from semel_server.stores.base import TIMEOUT
from semel_server.stores.postgres.connect import describe

# lock_not_available, deadlock_detected and serialization_failure
_CONTENTION = (b"55P03", b"40P01", b"40001")


class ContentionError(StoreError):
    """The statement was rolled back because of another transaction. The session is sound."""


class Session:
    """Runs one statement at a time, in autocommit, with binary parameters and results."""

    def __init__(self, connection: psycopg.AsyncConnection[TupleRow]) -> None:
        self.closed = False
        self._connection = connection
        self._pq = connection.pgconn
        self._socket = self._pq.socket
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[PGresult] | None = None
        self._result: PGresult | None = None
        self._warning = ""
        connection.add_notice_handler(self._on_notice)
        # Read while idle too, to learn at once when the server goes away.
        self._loop.add_reader(self._socket, self._on_readable)

    async def run(self, sql: bytes, params: Sequence[bytes | None]) -> PGresult:
        """The statement's rows, once it has committed."""
        reply: asyncio.Future[PGresult] = self._loop.create_future()
        self._reply = reply
        timer = self._loop.call_later(TIMEOUT, self.close, f"no answer in {TIMEOUT:g} s")
        self._warning = ""
        try:
            self._pq.send_query_params(sql, params, None, [1] * len(params), 1)
            if self._pq.flush():
                self._loop.add_writer(self._socket, self._on_writable)
        except psycopg.Error as error:
            self.close(describe(error))
        try:
            result = await reply
        except asyncio.CancelledError:
            self.close()
            raise
        finally:
            timer.cancel()
        # A commit whose wait for a standby was cancelled reports only a warning.
        if result.status == pq.ExecStatus.TUPLES_OK and not self._warning:
            return result
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"connection lost"
        cause = f"Postgres: {self._warning or message.decode(errors='replace')}"
        if result.error_field(pq.DiagnosticField.SQLSTATE) in _CONTENTION:
            raise ContentionError(cause)
        self.close()  # it may have become a standby
        raise StoreError(cause)

    def close(self, cause: str = "connection closed") -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._pq.finish()
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(StoreError(f"Postgres: {cause}"))

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            self._warning = notice.message_primary or "warning"

    def _on_writable(self) -> None:
        try:
            if not self._pq.flush():
                self._loop.remove_writer(self._socket)
        except psycopg.Error as error:
            self.close(describe(error))

    def _on_readable(self) -> None:
        try:
            self._pq.consume_input()
            while not self._pq.is_busy():
                result = self._pq.get_result()
                if result is None:
                    self._deliver()
                    return
                self._result = result  # a failed commit follows the rows, and replaces them
        except psycopg.Error as error:
            self.close(describe(error))

    def _deliver(self) -> None:
        result, self._result = self._result, None
        if result is not None and self._reply is not None and not self._reply.done():
            self._reply.set_result(result)
            self._reply = None
