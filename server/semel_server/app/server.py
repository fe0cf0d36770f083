"""Puts a server together, starts it and drains it."""

import logging
import socket
from collections.abc import Mapping

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from semel.v1 import admin_pb2
from semel_server.app.lifetime import Lifetime
from semel_server.app.ops_port import PLAIN, OpsPage, OpsServer, ok
from semel_server.app.routing import Routing
from semel_server.config import Config
from semel_server.core.timings import Timings
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.engine.copy_keeper import CopyKeeper
from semel_server.rpc import transport
from semel_server.rpc.backlog_marker import watch_backlog
from semel_server.rpc.idempotency import add_idempotency_service
from semel_server.rpc.intake import Intake
from semel_server.rpc.methods import Methods
from semel_server.rpc.peer_client import PeerClient
from semel_server.rpc.peer_service import add_peer_service
from semel_server.service.access import Access
from semel_server.service.admin import AdminService
from semel_server.service.dispatch import Dispatcher
from semel_server.service.regions import Regions
from semel_server.service.survey import Scanner
from semel_server.stores.base import Store
from semel_server.stores.sealed import Keyring, SealedFront
from semel_server.telemetry.gauges import StoreGauges
from semel_server.telemetry.metrics import Load, Metrics
from semel_server.telemetry.process import MetricsPage
from semel_server.telemetry.recorder import TelemetryRecorder

log = logging.getLogger(__name__)

# Seconds that calls in flight get to finish when the server stops.
DRAIN = 10.0


class Server(Lifetime):
    """A Semel server, which serves inside `async with`. `stores` replace the stores at those URLs.

    Without a `recorder` it keeps metrics, but logs no decisions.
    """

    def __init__(
        self,
        config: Config,
        timings: Timings,
        stores: Mapping[str, Store] | None = None,
        recorder: TelemetryRecorder | None = None,
    ) -> None:
        self.config = config
        self.timings = timings
        self.recorder = recorder or TelemetryRecorder(config.served_namespaces, None)
        self.ready = False
        self._stores = stores or {}

    async def _start(self) -> None:
        config, cleanup = self.config, self._cleanup
        observer = self.recorder
        # Taken ports are reported before anything is created.
        transport.bind("listen", config.listen).close()
        pages: dict[str, OpsPage] = {"/healthz": ok, "/readyz": self._readiness}
        ops = OpsServer(transport.bind("ops_listen", config.ops_listen), pages)
        cleanup.callback(ops.close)
        self.ops_address = ops.address

        keyring = Keyring(config.encryption_keys)
        self.front = SealedFront(config.redis, self.timings, keyring) if config.redis else None
        if self.front is not None:
            cleanup.push_async_callback(self.front.close)
            await self.front.open()
        self.routing = Routing(self.front, keyring, observer, self.timings, self._stores)
        cleanup.push_async_callback(self.routing.close)
        await self.routing.apply(config)
        self.engines, self.routes = self.routing.engines, self.routing.routes
        if self.front is not None:
            keeper = CopyKeeper(self.front, self.routing.links, self.timings)
            cleanup.push_async_callback(BackgroundLoops(keeper.run).stop)
        peers = [PeerClient(name, region, config) for name, region in config.peers.items()]
        regions = Regions(config.region or "", peers, self.engines[0], self.routes)
        cleanup.push_async_callback(regions.close)
        self.routing.on_change = regions.review
        self.dispatcher = Dispatcher(self.routes, regions, observer, self.timings)
        cleanup.callback(self.dispatcher.close)
        cleanup.push_async_callback(self.dispatcher.kept.close)

        scanner = Scanner()
        gauges = StoreGauges(scanner, self.routes)
        cleanup.push_async_callback(gauges.close)
        links = self.routing.links

        self._grpc = transport.new_server()
        where = "/".join(filter(None, [config.region, socket.gethostname()]))
        self.intake = Intake()
        self.access = Access(config.callers)
        methods = Methods(self._grpc, self.access, self.intake, observer, where)
        self.streams = add_idempotency_service(methods, self.dispatcher)
        load = Load(
            self.dispatcher.admission, self.streams, methods.reply_budget, self.dispatcher.kept
        )
        pages["/metrics"] = MetricsPage(Metrics(observer, gauges, links, self.front, load))
        admin = AdminService(self.routes, scanner, self.dispatcher.kept, observer)
        methods.add(admin_pb2.DESCRIPTOR.services_by_name["AdminService"], admin.methods())
        add_peer_service(methods, self.dispatcher, self.routes, links[0], config)
        await self._add_standard_services(methods.services)
        self.address = transport.listen(self._grpc, config)
        tls = config.tls_cert is not None
        await cleanup.enter_async_context(
            watch_backlog(self._grpc, self.address, self.dispatcher.admission, tls=tls)
        )
        await self._grpc.start()
        cleanup.push_async_callback(self._drain)
        self.ready = True
        self.routing.announce()
        log.info(
            "serving",
            extra={
                "listen": self.address,
                "ops_listen": self.ops_address,
                "namespaces": list(self.routes),
            },
        )

    async def _add_standard_services(self, services: list[str]) -> None:
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        for service in services:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)

    async def _drain(self) -> None:
        log.info("draining")
        self.ready = False
        await self._health.enter_graceful_shutdown()
        for engine in self.engines:
            engine.waiters.release()
        self.streams.drain()
        await self._grpc.stop(DRAIN)

    def _readiness(self) -> tuple[int, str, bytes]:
        """The `/readyz` page. It lists stores in trouble, but is ready while any can serve."""
        if not self.ready:
            return 503, PLAIN, b"not ready\n"
        status, word = (200, "ready") if self.routing.can_serve() else (503, "not ready")
        return status, PLAIN, "\n".join([word, *self.routing.troubles(), ""]).encode()
