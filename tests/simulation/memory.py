"""A store and a Redis in memory. tests/stores holds them to the real ones' contract.

Each client makes its calls through a `reach`: a coroutine function that is given the work to do
at the far end, and that may delay it, lose it or lose its reply.
"""

import copy
from fnmatch import fnmatchcase

from semel_server.core.errors import StoreError
from semel_server.stores.base import (
    IDENTITY,
    INCARNATION,
    INSTANCE,
    PAGE_BYTES,
    STANDING,
    GoneError,
    Opened,
    OutageError,
    Page,
    ProofError,
    Row,
)
from semel_server.stores.sieve import found


class Database:
    """What a database holds. `clock` gives microseconds, and `draw` a new random name."""

    def __init__(self, clock, draw):
        self.clock = clock
        # By id: the row, when to reap it, and whether it is open.
        self.rows = {}
        self.notes = {}
        self.marks = {}
        # The simulator's own account of the commits that changed records.
        self.commits = []
        self.on_commit = lambda _: None
        self._draw = draw
        self.incarnation, self.instance = draw(), f".{draw()}"

    def restart(self):
        self.incarnation = self._draw()

    def copy(self, *, physical):
        """A standby or a snapshot if `physical`, and otherwise a dump."""
        other = copy.copy(self)
        other.rows, other.notes = dict(self.rows), dict(self.notes)
        other.marks, other.commits = dict(self.marks), list(self.commits)
        other.restart()
        other.instance = self.instance if physical else f".{self._draw()}"
        return other

    def create(self):
        created = not self.notes
        self.notes.setdefault(IDENTITY, self._draw() + self._draw())
        return Opened(created)

    def read_notes(self):
        if not self.notes:
            raise GoneError("it holds no store")
        return self.clock(), self.notes | {INCARNATION: self.incarnation, INSTANCE: self.instance}

    def put_note(self, name, value, expected):
        if self.notes.get(name) != expected:
            return False
        self.notes[name] = value
        return True

    def page(self, ids):
        rows, size = {}, 0
        for row_id in ids:
            if row_id in self.rows and size <= PAGE_BYTES:
                rows[row_id] = self.rows[row_id][0]
                size += len(rows[row_id].body)
        return Page(self.clock(), rows, size > PAGE_BYTES)

    def lacking(self, marks):
        held = self.marks
        return [m for m in marks if m.writer not in held or held[m.writer].sequence < m.sequence]

    def write(self, writes, version, deadline, proof):
        quoted = self.incarnation, self.notes.get(STANDING, "")
        if proof and ((proof.incarnation, proof.standing) != quoted or self.lacking(proof.held)):
            raise ProofError
        now, lost = self.clock(), set()
        for write in writes:
            old = self.rows.get(write.id)
            if now > deadline or write.expected != (old[0].version if old else 0):
                lost.add(write.id)
            elif write.body is None:
                del self.rows[write.id]
            else:
                self.rows[write.id] = Row(version, write.body), write.reap_at, write.open
        if proof and (len(lost) < len(writes) or not writes) and self.lacking([proof.mark]):
            self.marks[proof.mark.writer] = proof.mark
        if len(lost) < len(writes) and (not proof or proof.mark.at):
            self.on_commit(self)
        return now, lost


class MemoryStore:
    def __init__(self, reach):
        self._reach = reach
        # The incarnation. Empty until a server has first judged the store.
        self.expected = ""

    async def open(self):
        try:
            return await self._reach(Database.create)
        except StoreError as error:
            raise OutageError(f"store: {error}") from None

    async def close(self):
        pass

    def expect(self, incarnation):
        self.expected = incarnation

    def read(self, ids):
        expected = self.expected

        def read(db):
            if expected not in ("", db.incarnation):
                raise ProofError
            return db.page(ids)

        return self._reach(read)

    def write(self, writes, version, deadline, proof=None):
        return self._reach(lambda db: db.write(writes, version, deadline, proof))

    def mark(self, proof):
        return self._reach(lambda db: db.write([], 0, 0, proof))

    def lacking(self, marks):
        return self._reach(lambda db: db.lacking(marks))

    def latest_marks(self, before, limit):
        def latest(db):
            marks = [mark for mark in db.marks.values() if 0 < mark.at < before]
            return sorted(marks, key=lambda mark: -mark.at)[:limit]

        return self._reach(latest)

    def forget_marks(self, below):
        def forget(db):
            db.marks = {writer: mark for writer, mark in db.marks.items() if writer >= below}

        return self._reach(forget)

    def scan(self, after, before, limit, *, open_only):
        def scan(db):
            ids = [i for i, row in db.rows.items() if after < i < before and row[2] >= open_only]
            return db.page(sorted(ids)[:limit])

        return self._reach(scan)

    def search(self, after, before, limit, sieve):
        def search(db):
            ids = sorted(i for i in db.rows if after < i < before)
            return found([i for i in ids if sieve.passes(db.rows[i][0].body)][:limit], limit, None)

        return self._reach(search)

    def due(self, limit):
        def due(db):
            now = db.clock()
            overdue = sorted([(row[1], i) for i, row in db.rows.items() if row[1] <= now])
            return db.page([row_id for _, row_id in overdue[:limit]])

        return self._reach(due)

    def notes(self):
        return self._reach(Database.read_notes)

    def put_note(self, name, value, expected):
        return self._reach(lambda db: db.put_note(name, value, expected))


def directly(held):
    """A `reach` with no network in between."""

    async def reach(work):
        return work(held)

    return reach


def store_of(database):
    return MemoryStore(directly(database))


class Cache:
    """What Redis holds. `clock` gives seconds."""

    def __init__(self, clock):
        self.clock = clock
        # By key: the value, and when it expires.
        self.values = {}

    def get(self, keys):
        now, values = self.clock(), self.values
        return [values[k][0] if k in values and values[k][1] > now else b"" for k in keys]

    def put(self, entries):
        for entry in entries:
            if entry.overwrite or not self.get([entry.key])[0]:
                self.values[entry.key] = entry.value, self.clock() + entry.lifetime_ms / 1000
        return True


class MemoryFront:
    """`is_up` says whether Redis is worth asking."""

    def __init__(self, reach, is_up=lambda: True):
        self._reach = reach
        self._is_up = is_up

    @property
    def up(self):
        return self._is_up()

    async def get(self, keys):
        values, size = await self.recall(keys) or [b""] * len(keys), 0
        for i, value in enumerate(values):
            values[i], size = value if size <= PAGE_BYTES else b"", size + len(value)
        return values

    async def put(self, entries):
        await self.remember(entries)

    async def recall(self, keys):
        try:
            return await self._reach(lambda cache: cache.get(keys))
        except StoreError:
            return None

    async def remember(self, entries):
        try:
            return await self._reach(lambda cache: cache.put(entries))
        except StoreError:
            return False

    async def walk(self, pattern):
        keys = await self._reach(lambda cache: [k for k in cache.values if fnmatchcase(k, pattern)])
        values = await self._reach(lambda cache: cache.get(keys))
        yield {key: value for key, value in zip(keys, values, strict=True) if value}
