"""Works out, in Django's middleware, which view will run and which user it will see."""

import copy
from typing import Any

from django.conf import settings
from django.contrib.auth import SESSION_KEY
from django.http import HttpRequest, HttpResponseBase, HttpResponseNotAllowed
from django.urls import Resolver404, ResolverMatch, resolve
from django.utils.crypto import salted_hmac

from semel._frameworks.django import DjangoIncoming
from semel._middleware.accounts import PUBLIC_SCOPE, account_scope
from semel._middleware.http.guard import HttpGuard
from semel._middleware.refusals import NoAccount, Problem, Refusal
from semel._supported import require
from semel._transport.sync_async import finish

# A browser sends these Authorization schemes by itself, with another value each time.
_ANSWERS_TO_THE_WEB_SERVER = ("digest ", "negotiate ", "ntlm ")


class ViewIncoming(DjangoIncoming):
    """A request in Django's middleware, whose `caller` sees the user that the view will see."""

    _asked: tuple[object, object] | None = None
    """The DRF view, if any, and the `request.user` for which `caller` was asked."""

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request, request)

    async def account(self, guard: HttpGuard) -> object:
        return await self._account(guard, _resolve(self._request))

    async def _account(self, guard: HttpGuard, match: ResolverMatch | None) -> object:
        request = self._request
        view = _drf_view(match)
        self._asked = view, getattr(request, "user", None)
        if match is None or view is None:
            account = await guard.call(guard.rules.caller, request)
            self.request.credential = _credential_beside_session(request)
            return account
        authenticated, challenge = _as_drf_sees(request, match)
        account = await guard.call(guard.rules.caller, authenticated)
        try:
            account_scope(account)
        except Refusal as refusal:
            refusal.challenge = guard.rules.challenge or challenge
            raise
        return account

    def may_have_changed(self) -> bool:
        """Whether later middleware has chosen another user or view since `caller` was asked."""
        if self._asked is None:
            return False
        view, user = self._asked
        request = self._request
        now = _drf_view(request.resolver_match)
        return now is not view or getattr(request, "user", None) is not user

    def is_still(self, guard: HttpGuard, scope: str) -> bool:
        """Whether `caller`, asked again, still gives the account whose scope is `scope`."""
        try:
            return (
                account_scope(finish(self._account(guard, self._request.resolver_match))) == scope
            )
        except NoAccount:
            return scope == PUBLIC_SCOPE
        except Refusal:
            return False

    def has_hidden_drf_view(self, response: HttpResponseBase) -> bool:
        """Whether a plain view has passed the request on to one of DRF's."""
        asked = self._asked
        return asked is not None and asked[0] is None and hasattr(response, "renderer_context")

    def handler_ran(self, response: HttpResponseBase) -> bool:
        """False for a 404 or 405 that the framework gave without running a handler."""
        request = self._request
        if response.status_code == 404:
            return request.resolver_match is not None or _resolve(request) is not None
        if response.status_code == 405:
            view = getattr(response, "renderer_context", {}).get("view")
            if view is not None:
                return request.method in view.allowed_methods
            return not isinstance(response, HttpResponseNotAllowed)
        return True


def _resolve(request: HttpRequest) -> ResolverMatch | None:
    urlconf = getattr(request, "urlconf", None) or getattr(settings, "ROOT_URLCONF", None)
    try:
        return resolve(request.path_info, urlconf) if urlconf else None
    except Resolver404:
        return None


def _credential_beside_session(request: HttpRequest) -> str:
    """A keyed digest of the Authorization header of a request that also has a session login.

    A plain view may hand the request to code that believes the header, and not the session.
    """
    session, header = getattr(request, "session", None), request.META.get("HTTP_AUTHORIZATION")
    if not header or header.lower().startswith(_ANSWERS_TO_THE_WEB_SERVER):
        return ""
    if not (getattr(session, "accessed", False) and SESSION_KEY in request.session):
        return ""
    # Keyed with the site's secret, since otherwise a password could be guessed from the record.
    return salted_hmac("semel.credential", header, algorithm="sha256").hexdigest()


def _drf_view(match: ResolverMatch | None) -> Any:
    if match is not None and hasattr(getattr(match.func, "cls", None), "perform_authentication"):
        return match.func
    return None


def _as_drf_sees(request: HttpRequest, match: ResolverMatch) -> tuple[HttpRequest, str | None]:
    """Run the view's authenticators. Return the request with their user, and their challenge."""
    from rest_framework.exceptions import APIException

    require("drf")
    # DRF writes its user into the request, where the real run would take it for the session's.
    request = copy.copy(request)
    function: Any = match.func
    view = function.cls(**function.initkwargs)
    if hasattr(function, "actions"):
        view.action_map = function.actions
    view.setup(request, *match.args, **match.kwargs)
    view.request = view.initialize_request(request, *match.args, **match.kwargs)
    challenge = view.get_authenticate_header(view.request)
    try:
        user = view.request.user
    except APIException as error:
        raise Refusal(Problem.UNAUTHENTICATED, str(error.detail), challenge=challenge) from None

    async def auser() -> Any:
        return user

    vars(request)["auser"] = auser
    return request, challenge
