"""`semel serve` and `semel migrate`."""

import asyncio
import gc
import os
import signal
from typing import Annotated, Any

import typer
import uvloop

from semel_server.app import Server
from semel_server.config import Config, load
from semel_server.engines import store_urls
from semel_server.stores import store_for
from semel_server.telemetry.start import start_telemetry


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


StoreOption = Annotated[
    str | None,
    _option("URL", "postgresql://, sqlite:/// or redis://. [default: sqlite:///semel.db]"),
]
ConfigOption = Annotated[
    str | None, _option("FILE", "TOML file of namespaces, callers and regions.")
]


def serve(
    context: typer.Context,
    listen: Annotated[
        str | None, _option("HOST:PORT", "For gRPC. [default: 127.0.0.1:50051]")
    ] = None,
    ops_listen: Annotated[
        str | None, _option("HOST:PORT", "For metrics and probes. [default: 127.0.0.1:9464]")
    ] = None,
    store: StoreOption = None,
    redis: Annotated[str | None, _option("URL", "The Redis that answers retries first.")] = None,
    config: ConfigOption = None,
    region: Annotated[str | None, _option("NAME", "This server's region.")] = None,
    tls_cert: Annotated[str | None, _option("FILE", "The server's certificate chain.")] = None,
    tls_key: Annotated[str | None, _option("FILE", "The certificate's private key.")] = None,
    tls_client_ca: Annotated[
        str | None, _option("FILE", "Require client certificates from this authority.")
    ] = None,
    insecure: Annotated[
        bool | None,
        typer.Option("--insecure", help="Listen beyond loopback without TLS and callers."),
    ] = None,
    confirm_move: Annotated[
        str | None, _option("CODE", "Allow a namespace's home or store to change.")
    ] = None,
    log_level: Annotated[str | None, _option("LEVEL", "debug, info, warning or error.")] = None,
) -> None:
    """Run the server until SIGTERM or Ctrl-C. Each option is also a SEMEL_* variable."""
    settings = load(context.params, os.environ)
    uvloop.run(_serve(settings))


def migrate(context: typer.Context, store: StoreOption = None, config: ConfigOption = None) -> None:
    """Bring every store's schema up to date. `serve` does this too, if its role may."""
    # This command listens nowhere, so the rules for listening beyond loopback do not apply.
    settings = load({**context.params, "insecure": True}, os.environ)
    asyncio.run(_migrate(settings))


async def _serve(config: Config) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Server(config, recorder=start_telemetry(config)):
        # What start-up made lives for good, and a batch makes thousands of short-lived objects.
        gc.freeze()
        gc.set_threshold(20_000)
        await stop.wait()


async def _migrate(config: Config) -> None:
    for url, name in store_urls(config).items():
        store = store_for(url)
        await store.open()
        await store.close()
        print(f"The {name} store's schema is up to date.")
