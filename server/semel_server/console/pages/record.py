"""The page that shows one record's history and, on request, its result."""

from starlette.responses import Response

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as base
from semel_server.console import payloads, problems
from semel_server.console.display import link, record_link
from semel_server.console.visit import Visit
from semel_server.verdict import verdict


async def record(visit: Visit) -> Response:
    asked = visit["show"] in ("json", "text")
    history = await read_history(visit, with_payloads=asked)
    stored = history.entry.record
    result = body = checkpoint = None
    if asked and not history.payloads_withheld:
        as_stored = visit["show"] == "text"
        result = payloads.uncompressed(stored.result)
        body = payloads.show(result.body, as_stored=as_stored)
        checkpoint = payloads.show(stored.checkpoint.data, as_stored=as_stored)
    return visit.render(
        "record.html",
        history=history,
        entry=history.entry,
        result=result,
        body=body,
        checkpoint=checkpoint,
    )


async def download(visit: Visit) -> Response:
    """Download a record's result or checkpoint.

    It is never sent as the result's own type, or a stored page would run with the console's origin.
    """
    history = await read_history(visit, with_payloads=True)
    if history.payloads_withheld:
        raise problems.not_allowed("Your role does not see results.")
    entry = history.entry
    if entry.record.HasField("checkpoint"):
        kind, data = "checkpoint", entry.record.checkpoint.data
    elif entry.record.HasField("result") and not entry.record.result.omitted:
        kind, data = "result", payloads.uncompressed(entry.record.result).body
    else:
        way_on = ("Open the record", record_link(entry))
        raise problems.ErrorPage(
            404, "There is nothing to download", "No body is stored.", "", way_on
        )
    disposition = f'attachment; filename="{kind}-{entry.key_hash}.bin"'
    return Response(data, 200, {"content-disposition": disposition}, "application/octet-stream")


async def read_history(visit: Visit, *, with_payloads: bool = False) -> pb.HistoryResponse:
    """The history of the record that the visit's address names."""
    if not visit["key"]:
        raise problems.broken_link()
    request = pb.HistoryRequest(
        namespace=visit["namespace"],
        scope=visit["scope"],
        key=visit["key"],
        without_payloads=not with_payloads,
    )
    history: pb.HistoryResponse = await visit.admin.call("History", request)
    if history.entry.record.state == base.STATE_ABSENT:
        title = "There is no such record"
        text = "The key is not in this namespace and scope. It may be so old that it is forgotten."
        if history.HasField("loss"):
            _, title, text, *_ = verdict(history)
        text += f" Logs would show it as key_hash {history.entry.key_hash}."
        way_on = ("Search everywhere for the key", link("/search", q=visit["key"]))
        raise problems.ErrorPage(404, title, text, way_on=way_on)
    return history
