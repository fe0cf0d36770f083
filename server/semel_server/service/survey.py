"""Reading many records for operators, slowly enough that callers do not notice."""

import asyncio
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from semel_server.core import codec, rules
from semel_server.core.limits import MIB
from semel_server.core.record import ID_BYTES, Action, Record, Status, namespace_prefix
from semel_server.engine.store_link import StoreLink
from semel_server.service.reach import Reach
from semel_server.service.routes import Route, Shard
from semel_server.stores.base import Page
from semel_server.stores.shards import digests_of
from semel_server.stores.sieve import Sieve

T = TypeVar("T")
Kind = TypeVar("Kind", bound=Hashable)

# The parts of a record's id that logs show: the key's hash, and enough to tell its scopes apart.
KEY_HASH = slice(4, 12)
RECORD_HASH = slice(12, 16)

ROWS_PER_READ = 250
IDS_PER_SEARCH = 2000
# A search that has taken this long gives its caller a page, even an empty one.
SEARCH_SECONDS = 1.0
# Scans rest for this many times as long as their reads take.
REST = 3
# They may put off this many seconds of rest, so that a person's short scan is not slowed.
REST_OWED = 2.0
CENSUS_ROWS = 50_000
CENSUS_BYTES = 64 * MIB
# The index of open records keeps dead entries until a vacuum, and a limit on rows does not bound
# the walk over those. Reading a namespace in slices does. The slices also spread out a sample.
SLICES = 16

OPEN_STATES = ("in_progress", "in_doubt", "held")


class IdRange(NamedTuple):
    """The ids strictly between two bounds."""

    after: bytes
    before: bytes

    @classmethod
    def under(cls, prefix: bytes) -> "IdRange":
        return cls(prefix, prefix + b"\xff" * ID_BYTES)


def slices(namespace: str) -> list[IdRange]:
    prefix, width = namespace_prefix(namespace), 256 // SLICES
    return [
        IdRange(prefix + bytes([low]), IdRange.under(prefix + bytes([low + width - 1])).before)
        for low in range(0, 256, width)
    ]


def by_shard(route: Route, spans: list[IdRange]) -> list[tuple[Shard, IdRange]]:
    """Cut a namespace's spans where its shards meet. Each part comes with its shard."""
    prefix, parts = namespace_prefix(route.policy.namespace), []
    for number, shard in enumerate(route.shards):
        digests = digests_of(number, len(route.shards))
        first, last = (prefix + digests[end].to_bytes(4) for end in (0, -1))
        for span in spans:
            part = IdRange(max(span.after, first), min(span.before, IdRange.under(last).before))
            # No id lies between the greatest one and a longer bound that starts with it.
            if part.after < part.before[:ID_BYTES]:
                parts.append((shard, part))
    return parts


class Chunk(NamedTuple):
    now: int
    # By id, in order, as time has left them. None stands for a corrupt row.
    records: dict[bytes, Record | None]
    # What was read, forgotten rows included.
    rows: int
    size: int
    # Where to go on, or None if the span has ended.
    last: bytes | None
    # A search has gone on for long enough that its caller should be answered.
    overdue: bool = False


class _Pace:
    """Lets calls to the store take turns, and rests between them."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._rested_at = 0.0

    async def run(self, link: StoreLink, work: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            await asyncio.sleep(self._rested_at - REST_OWED - link.machine.monotonic())
            started = link.machine.monotonic()
            task = asyncio.ensure_future(work())
            try:
                outcome = await asyncio.shield(task)
            except asyncio.CancelledError:
                # Cancelling it would close connections that callers need.
                await asyncio.wait([task])
                raise
            took = link.machine.monotonic() - started
            self._rested_at = max(self._rested_at, started) + took + min(REST * took, 1.0)
        return outcome


class Scanner:
    """Runs one read and one search at a time for the whole server. Long scans take turns."""

    def __init__(self) -> None:
        self._reads = _Pace()
        # A search may take seconds, so reads do not wait for it.
        self._searches = _Pace()

    async def read(
        self, link: StoreLink, namespace: str, span: IdRange, *, open_only: bool
    ) -> Chunk:
        async def read() -> Chunk:
            page = await link.scan(*span, ROWS_PER_READ, open_only=open_only)
            more = page.cut or len(page.rows) == ROWS_PER_READ
            return _decoded(page, namespace, max(page.rows) if more else None)

        return await self._reads.run(link, read)

    async def walk(
        self, reach: Reach, spans: list[IdRange], *, open_only: bool, accounts: Collection[str] = ()
    ) -> AsyncIterator[Chunk]:
        """The records in adjoining spans. Those of other `accounts` may be left out, unread."""
        route, namespace = reach.route, reach.route.policy.namespace
        # Open records are few, and have an index.
        if accounts and spans and not open_only:
            sieve = Sieve(namespace, tuple(accounts))
            parts = by_shard(route, [IdRange(spans[0].after, spans[-1].before)])
            stop_at = route.links[0].machine.monotonic() + SEARCH_SECONDS
            for number, (shard, span) in enumerate(parts, 1):
                if not reach.includes(shard):
                    continue
                with reach.trying(shard):
                    async for chunk in self._search(shard.engine.link, sieve, span, stop_at):
                        # A page may end between two shards.
                        more = chunk.last is None and number < len(parts)
                        yield chunk._replace(last=span.before[:ID_BYTES]) if more else chunk
            return
        for shard, span in by_shard(route, spans):
            after: bytes | None = span.after
            with reach.trying(shard):
                while after is not None and reach.includes(shard):
                    rest = IdRange(after, span.before)
                    chunk = await self.read(shard.engine.link, namespace, rest, open_only=open_only)
                    yield chunk
                    after = chunk.last

    async def _search(
        self, link: StoreLink, sieve: Sieve, span: IdRange, stop_at: float
    ) -> AsyncIterator[Chunk]:
        async def read(ids: list[bytes]) -> Chunk:
            page = await link.read(ids)
            return _decoded(page, sieve.namespace, max(page.rows) if page.cut else ids[-1])

        after: bytes | None = span.after
        while after is not None:
            search = partial(link.search, after, span.before, IDS_PER_SEARCH, sieve)
            unread, after = await self._searches.run(link, search)
            chunk = Chunk(link.now(), {}, 0, 0, None)
            while unread:
                chunk = await self._reads.run(link, partial(read, unread[:ROWS_PER_READ]))
                if unread := unread[bisect_right(unread, chunk.last or b"") :]:
                    yield chunk
            yield chunk._replace(last=after, overdue=link.machine.monotonic() > stop_at)


def _decoded(page: Page, namespace: str, last: bytes | None) -> Chunk:
    records: dict[bytes, Record | None] = {}
    for record_id, row in page.rows.items():
        stored = codec.decode_record(record_id, row.body)
        if stored is None:
            records[record_id] = None
        elif stored.namespace == namespace and (record := rules.as_of(stored, page.now)):
            records[record_id] = record
    size = sum([len(row.body) for row in page.rows.values()])
    return Chunk(page.now, records, len(page.rows), size, last)


async def open_records(scanner: Scanner, reach: Reach) -> AsyncIterator[Chunk]:
    """The namespace's open records, within a budget. If that ran out, the last chunk has `last`."""
    rows = size = 0
    async for chunk in scanner.walk(reach, slices(reach.route.policy.namespace), open_only=True):
        yield chunk
        rows, size = rows + chunk.rows, size + chunk.size
        if chunk.last is not None and (rows >= CENSUS_ROWS or size >= CENSUS_BYTES):
            return


def since(record: Record, now: int) -> int:
    """When the record came into its present state."""
    if record.status is Status.TOMBSTONE:
        return record.expires_at
    if record.status is not Status.STARTED:
        return record.updated_at
    if not rules.is_live(record, now):
        return record.lease_ends_at
    grants = (e.at for e in record.history if e.action in (Action.GRANTED, Action.TAKEN_OVER))
    return max(grants, default=record.created_at)


@dataclass
class Census:
    """A namespace's open records, by OPEN_STATES. Those held are also among those in doubt."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OPEN_STATES, 0))
    earliest: dict[str, int] = field(default_factory=dict)
    # The time of the last read. Every age counts to it, whichever read found the record.
    ended_at: int = 0
    # The count stopped at its budget, or a shard is down, so these are lower bounds.
    partial: bool = False

    def add(self, state: str, began_at: int) -> None:
        self.counts[state] += 1
        self.earliest[state] = min(self.earliest.get(state, began_at), began_at)

    @property
    def oldest(self) -> dict[str, int]:
        """The greatest age in each state, in microseconds."""
        return {s: self.ended_at - self.earliest.get(s, self.ended_at) for s in OPEN_STATES}


async def take_census(scanner: Scanner, reach: Reach) -> Census:
    census, policy = Census(), reach.route.policy
    async for chunk in open_records(scanner, reach):
        census.partial = chunk.last is not None
        census.ended_at = now = chunk.now
        for record in chunk.records.values():
            if record is not None and rules.is_open(record):
                began_at = since(record, now)
                census.add("in_progress" if rules.is_live(record, now) else "in_doubt", began_at)
                if rules.is_held(record, policy, now):
                    census.add("held", began_at)
    census.partial |= bool(reach.missing)
    return census


async def estimate(
    scanner: Scanner,
    reach: Reach,
    classify: Callable[[Record | None, int], Kind],
) -> tuple[Counter[Kind], bool]:
    """How many records there are of each kind, and whether the counts are exact.

    Ids are hashes, so the start of each slice is a fair sample, and how far into the slice it
    reaches says how many rows the slice has.
    """
    totals: dict[Kind, float] = {}
    exact, namespace = True, reach.route.policy.namespace
    for shard, span in by_shard(reach.route, slices(namespace)):
        chunk = Chunk(0, {}, 0, 0, None)
        if reach.includes(shard):
            with reach.trying(shard):
                chunk = await scanner.read(shard.engine.link, namespace, span, open_only=False)
        last_key, weight = b"", 1.0
        if chunk.last is not None:
            exact = False
            last_key = chunk.last[KEY_HASH]
            start, end = (int.from_bytes(it.ljust(ID_BYTES, b"\0")[KEY_HASH]) for it in span)
            weight = (end - start + 1) / (int.from_bytes(last_key) - start + 1)
        for record_id, record in chunk.records.items():
            kind = classify(record, chunk.now)
            # The last key ended the sample, perhaps with very many scopes. It stands for itself.
            totals[kind] = totals.get(kind, 0) + (1 if record_id[KEY_HASH] == last_key else weight)
    return Counter({kind: round(total) for kind, total in totals.items()}), exact
