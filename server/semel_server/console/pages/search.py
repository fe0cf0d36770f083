"""Finding records by key, key hash or account, in every namespace that the viewer may use."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.responses import Response

from semel.errors import InvalidArgumentError
from semel.v1 import admin_pb2 as pb
from semel_server import wording
from semel_server.console.display import link, record_link, sentence
from semel_server.console.visit import Visit
from semel_server.core.limits import KEY_CHARACTERS
from semel_server.core.record import key_digest

_PAGE_SIZE = 100


@dataclass
class _SearchResults:
    entries: list[pb.Entry] = field(default_factory=list)
    # By namespace, the words that follow "was not searched".
    left_out: dict[str, str] = field(default_factory=dict)
    corrupt: int = 0
    # Where to go on, as NAMESPACE:TOKEN, or "" if the search has ended.
    after: str = ""
    progress: float = 1.0


async def search(visit: Visit) -> Response:
    typed = wording.pasted(visit["q"])
    asked = visit["by"] if visit["by"] in ("account", "key_hash") else "key"
    if not typed.strip():
        return visit.render("search.html", by=asked, q="", found=None)
    by, typed, found = await _first_reading(visit, asked, typed)
    whole = not (visit["after"] or found.after or found.left_out or found.corrupt)
    if by != "account" and whole and len(found.entries) == 1 and not visit["list"]:
        return visit.redirect(record_link(found.entries[0]))
    found.entries.sort(key=lambda entry: entry.since.ToMicroseconds(), reverse=True)
    searched = [it for it in visit.viewer.namespaces if it.name not in found.left_out]
    down = any(it.name in found.left_out and not it.home for it in visit.viewer.namespaces)
    key = wording.bare(typed) or typed
    return visit.render(
        "search.html",
        503 if down and not (found.entries or found.after or visit["after"]) else 200,
        by=by,
        q=typed,
        found=found,
        searched=[it.name for it in searched],
        no_such_key=asked == "key" and by == "account",
        losses={} if visit["after"] and found.after else await _losses(visit, searched, key),
        more=found.after and link("/search", by=by, q=typed, after=found.after),
        key_hash=key_digest(key).hex(),
    )


async def _first_reading(visit: Visit, by: str, typed: str) -> tuple[str, str, _SearchResults]:
    """Search by each interpretation of the text in turn, until one finds something."""
    found, refusal = None, None
    for field_name, text in _readings(by, typed, going_on=bool(visit["after"])):
        if refusal and found is None and field_name != by:
            break
        try:
            found = await _walk(visit, pb.ListRequest(**{field_name: text}))  # type: ignore[arg-type]
        except InvalidArgumentError as error:  # It may be valid without what came with it.
            refusal = error
            continue
        if found.entries or found.after:
            return field_name, text, found
    if found is None:
        assert refusal is not None
        raise refusal
    return by, typed, found


def _readings(by: str, typed: str, *, going_on: bool) -> Iterator[tuple[str, str]]:
    """What the text may stand for, most literal first, each as a field of ListRequest."""
    bare = wording.bare(typed) or typed
    if going_on:
        yield by, typed
    elif by != "key":
        yield by, bare
    else:
        yield "key", typed
        if bare != typed:
            yield "key", bare
        if re.fullmatch("[0-9A-Fa-f]{16}", bare):
            yield "key_hash", bare
        yield "account", bare


async def _losses(
    visit: Visit, namespaces: list[pb.Namespace], key: str
) -> dict[str, pb.StoreFinding]:
    """By namespace, a loss of writes that may have taken what was searched for."""
    losses = {}
    for namespace in namespaces:
        request = pb.HistoryRequest(
            namespace=namespace.name, key=key[:KEY_CHARACTERS], without_payloads=True
        )
        history, _ = await visit.admin.ask(namespace, "History", request)
        if history and history.HasField("loss"):
            losses[namespace.name] = history.loss
    return losses


async def _walk(visit: Visit, request: pb.ListRequest) -> _SearchResults:
    """Search the viewer's namespaces, until the page is full or its time is up.

    An account has no index, so a page shows what it has found so far, and links to the rest.
    """
    stop_at = time.monotonic() + visit.site.timings.patience
    first, _, request.page_token = visit["after"].partition(":")
    namespaces = visit.viewer.namespaces
    found = _SearchResults()
    for position, namespace in enumerate(namespaces):
        if namespace.name < first:
            continue
        if namespace.name != first:
            request.page_token = ""
        request.namespace = namespace.name
        missing: dict[str, None] = {}
        while True:
            request.page_size = max(_PAGE_SIZE - len(found.entries), 1)
            page, trouble = await visit.admin.ask(namespace, "List", request)
            if trouble:
                found.left_out[namespace.name] = f". {trouble}"
                break
            if page.missing_shards:
                missing |= dict.fromkeys(page.missing_shards)
                why = sentence(wording.unreached(list(missing)))
                found.left_out[namespace.name] = f" in full. {why}"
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
