"""The queue of keys that wait for a person."""

import asyncio
from typing import Any

from starlette.responses import Response

from semel.v1 import admin_pb2 as pb
from semel_server import wording
from semel_server.config.spans import parse_span
from semel_server.console import problems
from semel_server.console.pages.targets import Target
from semel_server.console.visit import Visit

_PAGE_SIZE = 50
_FILTERS = ("operation", "account", "older_than", "show")


async def held(visit: Visit) -> Response:
    filters = {name: wording.bare(visit[name]) for name in _FILTERS}
    wanted = _request(filters)
    namespaces = {it.name: it for it in visit.viewer.namespaces}
    chosen = visit["namespace"]
    if chosen and chosen not in namespaces:
        raise problems.not_allowed("It does not cover that namespace, or there is none so named.")

    async def first_page(name: str) -> tuple[Any, str]:
        request = pb.ListRequest(
            namespace=name, page_token=visit["after"] if name == chosen else ""
        )
        request.MergeFrom(wanted)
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
        target=Target.of,
    )


def _request(filters: dict[str, str]) -> pb.ListRequest:
    request = pb.ListRequest(
        oldest_first=True,
        page_size=_PAGE_SIZE,
        in_doubt=True,
        held=filters["show"] != "in-doubt",
        operation=filters["operation"],
        account=filters["account"],
    )
    if filters["older_than"]:
        try:
            request.older_than.FromMicroseconds(parse_span(filters["older_than"]))
        except ValueError as error:
            raise problems.Problem(400, "That filter cannot be used", f"{error}.") from None
    return request


def _urgency(page: pb.ListResponse | None, namespace: pb.Namespace) -> tuple[int, int]:
    """The queue opens where a key has waited longest, or else where one may be waiting unseen."""
    if page is None:
        return (3 if namespace.home else 1), 0
    return (0, page.entries[0].since.ToMicroseconds()) if page.entries else (2, 0)
