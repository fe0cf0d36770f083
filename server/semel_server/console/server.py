"""Starts a console, and stops it."""

import asyncio
import logging
import signal
import ssl
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import uvicorn

from semel._for_server import Endpoint
from semel.errors import AuthError, SemelError
from semel.v1.admin_pb2_grpc import AdminServiceStub
from semel_server.app.lifetime import Lifetime
from semel_server.app.ops_port import OpsPage, OpsServer, ok
from semel_server.config.certificates import keep_loaded
from semel_server.console.admin import AdminClient
from semel_server.console.app import make_app
from semel_server.console.sessions import Sessions
from semel_server.console.settings import ConsoleSettings, ConsoleTimings
from semel_server.console.visit import Site
from semel_server.core.errors import ConfigError
from semel_server.rpc.transport import bind
from semel_server.telemetry.logs import configure_logging
from semel_server.telemetry.process import MetricsPage

log = logging.getLogger(__name__)


async def run(settings: ConsoleSettings) -> None:
    """Serve until a signal says to stop."""
    configure_logging(settings.log_level)
    # `console_serving` is the only place to learn a port that the system chose.
    log.setLevel(logging.INFO)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with WebConsole(settings, ConsoleTimings()):
        await stop.wait()


class _UvicornServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Install no signal handlers: the code that runs the console has its own."""
        return nullcontext()


class WebConsole(Lifetime):
    """The console's web server, which serves at `url` inside `async with`."""

    def __init__(self, settings: ConsoleSettings, timings: ConsoleTimings) -> None:
        self._settings = settings
        self._timings = timings

    async def _start(self) -> None:
        settings, timings = self._settings, self._timings
        tls = self._tls()
        admin = await self._connect()
        await self._check_server(admin)
        self._site = Site(settings, timings, admin, Sessions(timings.session), set())
        listener = self._cleanup.enter_context(bind("listen", settings.listen))
        host = settings.listen.rpartition(":")[0] or "0.0.0.0"
        self.url = f"{'https' if tls else 'http'}://{host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            make_app(self._site),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_context_factory=(lambda *_: tls) if tls else None,
            timeout_graceful_shutdown=int(timings.drain),
        )
        self._server = _UvicornServer(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        self._cleanup.push_async_callback(self._drain)
        started = {"url": self.url}
        if settings.ops_listen:
            pages: dict[str, OpsPage] = {"/healthz": ok, "/readyz": ok, "/metrics": MetricsPage()}
            ops = OpsServer(bind("ops_listen", settings.ops_listen), pages)
            self._cleanup.callback(ops.close)
            started["ops_listen"] = ops.address
        log.info("console_serving", extra=started)

    async def _connect(self) -> AdminClient:
        try:
            # SEMEL_TOKEN may be set for other commands. It must never speak for a visitor.
            endpoint = replace(Endpoint.from_environment(self._settings.address), token=None)
            channel = endpoint.open_async()
        except SemelError as error:
            raise ConfigError(str(error)) from None
        self._cleanup.push_async_callback(channel.close, None)
        return AdminClient(AdminServiceStub(channel), endpoint, self._timings)

    async def _check_server(self, admin: AdminClient) -> None:
        """Refuse to start if the console is exposed and the server asks for no tokens.

        A server that is down does not stop the start, so every page repeats this check.
        """
        try:
            await admin.namespaces()
        except AuthError:
            return
        except SemelError:
            log.warning("semel_unavailable", extra={"advice": "check --address and SEMEL_TLS_CA"})
            return
        if self._settings.needs_callers:
            raise ConfigError(
                "the server has no [callers], so anyone who reached the console could change any"
                " record; give it some, or use --insecure behind a proxy that signs people in"
            )

    def _tls(self) -> ssl.SSLContext | None:
        cert, key = self._settings.listen_cert, self._settings.listen_key
        if not (cert and key):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        watcher = keep_loaded("listen", context, cert, key)
        following = asyncio.create_task(watcher.follow(self._timings.certificate_check))
        self._cleanup.callback(following.cancel)
        return context

    async def _drain(self) -> None:
        self._server.should_exit = True
        await self._serving
        erasures = list(self._site.erasures)
        if changing := [it.task for it in erasures if not it.request.dry_run]:
            await asyncio.wait(changing, timeout=self._timings.drain)
        for erasure in erasures:
            erasure.task.cancel()
        await asyncio.gather(*(it.task for it in erasures), return_exceptions=True)
