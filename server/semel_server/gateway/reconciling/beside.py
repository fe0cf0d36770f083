"""The reconcilers that run inside a gateway, one for each operation that has a `reconcile_url`."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from yarl import URL

import semel
from semel_server.core.errors import ConfigError
from semel_server.gateway.reconciling.answers import MessageOf
from semel_server.gateway.reconciling.finder import HttpFinder
from semel_server.gateway.reconciling.reporting import LoggedReconciler, ReconcilerMetrics
from semel_server.gateway.settings import GatewaySettings

log = logging.getLogger(__name__)


@asynccontextmanager
async def reconciling(
    settings: GatewaySettings,
    client: semel.AsyncClient,
    metrics: ReconcilerMetrics,
    upstream_tls: ssl.SSLContext | None = None,
    message_of: MessageOf | None = None,
) -> AsyncIterator[None]:
    """Run the gateway's reconcilers for the length of the block.

    Raises ConfigError if the token lacks the reconciler role.
    """
    async with AsyncExitStack() as stack:
        if settings.reconciled and (token := settings.reconciler_token):
            client = client._with_token(token.get_secret_value())
            stack.push_async_callback(client.close)
        for operation, (url, older_than) in settings.reconciled.items():
            assert settings.reconcile_secret is not None
            on_upstream = URL(url).origin() == URL(settings.upstream).origin()
            secret = settings.reconcile_secret.get_secret_value()
            finder = HttpFinder(url, secret, upstream_tls if on_upstream else None, message_of)
            await stack.enter_async_context(finder)
            reconciler = LoggedReconciler(
                client,
                operation,
                finder.find,
                older_than=older_than,
                interval=settings.reconcile_interval,
            )
            try:
                await reconciler._check_access()
            except semel.SemelError as error:
                raise ConfigError(
                    f"reconcile_url needs SEMEL_RECONCILER_TOKEN, with the reconciler role: {error}"
                ) from None
            metrics.reconcilers[client.namespace, operation] = reconciler
            stack.push_async_callback(_cancel, asyncio.create_task(_run(reconciler)))
        yield


async def _run(reconciler: LoggedReconciler) -> None:
    try:
        await reconciler._keep_settling()
    except Exception:
        log.exception("reconciler_failed")


async def _cancel(task: asyncio.Task[None]) -> None:
    """Stop a reconciler's task.

    A question that is cut short settles nothing, and is asked again.
    """
    task.cancel()
    await asyncio.wait([task])
