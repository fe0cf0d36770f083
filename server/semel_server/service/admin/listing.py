"""List and Stats, on top of paced scans."""

import re

from google.protobuf.duration_pb2 import Duration

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as states
from semel_server.core import limits, rules
from semel_server.core.commands import Policy
from semel_server.core.record import ID_BYTES, Record, key_digest, namespace_prefix
from semel_server.service.admin.entries import fill_summary
from semel_server.service.encode import fill_time, state_of
from semel_server.service.fields import invalid, text
from semel_server.service.routes import Route
from semel_server.service.survey import IdRange, Scanner, estimate, since, slices, take_census

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 250
# A page ends once it has read this much, whatever it has found.
PAGE_ROWS = 5000
PAGE_BYTES = 16 * limits.MIB

_OPEN = (states.STATE_STARTED, states.STATE_UNKNOWN)
_LISTED = (*_OPEN, states.STATE_COMPLETED, states.STATE_FAILED, states.STATE_EXPIRED)


class _Filter:
    def __init__(self, request: pb.ListRequest, policy: Policy) -> None:
        if request.state and request.state not in _LISTED:
            raise invalid("state must be STARTED, COMPLETED, FAILED, UNKNOWN or EXPIRED")
        text("key", request.key, 0, limits.KEY_CHARACTERS)
        text("scope", request.scope, 0, limits.SCOPE_CHARACTERS)
        self.open_only = request.in_doubt or request.held or request.state in _OPEN
        self._request = request
        self._policy = policy
        self._scope = request.scope if request.HasField("scope") else None
        self._youngest = _age("older_than", request.older_than) or -limits.FOREVER
        self._oldest = limits.FOREVER
        if request.HasField("newer_than"):
            self._oldest = _age("newer_than", request.newer_than)

    def passes(self, record: Record, now: int) -> bool:
        request = self._request
        return (
            (not request.state or request.state == state_of(record, now))
            and self._scope in (None, record.scope)
            and request.key in ("", record.key)
            and (not request.in_doubt or rules.in_doubt(record, now))
            and (not request.held or rules.is_held(record, self._policy, now))
            and self._youngest <= now - since(record, now) <= self._oldest
        )


async def list_page(scanner: Scanner, route: Route, request: pb.ListRequest) -> pb.ListResponse:
    policy = route.policy
    wanted = _Filter(request, policy)
    if not 0 <= request.page_size <= MAX_PAGE_SIZE:
        raise invalid(f"page_size must be 0 to {MAX_PAGE_SIZE}, not {request.page_size}")
    page_size = request.page_size or DEFAULT_PAGE_SIZE
    spans = _spans(request, policy.namespace)
    page = pb.ListResponse()
    size = 0
    link = route.engine.link
    async for chunk in scanner.walk(link, policy.namespace, spans, open_only=wanted.open_only):
        page.rows_read += chunk.rows
        size += chunk.size
        for record_id, record in chunk.records.items():
            if record is None:
                page.corrupt_ids.append(record_id.hex())
            elif wanted.passes(record, chunk.now):
                if len(page.entries) == page_size:
                    # One more is known to follow. The next page starts just before it.
                    page.next_page_token = (int.from_bytes(record_id) - 1).to_bytes(ID_BYTES).hex()
                    return page
                fill_summary(page.entries.add(), record_id, record, policy, chunk.now)
        if chunk.last is not None and (page.rows_read >= PAGE_ROWS or size >= PAGE_BYTES):
            page.next_page_token = chunk.last.hex()
            break
    return page


async def stats(scanner: Scanner, route: Route) -> pb.StatsResponse:
    link = route.engine.link
    census = await take_census(scanner, link, route.policy)
    counts, exact = await estimate(
        scanner, link, route.policy.namespace, lambda record, now: record and state_of(record, now)
    )
    out = pb.StatsResponse(
        partial=census.partial,
        completed=counts[states.STATE_COMPLETED],
        failed=counts[states.STATE_FAILED],
        expired=counts[states.STATE_EXPIRED],
        corrupt=counts[None],
        estimated=not exact,
    )
    for state, count in census.counts.items():
        group: pb.OpenRecords = getattr(out, state)
        group.count = count
        fill_time(group.oldest, census.oldest[state])
    return out


def _spans(request: pb.ListRequest, namespace: str) -> list[IdRange]:
    """What is left to read. A page token can only narrow it."""
    prefix = namespace_prefix(namespace)
    if request.key and request.key_hash:
        raise invalid("key and key_hash exclude each other")
    if request.key:
        spans = [IdRange.under(prefix + key_digest(request.key))]
    elif request.key_hash:
        if not re.fullmatch("[0-9A-Fa-f]{16}", request.key_hash):
            raise invalid("key_hash must be 16 hex digits")
        spans = [IdRange.under(prefix + bytes.fromhex(request.key_hash))]
    else:
        spans = slices(namespace)
    token = request.page_token
    if token and not re.fullmatch(f"{prefix.hex()}[0-9a-f]{{56}}", token):
        raise invalid("page_token must come from an earlier page of this namespace")
    done = bytes.fromhex(token)
    return [IdRange(max(span.after, done), span.before) for span in spans if span.before > done]


def _age(field: str, value: Duration) -> int:
    age = value.seconds * limits.SECOND + value.nanos // 1000
    if age < 0:
        raise invalid(f"{field} must not be negative")
    return age
