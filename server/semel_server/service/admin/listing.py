"""The List and Stats calls, which read the store through rate-limited scans."""

import re
from operator import itemgetter

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as states
from semel_server.core import limits, rules
from semel_server.core.commands import Policy
from semel_server.core.record import Record, key_digest, namespace_prefix
from semel_server.service.admin import paging
from semel_server.service.admin.entries import fill_summary
from semel_server.service.admin.scopes import accounts_in, belongs_to, split_scope
from semel_server.service.encode import fill_time, state_of
from semel_server.service.fields import invalid, labels, text
from semel_server.service.reach import Reach, out_of_reach
from semel_server.service.routes import Route
from semel_server.service.survey import (
    IdRange,
    Scanner,
    estimate,
    open_records,
    since,
    slices,
    take_census,
)

DEFAULT_PAGE_SIZE = 100
# With one more entry, a reply still fits in what clients receive by default.
_PAGE_BYTES = 3 * limits.MIB

_OPEN = (states.STATE_STARTED, states.STATE_UNKNOWN)
_LISTED = (*_OPEN, states.STATE_COMPLETED, states.STATE_FAILED, states.STATE_EXPIRED)


class _Filter:
    """The conditions of a ListRequest, validated and ready to test records against."""

    def __init__(self, request: pb.ListRequest, policy: Policy) -> None:
        if request.state and request.state not in _LISTED:
            raise invalid("state must be STARTED, COMPLETED, FAILED, UNKNOWN or EXPIRED")
        text("key", request.key, 0, limits.KEY_CHARACTERS)
        text("scope", request.scope, 0, limits.SCOPE_CHARACTERS)
        self.open_only = request.in_doubt or request.held or request.state in _OPEN
        self.one_key = bool(request.key or request.key_hash)
        # How the id of every record that passes begins.
        self.prefix = namespace_prefix(policy.namespace) + _key_digest(request)
        self._of_account = belongs_to(request.account) if request.account else None
        self._request = request
        self._policy = policy
        self._scope = request.scope if request.HasField("scope") else None
        self._youngest = _age("older_than", request.older_than) or -limits.FOREVER
        self._oldest = limits.FOREVER
        if request.HasField("newer_than"):
            self._oldest = _age("newer_than", request.newer_than)
        self._labels = frozenset(labels(request.labels))
        self._from, self._until = _time(request.since_from), limits.FOREVER
        if request.HasField("since_until"):
            self._until = _time(request.since_until)

    def passes(self, record: Record, now: int) -> bool:
        request, began_at = self._request, since(record, now)
        return (
            (not request.state or request.state == state_of(record, now))
            and self._scope in (None, record.scope)
            and (self._of_account is None or self._of_account(record.scope))
            and (not request.operation or request.operation == split_scope(record.scope)[0])
            and request.key in ("", record.key)
            and (not request.in_doubt or rules.in_doubt(record, now))
            and (not request.held or rules.is_held(record, self._policy, now))
            and self._youngest <= now - began_at <= self._oldest
            and self._from <= began_at < self._until
            and self._labels.issubset(record.labels)
        )


class _Entries:
    """Fills a page, up to its number of entries and its size."""

    def __init__(self, page: pb.ListResponse, request: pb.ListRequest, policy: Policy) -> None:
        self.most = request.page_size or DEFAULT_PAGE_SIZE
        self._entries = page.entries
        self._with_checkpoints = request.with_checkpoints
        self._policy = policy
        self._size = 0

    @property
    def full(self) -> bool:
        return len(self._entries) == self.most or self._size >= _PAGE_BYTES

    def add(self, record_id: bytes, record: Record, now: int) -> None:
        entry = self._entries.add()
        fill_summary(entry, record_id, record, self._policy, now)
        if self._with_checkpoints and record.checkpoint is not None:
            entry.record.checkpoint.data = record.checkpoint.data
        self._size += entry.ByteSize()


async def list_page(scanner: Scanner, route: Route, request: pb.ListRequest) -> pb.ListResponse:
    wanted = _Filter(request, route.policy)
    if not 0 <= request.page_size <= limits.PAGE_ENTRIES:
        raise invalid(f"page_size must be 0 to {limits.PAGE_ENTRIES}, not {request.page_size}")
    read = _oldest_first if request.oldest_first else _by_id
    page = await read(scanner, reach := Reach(route), request, wanted)
    if wanted.one_key and not reach.includes(shard := route.shard_of(wanted.prefix)):
        raise out_of_reach(shard)
    page.missing_shards.extend(reach.missing)
    page.partial |= bool(reach.missing)
    return page


async def _by_id(
    scanner: Scanner, reach: Reach, request: pb.ListRequest, wanted: _Filter
) -> pb.ListResponse:
    policy = reach.route.policy
    spans = [IdRange.under(wanted.prefix)] if wanted.one_key else slices(policy.namespace)
    spans = paging.remaining(spans, policy.namespace, request.page_token)
    page = pb.ListResponse()
    entries = _Entries(page, request, policy)
    size = 0
    accounts = set() if wanted.one_key else accounts_in(request.account, request.scope)
    async for chunk in scanner.walk(reach, spans, open_only=wanted.open_only, accounts=accounts):
        page.rows_read += chunk.rows
        size += chunk.size
        for record_id, record in chunk.records.items():
            if record is None:
                page.corrupt_ids.append(record_id.hex())
            elif wanted.passes(record, chunk.now):
                if entries.full:
                    # One more is known to follow.
                    page.next_page_token = paging.token_before(record_id)
                    break
                entries.add(record_id, record, chunk.now)
        ended = chunk.overdue or paging.is_full(page.rows_read, size)
        if chunk.last and not page.next_page_token and ended:
            page.next_page_token = chunk.last.hex()
        if page.next_page_token:
            break
    page.progress = paging.progress(page.next_page_token)
    return page


async def _oldest_first(
    scanner: Scanner, reach: Reach, request: pb.ListRequest, wanted: _Filter
) -> pb.ListResponse:
    """List a page of open records, oldest first.

    No index has this order, but open records are few. A page token is the last entry's place.
    """
    if not wanted.open_only:
        raise invalid("oldest_first needs in_doubt, held, STATE_STARTED or STATE_UNKNOWN")
    if not re.fullmatch("([0-9a-f]{80})?", request.page_token):
        raise invalid(paging.FOREIGN_TOKEN)
    after = bytes.fromhex(request.page_token)
    page = pb.ListResponse()
    entries = _Entries(page, request, reach.route.policy)
    # The first of the records that follow the token, and how many do.
    first: list[tuple[bytes, Record, int]] = []
    following = 0
    async for chunk in open_records(scanner, reach):
        page.rows_read += chunk.rows
        page.partial = chunk.last is not None
        for record_id, record in chunk.records.items():
            if record is None:
                page.corrupt_ids.append(record_id.hex())
            elif record_id.startswith(wanted.prefix) and wanted.passes(record, chunk.now):
                page.total += 1
                if (place := since(record, chunk.now).to_bytes(8) + record_id) > after:
                    following += 1
                    first.append((place, record, chunk.now))
        first = sorted(first, key=itemgetter(0))[: entries.most]
    for place, record, now in first:
        if not entries.full:
            entries.add(place[8:], record, now)
    shown = len(page.entries)
    if following > shown:
        page.next_page_token = first[shown - 1][0].hex()
    page.progress = 1 - (following - shown) / max(page.total, 1)
    return page


async def stats(scanner: Scanner, route: Route) -> pb.StatsResponse:
    reach = Reach(route)
    census = await take_census(scanner, reach)
    counts, exact = await estimate(
        scanner, reach, lambda record, now: record and state_of(record, now)
    )
    out = pb.StatsResponse(
        partial=census.partial,
        completed=counts[states.STATE_COMPLETED],
        failed=counts[states.STATE_FAILED],
        expired=counts[states.STATE_EXPIRED],
        corrupt=counts[None],
        estimated=not exact,
        missing_shards=reach.missing,
    )
    for state, count in census.counts.items():
        group: pb.OpenRecords = getattr(out, state)
        group.count = count
        fill_time(group.oldest, census.oldest[state])
    return out


def _key_digest(request: pb.ListRequest) -> bytes:
    if request.key and request.key_hash:
        raise invalid("key and key_hash exclude each other")
    if not re.fullmatch("([0-9A-Fa-f]{16})?", request.key_hash):
        raise invalid("key_hash must be 16 hex digits")
    return key_digest(request.key) if request.key else bytes.fromhex(request.key_hash)


def _time(value: Timestamp) -> int:
    return value.seconds * limits.SECOND + value.nanos // 1000


def _age(field: str, value: Duration) -> int:
    age = value.seconds * limits.SECOND + value.nanos // 1000
    if age < 0:
        raise invalid(f"{field} must not be negative")
    return age
