"""The page that lists held keys, which wait for a person to resolve them."""

import asyncio
from typing import Any

from starlette.responses import Response

from semel.v1 import admin_pb2 as pb
from semel_server import sheets
from semel_server.console import problems
from semel_server.console.display import link
from semel_server.console.queue import MOST_KEYS, Filters, Matches, all_matching
from semel_server.console.targets import Target
from semel_server.console.visit import Visit

_PAGE_SIZE = 50


async def held(visit: Visit) -> Response:
    filters = Filters.typed(visit.fields)
    namespaces = {it.name: it for it in visit.viewer.namespaces}
    chosen = visit["namespace"]
    if chosen and chosen not in namespaces:
        raise problems.not_allowed("It does not cover that namespace, or there is none so named.")

    async def first_page(name: str) -> tuple[Any, str]:
        request = filters.request(name)
        request.oldest_first, request.page_size = True, _PAGE_SIZE
        request.page_token = visit["after"] if name == chosen else ""
        return await visit.admin.ask(namespaces[name], "List", request)

    answers = dict(zip(namespaces, await asyncio.gather(*map(first_page, namespaces)), strict=True))
    chosen = chosen or min(answers, key=lambda name: _urgency(answers[name][0], namespaces[name]))
    page, trouble = answers[chosen]
    return visit.render(
        "held.html",
        503 if trouble and not namespaces[chosen].home else 200,
        namespace=chosen,
        answers=answers,
        page=page,
        trouble=trouble,
        filters=filters,
        here=link("/held", namespace=chosen, **filters.query),
        target=Target.of,
    )


async def download(visit: Visit) -> Response:
    entries, incomplete = await selection(visit)
    name = "held-keys-incomplete.csv" if incomplete else "held-keys.csv"
    disposition = {"content-disposition": f'attachment; filename="{name}"'}
    return Response(sheets.write_entries(entries, "csv"), 200, disposition, "text/csv")


async def selection(visit: Visit) -> Matches:
    """Every key that matches the visit's filters, on all of the queue's pages."""
    filters = Filters.typed(visit.fields)
    matches = await all_matching(visit.admin, filters.request(visit["namespace"]))
    if len(matches.entries) > MOST_KEYS:
        text = f"Filter them down to {MOST_KEYS:,}, or use the commands semel list and resolve."
        queue = link("/held", namespace=visit["namespace"], **filters.query)
        raise problems.ErrorPage(400, "Too many keys match", text, "", ("Back to the queue", queue))
    return matches


def _urgency(page: pb.ListResponse | None, namespace: pb.Namespace) -> tuple[int, int]:
    """The sort key that chooses which namespace the queue opens on.

    First comes the one where a key has waited longest, and then one that could not be read.
    """
    if page is None or (page.missing_shards and not page.entries):
        return (3 if namespace.home else 1), 0
    return (0, page.entries[0].since.ToMicroseconds()) if page.entries else (2, 0)
