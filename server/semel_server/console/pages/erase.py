"""Erasing an account's data: a form, a dry run that counts, a confirmation, and the erasure."""

import asyncio
from copy import copy

from starlette.responses import Response

from semel.errors import InvalidArgumentError
from semel.v1 import admin_pb2 as pb
from semel_server import wording
from semel_server.console import problems
from semel_server.console.display import link, sentence
from semel_server.console.erasure import Erasure
from semel_server.console.pages.answers import FormAnswers
from semel_server.console.visit import Visit


async def erase(visit: Visit) -> Response:
    visit.require_admin()
    if not visit.posted:
        return visit.render(
            "erase.html", answers=FormAnswers(operator=visit.session.operator), error=""
        )
    answers = FormAnswers.typed(visit)
    try:
        answers.require_name(visit)
    except InvalidArgumentError as error:
        return visit.render("erase.html", 400, answers=answers, error=sentence(str(error)))
    request = pb.EraseRequest(
        namespace=visit["namespace"],
        account=wording.pasted(visit["account"]),
        reason=answers.reason,
        operator=answers.operator,
        dry_run=True,
    )
    counting = _begin(visit, request)
    await _give_time(visit, counting)
    if isinstance(counting.error, InvalidArgumentError):
        return visit.render("erase.html", 400, answers=answers, error=sentence(str(counting.error)))
    return visit.redirect(link("/erasure", id=counting.id))


async def erasure(visit: Visit) -> Response:
    """Shows how an erasure stands. A POST confirms its dry run, or repeats one that stopped."""
    visit.require_admin()
    shown = visit.session.erasures.get(visit["id"])
    if shown is None:
        text = (
            "An erasure is shown only in the session that started it. If it may not have finished,"
            " erase the account again: that is always safe."
        )
        way_on = ("Erase an account", "/erase")
        raise problems.ErrorPage(404, "There is no such erasure", text, way_on=way_on)
    if visit.posted and shown.task.done() and shown.next is None:
        request = copy(shown.request)
        # A dry run that did not reach its end has shown nothing to confirm.
        request.dry_run = request.dry_run and not shown.finished
        shown.next = _begin(visit, request)
        await _give_time(visit, shown.next)
    if shown.next or visit.posted:
        return visit.redirect(link("/erasure", id=(shown.next or shown).id))
    response = visit.render("erasure.html", erasure=shown)
    if not shown.task.done():
        response.headers["refresh"] = "1"
    return response


def _begin(visit: Visit, request: pb.EraseRequest) -> Erasure:
    begun = Erasure(visit.admin, request)
    visit.session.erasures[begun.id] = begun
    visit.site.erasures.add(begun)
    begun.task.add_done_callback(lambda _: visit.site.erasures.discard(begun))
    return begun


async def _give_time(visit: Visit, begun: Erasure) -> None:
    """Wait briefly for an erasure, so that one in a small namespace needs no progress page."""
    await asyncio.wait([begun.task], timeout=visit.site.timings.patience)
