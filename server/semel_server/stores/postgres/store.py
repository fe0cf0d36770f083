"""The store interface, as calls to the functions that the migrations define."""

import contextlib
import struct
import time
from collections.abc import Sequence
from typing import Protocol

from psycopg.pq.abc import PGresult

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.record import ID_BYTES
from semel_server.stores.base import PAGE_BYTES, Mark, Opened, Page, Proof, Row, Write
from semel_server.stores.postgres.connect import Hosts
from semel_server.stores.postgres.pool import Pool
from semel_server.stores.postgres.schema import migrate
from semel_server.stores.postgres.search import PostgresSearch
from semel_server.stores.postgres.session import ContentionError, NoFunctionError
from semel_server.stores.sieve import Found, Sieve

# After a locked row has stalled a write, writes pass over locked rows for this many seconds.
_SKIP_LOCKED_FOR = 2.0

_BOOL, _BYTEA, _INT8 = 16, 17, 20
_FALSE, _TRUE = b"\x00", b"\x01"
_NULL = (-1).to_bytes(4, signed=True)
_array_header = struct.Struct("!iiiii").pack
_int8 = struct.Struct("!q").pack
_sized_int8 = struct.Struct("!iq").pack
_ROOM = _int8(PAGE_BYTES)

_READ = b"SELECT * FROM semel_read($1, $2)"
_READ_IN = b"SELECT * FROM semel_read_in($1, $2, $3)"
_COMMIT = b"SELECT semel_commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)"
_COMMIT_ONE = b"SELECT semel_commit_one($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)"
_COMMIT_MARK = b"SELECT semel_commit_mark($1, $2, $3, $4, $5, $6)"
_NO_PROOF = (None,) * 6
_LATEST_MARKS = (
    b"SELECT writer, sequence, at FROM semel_marks WHERE at > 0 AND at < $1"
    b" ORDER BY at DESC LIMIT $2"
)
_ALL_NOTES = b"SELECT * FROM semel_read_notes() UNION ALL SELECT 'incarnation', %b"
_NOTES = _ALL_NOTES % b"convert_to(semel_incarnation(), 'UTF8')"
# For a database that has not been brought up to date, such as an old backup.
_WITHOUT_MARKS = "without marks"
_NOTES_WITHOUT_MARKS = _ALL_NOTES % f"'{_WITHOUT_MARKS}'".encode()


class Statements(Protocol):
    """Runs a store's statements: a `Pool`, or a shard's part of one."""

    async def run(self, sql: bytes, *params: bytes | None) -> PGresult: ...

    async def commit(self, sql: bytes, *params: bytes | None) -> PGresult: ...

    def close(self) -> None: ...


class PostgresStore:
    """The store for production. Each call but a search is one statement, and one round trip."""

    def __init__(
        self, hosts: Hosts, pool: Statements | None = None, search: PostgresSearch | None = None
    ) -> None:
        self._hosts = hosts
        self._pool = pool or Pool(hosts)
        self._search = search or PostgresSearch(hosts)
        self._skip_locked_until = 0.0
        self._has_marks = True
        self._expected = ""

    async def open(self) -> Opened:
        return Opened(created=await migrate(self._hosts))

    async def close(self) -> None:
        self._pool.close()

    def expect(self, incarnation: str) -> None:
        self._expected = incarnation

    async def read(self, ids: Sequence[bytes]) -> Page:
        params = _array(_BYTEA, ids), _ROOM
        if self._expected in ("", _WITHOUT_MARKS):
            return _page(await self._pool.run(_READ, *params))
        try:
            return _page(await self._pool.run(_READ_IN, *params, self._expected.encode()))
        except NoFunctionError:
            await self._migrate_backup()
            raise

    async def write(
        self, writes: Sequence[Write], version: int, deadline: int, proof: Proof | None = None
    ) -> tuple[int, set[bytes]]:
        skip_locked = time.monotonic() < self._skip_locked_until
        try:
            reply = await self._commit(proof, *_call(writes, version, deadline, skip_locked))
        except ContentionError:
            self._skip_locked_until = time.monotonic() + _SKIP_LOCKED_FOR
            reply = await self._commit(proof, *_call(writes, version, deadline, True))
        now = int.from_bytes(reply[:8])
        if len(reply) == 8 + ID_BYTES * len(writes):
            return now, set()
        written = (reply[at : at + ID_BYTES] for at in range(8, len(reply), ID_BYTES))
        return now, {write.id for write in writes}.difference(written)

    async def mark(self, proof: Proof) -> None:
        await self._commit(proof, _COMMIT_MARK)

    async def lacking(self, marks: Sequence[Mark]) -> list[Mark]:
        if not self._has_marks:
            return list(marks)
        writers = _int8_array([mark.writer for mark in marks])
        sequences = _int8_array([mark.sequence for mark in marks])
        result = await self._pool.run(b"SELECT semel_lacking($1, $2)", writers, sequences)
        return [marks[int.from_bytes(_value(result, row, 0)) - 1] for row in range(result.ntuples)]

    async def latest_marks(self, before: int, limit: int) -> list[Mark]:
        if not self._has_marks:
            return []
        result = await self._pool.run(_LATEST_MARKS, _int8(before), _int8(limit))
        return [
            Mark(*[int.from_bytes(_value(result, row, column)) for column in range(3)])
            for row in range(result.ntuples)
        ]

    async def forget_marks(self, below: int) -> None:
        await self._pool.commit(b"SELECT semel_forget_marks($1)", _int8(below))

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        sql = b"SELECT * FROM semel_scan($1, $2, $3, $4, $5)"
        only = _TRUE if open_only else _FALSE
        return _page(await self._pool.run(sql, after, before, _int8(limit), only, _ROOM))

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        return await self._search.search(after, before, limit, sieve)

    async def due(self, limit: int) -> Page:
        return _page(await self._pool.run(b"SELECT * FROM semel_due($1, $2)", _int8(limit), _ROOM))

    async def notes(self) -> tuple[int, dict[str, str]]:
        result = await self._read_notes()
        return int.from_bytes(_value(result, 0, 1)), {
            _value(result, row, 0).decode(): _value(result, row, 1).decode()
            for row in range(1, result.ntuples)
        }

    async def put_note(self, name: str, value: str, expected: str | None) -> bool:
        old = None if expected is None else expected.encode()
        sql = b"SELECT semel_put_note($1, $2, $3)"
        return (
            _value(await self._pool.commit(sql, name.encode(), value.encode(), old), 0, 0) == _TRUE
        )

    async def _read_notes(self) -> PGresult:
        try:
            result, self._has_marks = await self._pool.run(_NOTES), True
        except StoreError as error:
            if "semel_incarnation()" not in str(error):
                raise
            result, self._has_marks = await self._pool.run(_NOTES_WITHOUT_MARKS), False
        return result

    async def _commit(self, proof: Proof | None, sql: bytes, *params: bytes) -> bytes:
        try:
            return _value(await self._pool.commit(sql, *params, *_proof_params(proof)), 0, 0)
        except NoFunctionError:
            await self._migrate_backup()
            raise

    async def _migrate_backup(self) -> None:
        """A backup made by version 0.2 may be whole, and lack only the later functions."""
        await self._read_notes()  # this fails on an emptied database, which must stay empty
        if self._has_marks:
            with contextlib.suppress(ConfigError):
                await self.open()


def _proof_params(proof: Proof | None) -> tuple[bytes | None, ...]:
    if proof is None:
        return _NO_PROOF
    writer, sequence, at = proof.mark
    held = _int8_array([number for mark in proof.held for number in mark[:2]])
    texts = proof.incarnation.encode(), proof.standing.encode()
    return *texts, _int8(writer), _int8(sequence), _int8(at), held


def _call(
    writes: Sequence[Write], version: int, deadline: int, skip_locked: bool
) -> tuple[bytes, *tuple[bytes, ...]]:
    """The statement that makes a write, then its parameters."""
    first = writes[0]
    if len(writes) == 1 and first.body is not None and not skip_locked:
        return (
            _COMMIT_ONE,
            first.id,
            _int8(first.expected),
            first.body,
            _int8(first.reap_at),
            _TRUE if first.open else _FALSE,
            _int8(version),
            _int8(deadline),
        )
    return (
        _COMMIT,
        _array(_BYTEA, [write.id for write in writes]),
        _int8_array([write.expected for write in writes]),
        _array(_BYTEA, [write.body for write in writes]),
        _int8_array([write.reap_at for write in writes]),
        _array(_BOOL, [_TRUE if write.open else _FALSE for write in writes]),
        _int8(version),
        _int8(deadline),
        _TRUE if skip_locked else _FALSE,
    )


def _array(element_type: int, values: Sequence[bytes | None]) -> bytes:
    """A one-dimensional array in Postgres's binary format."""
    elements = [_NULL if value is None else len(value).to_bytes(4) + value for value in values]
    return _array_header(1, 1, element_type, len(values), 1) + b"".join(elements)


def _int8_array(numbers: Sequence[int]) -> bytes:
    elements = b"".join([_sized_int8(8, number) for number in numbers])
    return _array_header(1, 1, _INT8, len(numbers), 1) + elements


def _value(result: PGresult, row: int, column: int) -> bytes:
    return result.get_value(row, column) or b""


def _page(result: PGresult) -> Page:
    rows = {
        _value(result, row, 0): Row(int.from_bytes(_value(result, row, 1)), _value(result, row, 2))
        for row in range(1, result.ntuples)
    }
    size = sum([len(row.body) for row in rows.values()])
    return Page(int.from_bytes(_value(result, 0, 1)), rows, size > PAGE_BYTES)
