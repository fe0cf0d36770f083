"""The gateway as one more framework for the middleware's HTTP suite."""

import contextlib
from dataclasses import replace

import semel
from semel.asgi import IdempotencyMiddleware
from semel_server.gateway.http_gateway import HttpGateway
from tests.gateway.harness import TIMINGS, on_a_thread, settings_with


@contextlib.contextmanager
def gateway_before(serve, app, shop, address, options):
    """Serves an ASGI `app` that has no middleware, behind a gateway. Gives the gateway's port."""

    async def service(scope, receive, send):
        shop.attempts += [int(it) for name, it in scope["headers"] if name == b"semel-attempt"]
        await app(scope, receive, send)

    class WithTheSuitesOptions(HttpGateway):
        """Many of them are functions, which no settings file can hold."""

        def routes(self, upstream, caller):
            [route] = super().routes(upstream, caller)
            given = {"client": client, "caller": caller} | options
            return [replace(route, app=IdempotencyMiddleware(route.proxy, **given))]

        async def check_client(self):
            """The suite wants the answers of a client that was set up wrongly."""

    client = semel.AsyncClient(address, **options.pop("client_options", {}))
    with serve(service) as port:
        settings = settings_with(
            upstream=f"127.0.0.1:{port}", observe=not options.get("enforce", True)
        )
        with on_a_thread(WithTheSuitesOptions(settings, client, TIMINGS)) as gateway:
            yield int(gateway.address.rpartition(":")[2])
