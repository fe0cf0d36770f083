"""The console's ASGI app, which routes each URL to its page."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from semel_server.console.guard import SecurityMiddleware
from semel_server.console.pages import (
    erase,
    held,
    overview,
    record,
    repair,
    search,
    sign_in,
    steps,
    upload,
)
from semel_server.console.problems import ErrorPage
from semel_server.console.visit import FORM_BYTES, PageHandler, Site, Visit

_NOT_FOUND = ErrorPage(404, "There is no such page", "The link may have been cut short.")
_CRASHED = ErrorPage(
    500,
    "The console has failed",
    "Its log has the details. If you were changing a record, look at it before you try again.",
)


def make_app(site: Site) -> ASGIApp:
    def route(path: str, page: PageHandler, *methods: str, public: bool = False) -> Route:
        async def endpoint(request: Request) -> Response:
            request.scope["console.page"] = path
            return await Visit(site, request).serve(page, public=public)

        return Route(path, endpoint, methods=methods or ["GET"], max_body_size=FORM_BYTES)

    async def explain(request: Request, error: Exception) -> Response:
        problem = _CRASHED
        if isinstance(error, HTTPException):
            refused = ErrorPage(
                error.status_code, "The console cannot use this request", error.detail
            )
            problem = _NOT_FOUND if error.status_code == 404 else refused
        return Visit(site, request).show(problem)

    routes = [
        route("/", overview.overview),
        route("/search", search.search),
        route("/held", held.held),
        route("/held/download", held.download),
        route("/upload", upload.upload, "GET", "POST"),
        route("/upload/apply", upload.apply, "POST"),
        route("/step", steps.step),
        route("/record", record.record),
        route("/record/download", record.download),
        route("/resolve", repair.resolve, "GET", "POST"),
        route("/correct", repair.correct, "GET", "POST"),
        route("/redact", repair.redact, "GET", "POST"),
        route("/erase", erase.erase, "GET", "POST"),
        route("/erasure", erase.erasure, "GET", "POST"),
        route("/sign-in", sign_in.sign_in, "GET", "POST", public=True),
        route("/sign-out", sign_in.sign_out, "POST", public=True),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: explain, Exception: explain})
    return SecurityMiddleware(app, site.settings.known_hosts)
