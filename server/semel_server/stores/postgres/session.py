"""One held connection, driven through psycopg's libpq layer.

psycopg's cursors ask the server to cancel a statement that is given up. Cancelling a commit that
waits for a standby makes it succeed unreplicated, so a session is closed instead.
"""

import asyncio
from collections.abc import Callable, Sequence

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from semel_server.core.errors import StoreError
from semel_server.core.timings import Timings
from semel_server.stores.base import ProofError
from semel_server.stores.postgres.connect import Connection, describe
from semel_server.stores.watchdog import Watchdog

_SUCCESSES = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)
_READ_COMMITTED = b"SET transaction_isolation = 'read committed'"


class ContentionError(StoreError):
    """The statement was rolled back because of another transaction. The session is sound."""


class IsolationError(StoreError):
    """The statement was rolled back because it ran above READ COMMITTED. The session is sound."""


class SilenceError(StoreError):
    """The server did not answer in time. The session is closed."""


class NoFunctionError(StoreError):
    """The database lacks the function that was called."""


# lock_not_available, deadlock_detected, serialization_failure, what a failed proof raises, and a
# Citus coordinator's connection_failure. None of them says anything against the session.
_SESSION_IS_SOUND: dict[bytes | None, type[StoreError]] = {
    b"55P03": ContentionError,
    b"40P01": ContentionError,
    b"40001": IsolationError,
    b"SM001": ProofError,
    b"08006": StoreError,
}


class Session:
    """Runs one statement at a time, in autocommit, with binary parameters and results."""

    def __init__(self, connection: Connection, host: int, timings: Timings) -> None:
        self._timings = timings
        self.host = host
        self.closed = False
        self._connection = connection
        self._pq = connection.pgconn
        self._socket = self._pq.socket
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[PGresult] | None = None
        self._result: PGresult | None = None
        self._warning = ""
        self._pipelined = False
        # The name of each statement that has been prepared.
        self._names: dict[bytes, bytes] = {}
        connection.add_notice_handler(self._on_notice)
        # Read while idle too, to learn at once when the server goes away.
        self._loop.add_reader(self._socket, self._on_readable)

    async def run(self, sql: bytes, params: Sequence[bytes | None], isolate: bool) -> PGresult:
        """The statement's rows, once it has committed.

        `isolate` forces READ COMMITTED, in the same round trip and with no setting that outlives
        the transaction. Once it has been passed, it holds for the rest of the session.
        """
        formats = [1] * len(params)
        if isolate or self._pipelined:
            return await self._round_trip(self._send_isolated, sql, params, formats)
        # Citus would go on sending a prepared call with no parameters to where its shard once was.
        if not (self._connection.direct and params):
            return await self._round_trip(self._pq.send_query_params, sql, params, None, formats, 1)
        if sql not in self._names:
            name = b"semel%d" % len(self._names)
            await self._round_trip(self._pq.send_prepare, name, sql)
            self._names[sql] = name
        send = self._pq.send_query_prepared
        return await self._round_trip(send, self._names[sql], params, formats, 1)

    def _send_isolated(
        self, sql: bytes, params: Sequence[bytes | None], formats: list[int]
    ) -> None:
        if not self._pipelined:
            self._pq.enter_pipeline_mode()
            self._pipelined = True
        self._pq.send_query_params(_READ_COMMITTED, None)
        self._pq.send_query_params(sql, params, None, formats, 1)
        self._pq.pipeline_sync()

    async def _round_trip(self, send: Callable[..., None], *arguments: object) -> PGresult:
        reply: asyncio.Future[PGresult] = self._loop.create_future()
        self._reply = reply
        timer = Watchdog(self._timings.store_call, self._give_up)
        self._warning = ""
        try:
            send(*arguments)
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
        if result.status in _SUCCESSES and not self._warning:
            return result
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"connection lost"
        cause = f"Postgres: {self._warning or message.decode(errors='replace')}"
        code = result.error_field(pq.DiagnosticField.SQLSTATE)
        if kind := _SESSION_IS_SOUND.get(code):
            raise kind(cause)
        # The server may have become a standby, unless it only passes on a Citus worker's error.
        if result.error_field(pq.DiagnosticField.SOURCE_FUNCTION) != b"ReportResultError":
            self.close()
        raise (NoFunctionError if code == b"42883" else StoreError)(cause)

    def close(self, cause: str = "connection closed", kind: type[StoreError] = StoreError) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._pq.finish()
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(kind(f"Postgres: {cause}"))

    def _give_up(self) -> None:
        self.close(f"no answer in {self._timings.store_call:g} s", SilenceError)

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # Its SQLSTATE is generic. Other warnings, as of wraparound, say nothing about this commit.
        text, source = notice.message_primary or "warning", notice.source_function
        # Citus passes on only a worker's words, which may be in any language. So there every
        # warning counts, unless it is known to be the one of wraparound.
        from_worker = source == "DefaultCitusNoticeReceiver" and "vacuum" not in text
        is_warning = notice.severity_nonlocalized == "WARNING"
        if source == "SyncRepWaitForLSN" or (from_worker and is_warning):
            self._warning = text

    def _on_writable(self) -> None:
        try:
            if not self._pq.flush():
                self._loop.remove_writer(self._socket)
        except psycopg.Error as error:
            self.close(describe(error))

    def _on_readable(self) -> None:
        try:
            self._pq.consume_input()
            # In a pipeline None ends each statement, and two in a row mean that nothing is due.
            ended = False
            while not self._pq.is_busy():
                result = self._pq.get_result()
                if result is None:
                    if not self._pipelined:
                        return self._deliver()
                    if ended:
                        return None
                elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                    return self._deliver()
                elif result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) == b"FATAL":
                    # Nothing follows, and uvloop reports a connection that was reset only once.
                    return self.close(result.get_error_message().partition("\n")[0])
                elif result.status != pq.ExecStatus.PIPELINE_ABORTED:
                    self._result = result  # a failed commit follows the rows, and replaces them
                ended = result is None
        except psycopg.Error as error:
            self.close(describe(error))

    def _deliver(self) -> None:
        result, self._result = self._result, None
        if result is not None and self._reply is not None and not self._reply.done():
            self._reply.set_result(result)
            self._reply = None
