"""Finding records by key, key hash or account, in every namespace that the viewer may use."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.responses import Response

from semel.v1 import admin_pb2 as pb
from semel_server import wording
from semel_server.console.display import link, record_link
from semel_server.console.visit import Visit
from semel_server.core.record import key_digest

_PAGE_SIZE = 100


@dataclass
class _Found:
    entries: list[pb.Entry] = field(default_factory=list)
    # By namespace, why it was not searched.
    left_out: dict[str, str] = field(default_factory=dict)
    corrupt: int = 0
    # Where to go on, as NAMESPACE:TOKEN, or "" if the search has ended.
    after: str = ""
    progress: float = 1.0


async def search(visit: Visit) -> Response:
    typed = wording.pasted(visit["q"])
    by = visit["by"] if visit["by"] in ("account", "key_hash") else "key"
    if not typed.strip():
        return visit.render("search.html", by=by, q="", found=None)
    for field_name, text in _readings(by, typed, going_on=bool(visit["after"])):
        found = await _walk(visit, pb.ListRequest(**{field_name: text}))  # type: ignore[arg-type]
        if found.entries or found.after:
            by, typed = field_name, text
            break
    whole = not (visit["after"] or found.after or found.left_out or found.corrupt)
    if by != "account" and whole and len(found.entries) == 1 and not visit["list"]:
        return visit.redirect(record_link(found.entries[0]))
    found.entries.sort(key=lambda entry: entry.since.ToMicroseconds(), reverse=True)
    return visit.render(
        "search.html",
        by=by,
        q=typed,
        found=found,
        more=found.after and link("/search", by=by, q=typed, after=found.after),
        key_hash=key_digest(typed).hex(),
    )


def _readings(by: str, typed: str, *, going_on: bool) -> Iterator[tuple[str, str]]:
    """What the text may stand for, most literal first, each as a field of ListRequest."""
    bare = wording.bare(typed)
    if going_on:
        yield by, typed
    elif by != "key":
        yield by, bare or typed
    else:
        yield "key", typed
        if bare not in ("", typed):
            yield "key", bare
        if re.fullmatch("[0-9A-Fa-f]{16}", bare):
            yield "key_hash", bare


async def _walk(visit: Visit, request: pb.ListRequest) -> _Found:
    """No index leads to an account, so a page shows what it has found in its time, and goes on."""
    stop_at = time.monotonic() + visit.site.timings.patience
    first, _, request.page_token = visit["after"].partition(":")
    namespaces = visit.viewer.namespaces
    found = _Found()
    for position, namespace in enumerate(namespaces):
        if namespace.name < first:
            continue
        if namespace.name != first:
            request.page_token = ""
        request.namespace = namespace.name
        while True:
            request.page_size = max(_PAGE_SIZE - len(found.entries), 1)
            page, trouble = await visit.admin.ask(namespace, "List", request)
            if trouble:
                found.left_out[namespace.name] = trouble
                break
            found.entries += page.entries
            found.corrupt += len(page.corrupt_ids)
            request.page_token = page.next_page_token
            if not page.next_page_token:
                break
            if len(found.entries) >= _PAGE_SIZE or time.monotonic() >= stop_at:
                found.after = f"{namespace.name}:{page.next_page_token}"
                found.progress = (position + page.progress) / len(namespaces)
                return found
    return found
