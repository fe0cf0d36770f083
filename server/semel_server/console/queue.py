"""The filters of the queue of keys in doubt, and the listing of the keys that match them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import NamedTuple, Self

from semel.v1 import admin_pb2 as pb
from semel_server import wording
from semel_server.config.spans import parse_span
from semel_server.console.admin import AdminClient
from semel_server.console.problems import ErrorPage

# The most keys that one selection, download or upload takes.
MOST_KEYS = 10_000
_PAGE_SIZE = 1000


@dataclass(frozen=True)
class Filters:
    """The queue's filters, as they were typed. Every link and form of the queue carries them on."""

    operation: str = ""
    account: str = ""
    label: str = ""
    since: str = ""
    until: str = ""
    older_than: str = ""
    show: str = ""

    @classmethod
    def typed(cls, given: Mapping[str, str]) -> Self:
        return cls(**{it.name: given.get(it.name, "").strip() for it in fields(cls)})

    @property
    def query(self) -> dict[str, str]:
        return asdict(self)

    @property
    def narrowed(self) -> bool:
        return self != Filters(show=self.show)

    def request(self, namespace: str) -> pb.ListRequest:
        request = pb.ListRequest(
            namespace=namespace,
            in_doubt=True,
            held=self.show != "in-doubt",
            operation=wording.bare(self.operation),
            account=wording.bare(self.account),
        )
        try:
            if self.label:
                request.labels.update([_label(self.label)])
            if self.since:
                request.since_from.FromDatetime(_moment(self.since))
            if self.until:
                request.since_until.FromDatetime(_moment(self.until))
            if self.older_than:
                request.older_than.FromMicroseconds(parse_span(self.older_than))
        except ValueError as error:
            way_on = ("Back to the queue", "/held")
            raise ErrorPage(400, "That filter cannot be used", f"{error}.", "", way_on) from None
        return request


class Matches(NamedTuple):
    entries: list[pb.Entry]
    # A shard could not be reached, so more may match.
    incomplete: bool


async def all_matching(admin: AdminClient, request: pb.ListRequest) -> Matches:
    """List the matching records, oldest first. It stops soon after MOST_KEYS."""
    request.page_size = _PAGE_SIZE
    entries: list[pb.Entry] = []
    incomplete = False
    while True:
        page: pb.ListResponse = await admin.call("List", request)
        entries += page.entries
        incomplete |= bool(page.missing_shards)
        request.page_token = page.next_page_token
        if not page.next_page_token or len(entries) > MOST_KEYS:
            entries.sort(key=lambda entry: entry.since.ToMicroseconds())
            return Matches(entries, incomplete)


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise ValueError(f"{text!r} is not a label; write its name and value, as in order=1042")
    return name.strip(), value.strip()


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time; write one like 2026-03-01 14:30") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
