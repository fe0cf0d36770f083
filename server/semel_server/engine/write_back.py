"""Writes the finished records that a store has lost back into it, from their copies in Redis."""

from typing import NamedTuple

from msgspec.structs import replace

from semel_server.core import codec, rules
from semel_server.core.errors import StoreError
from semel_server.core.limits import FOREVER
from semel_server.core.record import ID_BYTES, Action, Event, Record, Status
from semel_server.core.rules.standing import omitted
from semel_server.engine.decider import write_of
from semel_server.stores.base import INCARNATION, STANDING, Proof, Row, Write
from semel_server.stores.redis.front import RedisFront
from semel_server.trust.marks import CommitMarks
from semel_server.trust.notes import VOIDS, Finding, Lineage, Standing, voids_in
from semel_server.trust.observe import Lookout
from semel_server.trust.recovery import testimonies_about
from semel_server.trust.witness import latest_voids

# How often the rows of one batch are read again because they changed or were locked.
_TRIES = 50


class WrittenBack(NamedTuple):
    records: int
    # Of those, the ones whose copies were void. They are finished, with their results omitted.
    without_results: int


async def write_back(
    lookout: Lookout, front: RedisFront, finding: Finding, who: str
) -> WrittenBack:
    """It can be run again. Raises StoreError if the store or Redis fails."""
    return await _WriteBack(lookout, who).run(front, finding)


class _WriteBack:
    def __init__(self, lookout: Lookout, who: str) -> None:
        self._lookout = lookout
        self._store = lookout.store
        self._who = who
        self._marks = CommitMarks(lookout.machine.random_bytes)
        self._voids: dict[str, int] = {}
        self._records = self._without_results = 0

    async def run(self, front: RedisFront, finding: Finding) -> WrittenBack:
        testimonies = await testimonies_about(self._lookout, finding)
        _, notes = await self._store.notes()
        # A clone's copies have the same names, and are told apart by their branches.
        branches = {"", finding.branch, *Lineage.from_notes(notes).branches}.union(
            *[testimony.branches for testimony in testimonies]
        )
        self._voids = latest_voids(voids_in(notes), testimonies)

        async for values in front.walk(f"semel:{finding.identity}*".encode()):
            copies = {
                key[-ID_BYTES:]: copy
                for key, value in values.items()
                # A name with "/" holds another region's records.
                if b"/" not in key[:-ID_BYTES]
                and (copy := codec.decode_copy(key, value))
                and copy.branch in branches
            }
            await self._write(copies)
        return WrittenBack(self._records, self._without_results)

    async def _write(self, copies: dict[bytes, codec.Copy]) -> None:
        for _ in range(_TRIES):
            if not copies:
                return
            shown, notes = await self._store.notes()
            standing = Standing.from_notes(notes)
            now = shown + standing.clock.skew
            _, rows, cut = await self._store.read(sorted(copies))
            read = sorted(i for i in copies if not cut or i <= max(rows))
            writes = [w for i in read if (w := self._restored(i, copies[i], rows.get(i), now))]
            lost: set[bytes] = set()
            if writes:
                # They leave a mark like any other records, so that losing them again is noticed.
                mark = self._marks.next_mark(standing.generation, now)
                proof = Proof(notes[INCARNATION], notes.get(STANDING, ""), self._marks.held, mark)
                version = max(now, *[write.expected + 1 for write in writes])
                _, lost = await self._store.write(writes, version, FOREVER, proof)
                if len(lost) < len(writes):
                    self._marks.committed(proof)
            written = [copies[write.id] for write in writes if write.id not in lost]
            self._records += len(written)
            self._without_results += sum(map(self._is_void, written))
            copies = {i: copy for i, copy in copies.items() if i in lost or i not in read}
        raise StoreError("some rows stayed locked")

    def _is_void(self, copy: codec.Copy) -> bool:
        return copy.copied_at <= self._voids.get(VOIDS + copy.record.namespace, 0)

    def _restored(self, row_id: bytes, copy: codec.Copy, row: Row | None, now: int) -> Write | None:
        """The write that gives the store what the copy knows, if the store lacks that."""
        record = codec.record_in(copy)
        if record.result is None or now >= record.forget_at:
            return None
        stored = codec.decode_record(row_id, row.body) if row else None
        void = self._is_void(copy)
        if row and (stored is None or _outdates(stored, row, copy, void)):
            return None
        # A void copy may hold what was erased. It still shows that the key must not run again.
        if void:
            record = replace(record, result=omitted(record.result), message="")
        if stored:
            record = replace(record, scope=stored.scope, key=stored.key, history=stored.history)
        note = "written back from its copy in Redis"
        event = Event(now, Action.RESOLVED_WITH_RESULT, record.attempt, self._who, "recover", note)
        record = replace(record, history=(*record.history[: rules.MAX_HISTORY - 1], event))
        return write_of(row_id, row.version if row else 0, record)


def _outdates(stored: Record, row: Row, copy: codec.Copy, void: bool) -> bool:
    """Whether the store's record knows as much as the copy does."""
    if stored.created_at != copy.record.created_at:  # the key was forgotten, and used again
        return stored.created_at > copy.record.expires_at
    if stored.status is Status.FINISHED:
        return void or stored.result == copy.record.result or row.version > copy.copied_at
    return stored.status is Status.TOMBSTONE
