"""Each namespace's counts, and the health of its store."""

import asyncio

from starlette.responses import Response

from semel.v1 import admin_pb2 as pb
from semel_server.console.visit import Visit


async def overview(visit: Visit) -> Response:
    namespaces = visit.viewer.namespaces
    answers = await asyncio.gather(
        *(visit.admin.ask(it, "Stats", pb.StatsRequest(namespace=it.name)) for it in namespaces)
    )
    held = [stats.held for stats, _ in answers if stats and stats.held.count]
    return visit.render(
        "overview.html",
        namespaces=list(zip(namespaces, answers, strict=True)),
        held=sum(it.count for it in held),
        oldest=max((it.oldest.seconds for it in held), default=0),
        complete=all(stats and not (stats.partial or stats.missing_shards) for stats, _ in answers),
    )
