"""Handles one request to a page: its session, its CSRF check and its response."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.datastructures import ImmutableMultiDict, UploadFile
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from semel.errors import SemelError
from semel.v1 import admin_pb2 as pb
from semel_server.console import problems
from semel_server.console.admin import AdminClient
from semel_server.console.display import TEMPLATES, link, own_address
from semel_server.console.erasure import Erasure
from semel_server.console.problems import ErrorPage
from semel_server.console.queue import MOST_KEYS
from semel_server.console.sessions import KeptPage, Sessions, remember
from semel_server.console.settings import ConsoleSettings, ConsoleTimings
from semel_server.core.limits import RESULT_BYTES

# A form may spend six bytes on one of a result's: a line break is sent as %0D%0A.
FORM_BYTES = 7 * RESULT_BYTES
_FORM_FIELDS = MOST_KEYS + 100

PageHandler = Callable[["Visit"], Awaitable[Response]]


@dataclass(frozen=True)
class Site:
    """What all visits to one console share. Its `admin` has no token."""

    settings: ConsoleSettings
    timings: ConsoleTimings
    admin: AdminClient
    sessions: Sessions
    # Those still running, which a console that is stopping waits for.
    erasures: set[Erasure]


class Visit:
    """One request to the console, with its session and form. `app` makes it and calls `serve`."""

    def __init__(self, site: Site, request: Request) -> None:
        self.site = site
        self.request = request
        self.posted = request.method == "POST"
        # The query, or the form of a POST.
        self.fields: ImmutableMultiDict[str, str] = request.query_params
        self.uploaded = b""
        # X-Forwarded-Proto is trusted from anyone, since it can only make the cookie stricter.
        self._secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        # Browsers share cookies among a host's ports, where there may be other consoles.
        self._cookie = f"{'__Host-' if self._secure else ''}semel-{request.scope['server'][1]}"
        self.session = site.sessions.find(request.cookies.get(self._cookie))
        self.admin = site.admin.with_token(self.session.token)
        # Who the server says this is. Empty until it has answered.
        self.viewer = pb.NamespacesResponse()

    def __getitem__(self, name: str) -> str:
        return self.fields.get(name, "")

    @property
    def may_change(self) -> bool:
        """Whether to offer changes. The server checks each one itself."""
        return self.viewer.role == "admin"

    @property
    def back(self) -> str:
        """The page on which a series of forms began. Each form carries it on."""
        return own_address(self["back"])

    async def serve(self, page: PageHandler, *, public: bool) -> Response:
        try:
            if self.posted:
                await self._read_form()
            if not public:
                await self._identify()
            response = await page(self)
        except SemelError as error:
            response = self._refused(error)
        except ErrorPage as problem:
            response = self.show(problem)
        if self.session.id != self.request.cookies.get(self._cookie):
            # Lax, so that a link from a ticket or a chat opens signed in.
            response.set_cookie(
                self._cookie, self.session.id, httponly=True, samesite="lax", secure=self._secure
            )
        return response

    def render(self, template: str, status: int = 200, **values: object) -> Response:
        notice, self.session.notice = self.session.notice, ""
        csrf = self.site.sessions.csrf_token(self.session)
        html = TEMPLATES.get_template(template).render(
            visit=self, csrf=csrf, notice=notice, **values
        )
        # Back cannot return to a POST's own answer, which no browser may store. A page that asks
        # for a reload stays one, and so does a stranger's, who has no session to keep it in.
        asks_for_reload = status == 503 and template == "problem.html"
        if self.posted and self.viewer.role and not asks_for_reload:
            step = remember(self.session.steps, KeptPage(html, status, self.viewer.role))
            return self.redirect(link("/step", id=step, back=self["back"]))
        return HTMLResponse(html, status)

    def redirect(self, address: str, notice: str = "") -> Response:
        self.session.notice = notice
        return RedirectResponse(address, 303)

    def show(self, problem: ErrorPage) -> Response:
        return self.render("problem.html", problem.status, problem=problem)

    def require_admin(self) -> None:
        """Refuse anyone but an admin now, to spare them a form that the server would refuse."""
        if not self.may_change:
            raise problems.not_allowed(f"Only the admin role may, and yours is {self.viewer.role}.")

    async def _identify(self) -> None:
        """Ask the server whose token this is.

        Every page asks, so revoking a token or changing its role works at once.
        """
        viewer = await self.admin.namespaces()
        if self.site.settings.needs_callers and not viewer.authenticated:
            raise problems.no_callers()
        self.viewer = viewer
        self.request.scope["console.caller"] = viewer.caller
        if self.posted:
            self.site.sessions.keep(self.session)

    async def _read_form(self) -> None:
        if not self._is_from_own_page():
            raise problems.stale_form("/")
        limits = {"max_files": 1, "max_fields": _FORM_FIELDS, "max_part_size": FORM_BYTES}
        async with self.request.form(**limits) as form:
            texts = [(name, it) for name, it in form.multi_items() if isinstance(it, str)]
            self.fields = ImmutableMultiDict(texts)
            if isinstance(file := form.get("file"), UploadFile):
                self.uploaded = await file.read()
        expected = self.site.sessions.csrf_token(self.session)
        if not hmac.compare_digest(self["csrf"].encode(), expected.encode()):
            raise problems.stale_form(self.back)

    def _is_from_own_page(self) -> bool:
        """Whether the form was posted from the console's own origin.

        A page on another port of this host can set our cookie, so the token is not enough.
        """
        headers = self.request.headers
        if site := headers.get("sec-fetch-site"):
            return site in ("same-origin", "none")
        return "origin" not in headers or headers["origin"].partition("://")[2] == headers["host"]

    def _refused(self, error: SemelError) -> Response:
        if error.reason != "UNAUTHENTICATED":
            return self.show(problems.from_error(error))
        self.site.sessions.end(self.session)
        if self.posted:
            return self.redirect(link("/sign-in", next=self.back, ended="form"))
        url = self.request.url
        wanted = f"{url.path}?{url.query}".removesuffix("?")
        if url.path == "/step":  # It went with the session.
            wanted = self.back
        ended = "token" if self.session.token else ""
        return self.redirect(link("/sign-in", next="" if wanted == "/" else wanted, ended=ended))
