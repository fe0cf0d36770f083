"""Watches a request inside Starlette or FastAPI, for what middleware cannot see.

It imports neither framework. Whatever it does not recognise counts as the less safe case: a handler
ran, and something may still commit after the response.
"""

import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from semel._supported import require

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_WATCHERS = "semel.watchers"
_INNERMOST = "semel.probe"
_ROUTERS = ("starlette.routing", "starlette.endpoints", "fastapi.routing")
_COMMIT_NOTHING = ("starlette.", "fastapi.", "semel.asgi")
_LONGEST_CHAIN = 100


def require_supported_versions() -> None:
    """Raises ImportError if the program has imported an unsupported FastAPI or Starlette.

    Middleware is given only the next app in a chain, so this asks what the program imported.
    """
    for name in ("fastapi", "starlette"):
        if name in sys.modules:
            require(name)


class RouteWatcher:
    """Watches one route's response for hidden errors and later commits, for `AsgiRelay` to read."""

    refusals: tuple[int, ...] = ()
    """The statuses with which the framework may be answering in place of a handler."""
    error: BaseException | None = None
    """An exception that broke the response or reached a dependency, even if it was then hidden."""
    _streaming = False
    _has_dependency = False

    @property
    def may_commit_later(self) -> bool:
        """Whether a `yield` dependency, or the generator of a stream, has yet to finish."""
        return self._streaming or self._has_dependency

    def sends(self, message: Message, scope: Scope) -> None:
        if message["type"] == "http.response.start":
            self._starts(scope)
        elif message["type"] == "http.response.body":
            self._streaming = message.get("more_body", False)

    def _starts(self, scope: Scope) -> None:
        if (stack := scope.get("fastapi_inner_astack")) is not None:
            # FastAPI enters every dependency as an async context manager, and its own as sync.
            exits = getattr(stack, "_exit_callbacks", [(False, None)])
            self._has_dependency = any(not is_sync for is_sync, _ in exits)
            if self._has_dependency:
                stack.push(self._reaches_dependency)
        elif hasattr(scope.get("route"), "dependant"):
            # A FastAPI that keeps its stack under another name may have any dependency on it.
            self._has_dependency = not _exits_dependencies_before_responding()

    def _reaches_dependency(self, _kind: object, error: BaseException | None, _: object) -> None:
        self.error = self.error or error


class AppWatcher(RouteWatcher):
    """A `RouteWatcher` for a whole app, with its middleware and routers. `_Probe` feeds it."""

    _route_is_plain = False

    def __init__(self, app: App, scope: Scope) -> None:
        self._app = app
        _install_probes(app if hasattr(app, "build_middleware_stack") else scope.get("app"))
        scope[_WATCHERS] = (*scope.get(_WATCHERS, ()), self)

    @property
    def may_commit_later(self) -> bool:
        """Whether the route, or the user's middleware around it, may still commit."""
        return super().may_commit_later or not self._route_is_plain or _has_users_code(self._app)

    def _starts(self, scope: Scope) -> None:
        super()._starts(scope)
        self.raised(sys.exception())  # An exception handler sends from inside its `except`.
        self._route_is_plain = (
            scope[_INNERMOST] is _around_router(scope.get("app"))
            and not _has_users_code(getattr(scope.get("route"), "app", None))
            and not ("app_root_path" in scope and _has_users_code(scope.get("app")))
        )

    def raised(self, error: BaseException | None) -> None:
        """Notes the statuses of an error that the router raised in place of running a handler."""
        trace = error.__traceback__ if error else None
        while trace is not None and trace.tb_next is not None:
            trace = trace.tb_next
        if trace is None or trace.tb_frame.f_globals.get("__name__") not in _ROUTERS:
            return
        if type(error).__name__ == "RequestValidationError":
            self.refusals = (400, 422)  # Many apps answer it with a 400 of their own.
        elif (status := getattr(error, "status_code", 0)) in (400, 404, 405):
            self.refusals = (status,)


class _Probe:
    """Wraps an app's router, inside all its middleware, and reports its messages and errors.

    It changes nothing.
    """

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watchers: tuple[AppWatcher, ...] = scope.get(_WATCHERS, ())
        if not watchers:
            return await self.app(scope, receive, send)
        scope[_INNERMOST] = self
        unfinished = False

        async def watch(message: Message) -> None:
            nonlocal unfinished
            unfinished = message["type"] == "http.response.start" or message.get("more_body", False)
            if scope[_INNERMOST] is self:
                for watcher in watchers:
                    watcher.sends(message, scope)
            await send(message)

        try:
            await self.app(scope, receive, watch)
        except BaseException as error:
            for watcher in watchers:
                if unfinished:  # BaseHTTPMiddleware will end the stream as if it were whole.
                    watcher.error = error
                watcher.raised(error)
            raise


def _exits_dependencies_before_responding() -> bool:
    version = getattr(sys.modules.get("fastapi"), "__version__", "")
    return version.startswith(tuple(f"0.{minor}." for minor in range(106, 118)))


def _around_router(app: object) -> Any:
    return getattr(getattr(app, "router", None), "middleware_stack", None)


def _install_probes(app: Any) -> None:
    inside = _around_router(app)
    if inside is not None and not isinstance(inside, _Probe):
        app.router.middleware_stack = _Probe(inside)
        for route in app.router.routes:
            _install_probes(getattr(route, "app", None))  # a mounted app


def _has_users_code(app: Any) -> bool:
    """Whether a chain of ASGI apps has code that could act after the response has passed it.

    A BaseHTTPMiddleware cannot: its `dispatch` has returned before the response is sent.
    """
    for _ in range(_LONGEST_CHAIN):
        if app is None:
            return True
        if hasattr(app, "__code__"):  # a route's own function
            return not app.__module__.startswith(_COMMIT_NOTHING)
        kind = next((each for each in type(app).__mro__ if "__call__" in vars(each)), type(app))
        if not kind.__module__.startswith(_COMMIT_NOTHING):
            return True
        if kind.__name__.endswith("Router"):
            return False
        app = getattr(app, "middleware_stack", None) or getattr(app, "app", None)
    return True
