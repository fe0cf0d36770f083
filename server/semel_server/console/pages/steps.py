"""Shows the saved response to a form, at an address that Back and Reload can ask for again."""

from starlette.responses import HTMLResponse, Response

from semel_server.console import problems
from semel_server.console.visit import Visit


async def step(visit: Visit) -> Response:
    kept = visit.session.steps.get(visit["id"])
    if kept is None or kept.role != visit.viewer.role:
        text = "It is from an earlier session, or too many forms ago. See how things stand now."
        way_on = ("Start again", visit.back)
        raise problems.ErrorPage(404, "This step is no longer kept", text, way_on=way_on)
    return HTMLResponse(kept.html, kept.status)
