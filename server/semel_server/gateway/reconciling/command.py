"""Runs a `semel reconcile` process."""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack

import semel
from semel_server.app.ops_port import OpsPage, OpsServer, ok
from semel_server.core.errors import ConfigError
from semel_server.gateway.reconciling.finder import HttpFinder
from semel_server.gateway.reconciling.reporting import LoggedReconciler, ReconcilerMetrics
from semel_server.gateway.reconciling.settings import NO_SECRET, ReconcileSettings
from semel_server.rpc.transport import bind
from semel_server.telemetry.logs import configure_logging
from semel_server.telemetry.process import MetricsPage

log = logging.getLogger(__name__)


async def run(settings: ReconcileSettings) -> semel.Findings:
    """Makes one round, or runs until a signal says to stop. Returns all that it found."""
    if settings.reconcile_secret is None:
        raise ConfigError(NO_SECRET)
    configure_logging(settings.log_level)
    token = settings.reconciler_token.get_secret_value() if settings.reconciler_token else None
    async with AsyncExitStack() as stack:
        client = semel.AsyncClient(settings.address, namespace=settings.namespace, token=token)
        stack.push_async_callback(client.close)
        finder = HttpFinder(settings.url, settings.reconcile_secret.get_secret_value())
        await stack.enter_async_context(finder)
        reconciler = LoggedReconciler(
            client,
            settings.operation,
            finder.find,
            older_than=settings.older_than,
            interval=settings.interval,
            concurrency=settings.concurrency,
            timeout=settings.timeout,
        )
        started = {"namespace": client.namespace, "operation": settings.operation}
        if settings.ops_listen:
            ops = _ops_server(settings.ops_listen, client.namespace, reconciler)
            stack.callback(ops.close)
            started["ops_listen"] = ops.address
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, reconciler.stop)
        log.info("reconciling", extra=started)
        await (reconciler.run_once() if settings.once else reconciler.run())
    return reconciler.findings


def _ops_server(address: str, namespace: str, reconciler: LoggedReconciler) -> OpsServer:
    metrics = ReconcilerMetrics()
    metrics.reconcilers[namespace, reconciler.operation] = reconciler
    pages: dict[str, OpsPage] = {"/healthz": ok, "/readyz": ok, "/metrics": MetricsPage(metrics)}
    return OpsServer(bind("ops_listen", address), pages)
