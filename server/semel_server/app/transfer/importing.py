"""Adds the rows of an export to a store. It never changes a row that is there."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from semel_server.app.transfer import lines
from semel_server.app.transfer.closing import IMPORTING, change_reason, set_closed, why_closed
from semel_server.app.transfer.rows import TransferError, pages, write_of
from semel_server.core import codec
from semel_server.core.limits import FOREVER, MIB
from semel_server.core.record import ID_BYTES
from semel_server.service.regions.moves import notes_for_new_identity
from semel_server.stores.base import IDENTITY, INCARNATION, STANDING, Proof, Store, Write
from semel_server.stores.sealed import Keyring
from semel_server.stores.sealed.keyring import key_id_of
from semel_server.stores.shards import shard_of
from semel_server.trust.notes import VOIDS, SharedClock, Standing
from semel_server.trust.recovery import set_note

# Far more than the largest record takes, or the commit marks of every shard.
_LINE_BYTES = 64 * MIB
# Rows come in the order of their ids, so each commit rewrites index pages all over the index of
# deadlines. Large commits share those pages.
BATCH_ROWS = 5000
_BATCH_BYTES = 4 * MIB
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# A row can be neither written nor read while another transaction holds it.
_TRIES = 50
_PAUSE = 0.1


class Export(NamedTuple):
    """A file of which the first line has been read."""

    first: lines.First
    # The other lines, each with its number, and the first one's number.
    rest: Iterator[tuple[int, lines.First | lines.Line | lines.Last]]
    number: int

    @classmethod
    def of(cls, file: IO[bytes]) -> "Export":
        parsed = _parse(file)
        number, first = next(parsed, (1, None))
        if not isinstance(first, lines.First):
            raise TransferError(f"line {number} is not the first line of an export")
        if first.format != lines.FORMAT:
            raise TransferError(f"the export has format {first.format}, from a later release")
        return cls(first, parsed, number)


class Importer:
    """One run of `semel import`, into one store or a namespace's shards.

    `sealed` must have wrapped each with the same keyring.
    `conflict` is told the number and id of each line whose key has another record in the store.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        keyring: Keyring,
        progress: Callable[[int, int], None],
        conflict: Callable[[int, bytes], None],
    ) -> None:
        self.added = self.present = self.conflicts = 0
        # Servers are kept off these, because they do not hold the whole export.
        self.closed: list[Store] = []
        self._stores = stores
        # The store that the batch is for. An export has its rows in id order, so shard by shard.
        self._store = stores[0]
        self._keyring = keyring
        self._progress = progress
        self._conflict = conflict
        # By id, the line's number and the write.
        self._batch: dict[bytes, tuple[int, Write]] = {}
        self._batch_bytes = 0
        self._now = 0

    async def run(self, export: Export, *, as_new_store: bool = False) -> None:
        """Import the rest of the file.

        A store that was empty becomes the exported one, unless it is to be a new store.
        """
        first, parsed, number = export
        for store in self._stores:
            await self._close_if_empty(store)
        for count, (number, line) in enumerate(parsed):
            if not isinstance(line, lines.Line):
                await self._flush()
                _check_end(number, line, count, next(parsed, None))
                break
            write = self._write_of(number, line)
            store = self._stores[shard_of(write.id, len(self._stores))]
            if write.id in self._batch or self._is_full() or store is not self._store:
                await self._flush()
                self._store = store
                self._progress(count, first.about)
            self._batch[write.id] = number, write
            self._batch_bytes += len(line.body)
        else:
            raise TransferError(f"the export was cut short after line {number}")
        if not self.conflicts:
            await self._finish(first, as_new_store)

    async def _close_if_empty(self, store: Store) -> None:
        """Close an empty store to servers until the import ends. A store in use stays open."""
        self._now = (await store.notes())[0]
        closed = await why_closed(store)
        if closed not in ("", IMPORTING):
            raise TransferError(f"{closed}, and its records may be stale; import into a new store")
        if closed or await anext(pages(store), None) is None:
            await set_closed(store, IMPORTING)
            self.closed.append(store)

    async def _finish(self, first: lines.First, as_new_store: bool) -> None:
        # A namespace's shards are whole stores, but its one store may hold others too.
        sources = first.sources if len(first.sources) > 1 else []
        if first.identity:
            sources = [lines.Source(first.identity, first.marks, first.notes)]
        if len(sources) == len(self._stores) and not as_new_store:
            for store, source in zip(self._stores, sources, strict=True):
                if store in self.closed:
                    await _take_identity(store, source)
        # Other regions learn from this note which of their copies are void.
        voids = VOIDS + first.namespace
        until = max([int(source.notes.get(voids, 0)) for source in first.sources], default=0)
        if until > int((await self._stores[0].notes())[1].get(voids, 0)):
            await set_note(self._stores[0], voids, str(until))
        while self.closed:
            store = self.closed.pop()
            if not await change_reason(store, IMPORTING, ""):
                raise TransferError(await why_closed(store))

    def _is_full(self) -> bool:
        return len(self._batch) >= BATCH_ROWS or self._batch_bytes >= _BATCH_BYTES

    def _write_of(self, number: int, line: lines.Line) -> Write:
        try:
            record_id = bytes.fromhex(line.id)
        except ValueError:
            record_id = b""
        body = line.body
        record = codec.decode_record(record_id, body)
        if len(record_id) != ID_BYTES or line != lines.line_of(record_id, body, record):
            raise TransferError(f"line {number} is damaged: it does not agree with its checksum")
        if body.startswith(codec.SEALED):
            body = self._keyring.open(record_id, body)
            if body.startswith(codec.SEALED):
                raise TransferError(
                    f"line {number} is sealed with the key whose id is {key_id_of(body)}, which is"
                    " not among encryption_keys"
                )
            record = codec.decode_record(record_id, body)
        return write_of(record_id, 0, body, record)

    async def _flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, {}, 0
        for tries in range(_TRIES):
            if not batch:
                return
            await asyncio.sleep(tries and _PAUSE)
            writes = [batch[record_id][1] for record_id in sorted(batch)]
            self._now, lost = await self._store.write(writes, self._now, FOREVER)
            self.added += len(writes) - len(lost)
            batch = {record_id: batch[record_id] for record_id in sorted(lost)}
            while batch and (rows := (await self._store.read(list(batch))).rows):
                for record_id, row in rows.items():
                    self._compare(*batch.pop(record_id), row.body)
        if batch:
            raise TransferError(f"line {min(batch.values())[0]}: its row stayed locked")

    def _compare(self, number: int, write: Write, stored: bytes) -> None:
        if stored == write.body:
            self.present += 1
        else:
            self.conflicts += 1
            self._conflict(number, write.id)


async def _take_identity(store: Store, source: lines.Source) -> None:
    """Give the store the exported store's identity, commit marks and notes.

    Servers and the witness then judge the store as they would a restored backup.
    """
    _, notes = await store.notes()
    incarnation, quoted = notes[INCARNATION], notes.get(STANDING, "")
    for mark in await store.lacking(source.marks) if source.marks else ():
        await store.mark(Proof(incarnation, quoted, [], mark))
    # Servers that already run on the empty store go on with it, under its new identity.
    own = Standing.from_notes(notes).cloned_from
    former = own if notes[IDENTITY] == source.identity else notes[IDENTITY]
    exported = Standing.from_notes(source.notes)
    # The exported skew was for another database's clock.
    standing = replace(exported, settled="", cloned_from=former, clock=SharedClock())
    taken = source.notes | {STANDING: standing.as_note(source.notes), IDENTITY: source.identity}
    for name, value in (notes_for_new_identity(notes, former, source.identity) | taken).items():
        await set_note(store, name, value)


def _parse(file: IO[bytes]) -> Iterator[tuple[int, lines.First | lines.Line | lines.Last]]:
    for number, text in enumerate(iter(partial(file.readline, _LINE_BYTES), b""), 1):
        if not text.isspace():
            try:
                yield number, lines.decode_line(text.removeprefix(_BYTE_ORDER_MARK))
            except (DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise TransferError(f"line {number} is damaged: {error}") from None


def _check_end(number: int, line: object, count: int, following: object) -> None:
    if not isinstance(line, lines.Last) or following is not None:
        raise TransferError(f"line {number} is out of place; import one export at a time")
    if line.records != count:
        raise TransferError(
            f"line {number} says that the export has {line.records:,} records, but {count:,} came"
        )
