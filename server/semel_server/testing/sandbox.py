"""The real server, in this process, with a clock that tests can move."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from semel._for_server import Endpoint
from semel._for_server.testing import Session, Transport, finish, isolated_receipts, redirect, wire
from semel.model import Span
from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from semel_server.config.model import DEFAULT_NAMESPACE, NamespaceConfig
from semel_server.core.timings import Timings
from semel_server.stores.sqlite import SqliteStore
from semel_server.telemetry.recorder import NamespaceCounts
from semel_server.testing.crashes import CrashPoint
from semel_server.testing.endpoints import EndpointCheck
from semel_server.testing.faults import Faults, FaultyScheduler

_TIMEOUT = 10.0


class Sandbox:
    """Inside `with`, every Client and AsyncClient in the process talks to a new, empty server.

    That includes clients and decorated functions made earlier. Their addresses, tokens and TLS
    settings are not used. Their namespaces are created on first use. They find only the receipts
    that were written inside this sandbox.
    """

    def __init__(self) -> None:
        self._offset = 0
        self._faults = Faults()
        self._opened: list[Session] = []
        self._settings: dict[str, dict[str, str]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            path = Path(stack.enter_context(TemporaryDirectory(prefix="semel-"))) / "semel.db"
            url = f"sqlite:///{path}"
            config = Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", store=url)
            store = SqliteStore(
                str(path), Timings(), clock=lambda: time.time_ns() // 1000 + self._offset
            )
            # To a real server, `advance` would look like a broken clock.
            timings = Timings(clock_step=math.inf)
            self._background = stack.enter_context(BackgroundServer(config, {url: store}, timings))
            self._sessions = stack.enter_context(ExitStack())
            stack.enter_context(redirect(self._session))
            stack.enter_context(isolated_receipts())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def address(self) -> str:
        return self._background.address

    def configure(self, namespace: str, **settings: str) -> None:
        """Sets a namespace's `lease`, `retention`, `tombstone` or `on_unknown`, as in the TOML."""
        server = self._background.server
        settings = self._settings.get(namespace, {}) | settings
        policy = NamespaceConfig.model_validate(settings).policy(namespace)
        self._settings[namespace] = settings
        server.recorder.namespaces.setdefault(namespace, NamespaceCounts())
        server.routes[namespace] = replace(server.routes[DEFAULT_NAMESPACE], policy=policy)

    def advance(self, span: Span) -> None:
        """Moves the server's clock forward, so that leases lapse and records expire."""
        self._offset += round(wire.seconds("span", span) * 1e6)
        for engine in self._background.server.engines:
            self._background.call(engine.link.refresh())

    @contextmanager
    def outage(self) -> Iterator[None]:
        """Inside the block, every call fails at once with UnavailableError."""
        before, self._faults.outage = self._faults.outage, True
        try:
            yield
        finally:
            self._faults.outage = before

    def lose_results(self) -> AbstractContextManager[None]:
        """Work that ends inside the block leaves an unknown outcome, as if its process died."""
        return self._faults.results_lost()

    @contextmanager
    def crash(self, *, before: str | None = None, after: str | None = None) -> Iterator[None]:
        """Stops the handler that first calls a function, as if its process had died there.

        Give the function's dotted name, as for `mock.patch`. The handler's open transaction rolls
        back, and its outcome is unknown. The block ends without the crash's error, and fails if
        the function was not called.
        """
        if (target := before or after) is None or (before and after):
            raise TypeError("give one of before= and after=")
        with CrashPoint(target, after=bool(after), faults=self._faults).armed():
            yield
        self._settle()

    def check_endpoint(
        self,
        send: Callable[[str, Any], object],
        *,
        body: object,
        changed: object,
        count: Callable[[], int],
    ) -> None:
        """Raises AssertionError unless each key has one effect, however its request is repeated.

        `send(key, body)` makes one request and returns the response. `count()` says how many
        effects there have been. `changed` is another valid body, or None if only keys are compared.
        """
        check = EndpointCheck(send, count, self._faults, self._settle, awaits=False)
        finish(check.run(body, changed))

    async def acheck_endpoint(
        self,
        send: Callable[[str, Any], object],
        *,
        body: object,
        changed: object,
        count: Callable[[], int | Awaitable[int]],
    ) -> None:
        """`check_endpoint` for an async test client."""
        await EndpointCheck(send, count, self._faults, self._settle, awaits=True).run(body, changed)

    def _settle(self) -> None:
        """Wait for results that are sent in the background, so that the next request sees them."""
        deadline = time.monotonic() + _TIMEOUT
        for session in self._opened:
            session.drain()
        while time.monotonic() < deadline and not self._faults.outage:
            if not (
                self._faults.withheld or any(s.recorder.unrecorded().results for s in self._opened)
            ):
                return
            time.sleep(0.002)

    def _session(self, namespace: str) -> Session:
        if namespace not in self._background.server.routes:
            self.configure(namespace)
        transport = Transport(Endpoint(self.address), partial(FaultyScheduler, faults=self._faults))
        session = Session(transport, namespace, _TIMEOUT, _TIMEOUT)
        self._sessions.callback(session.close)
        self._opened.append(session)
        return session
