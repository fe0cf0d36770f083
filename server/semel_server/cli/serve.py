"""`semel serve`, `migrate` and `doctor`: the commands that take the server's settings.

Each imports the server only when it runs, which keeps the other commands quick.
"""

import asyncio
import gc
import logging
import os
import signal
import sys
import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from semel_server.cli.output import Json, option, print_json, say
from semel_server.core.errors import ConfigError
from semel_server.core.timings import Timings

if TYPE_CHECKING:
    from semel_server.config import Config

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

StoreOption = Annotated[
    str | None,
    option("URL", "postgresql://, sqlite:/// or redis://. [default: sqlite:///semel.db]"),
]
RedisOption = Annotated[str | None, option("URL", "The Redis that answers retries first.")]
ConfigOption = Annotated[
    str | None, option("FILE", "TOML file of namespaces, callers and regions.")
]
RegionOption = Annotated[str | None, option("NAME", "This server's region.")]
ListenOption = Annotated[str | None, option("HOST:PORT", "For gRPC. [default: 127.0.0.1:50051]")]
CertOption = Annotated[str | None, option("FILE", "The server's certificate chain.")]
KeyOption = Annotated[str | None, option("FILE", "The certificate's private key.")]
ClientCaOption = Annotated[
    str | None, option("FILE", "Require client certificates from this authority.")
]


def serve(
    context: typer.Context,
    listen: ListenOption = None,
    ops_listen: Annotated[
        str | None, option("HOST:PORT", "For metrics and probes. [default: 127.0.0.1:9464]")
    ] = None,
    store: StoreOption = None,
    redis: RedisOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
    tls_client_ca: ClientCaOption = None,
    insecure: Annotated[
        bool | None,
        typer.Option("--insecure", help="Listen beyond loopback without TLS and callers."),
    ] = None,
    confirm_move: Annotated[
        str | None, option("CODE", "Allow a namespace's home or store to change.")
    ] = None,
    log_level: Annotated[str | None, option("LEVEL", "debug, info, warning or error.")] = None,
) -> None:
    """Run the server until SIGTERM or Ctrl-C. Each option is also a SEMEL_* variable.

    SIGHUP, or a change of the --config file, reloads its callers and namespaces.
    """
    import uvloop

    named = config or os.environ.get("SEMEL_CONFIG", "").strip()
    uvloop.run(_serve(partial(read_settings, context), Path(named) if named else None, context.obj))


def migrate(
    context: typer.Context,
    store: StoreOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
) -> None:
    """Bring every store's schema up to date. `serve` does this too, if its role may."""
    # This command listens nowhere, so it needs neither TLS nor callers.
    asyncio.run(_migrate(read_settings(context, insecure=True), context.obj))


def doctor(
    context: typer.Context,
    store: StoreOption = None,
    redis: RedisOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
    listen: ListenOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
    tls_client_ca: ClientCaOption = None,
    json: Json = False,
) -> None:
    """Check a deployment for what weakens its promises. Give it the settings of `serve`."""
    from semel_server.app.doctor import examine

    logging.disable()  # the findings say it better
    report = asyncio.run(examine(read_settings(context, insecure=True, json=None), context.obj))
    findings = [(subject, finding) for subject, found in report.items() for finding in found]
    if json:
        print_json([{"subject": subject, **finding._asdict()} for subject, finding in findings])
    else:
        for subject, (status, check, detail, advice) in findings:
            say(f"{status if status == 'ok' else status.upper():<9}{subject}, {check}: {detail}")
            for line in textwrap.wrap(advice, 88):
                say(f"{'':<9}{line}")
    raise typer.Exit(int(any(finding.status != "ok" for _, finding in findings)))


def read_settings(context: typer.Context, **overrides: object) -> "Config":
    """The server's settings, from this command's flags, the variables and the file."""
    from semel_server.config import load

    if context.args:
        # Not quoted: it may be a URL with a password, and this line may go to a log.
        raise ConfigError(f"{context.info_name} takes only options, as in --store URL")
    return load(context.params | overrides, os.environ)


async def _serve(read: Callable[[], "Config"], path: Path | None, timings: Timings) -> None:
    from semel_server.app.reload import Reloader
    from semel_server.app.server import Server
    from semel_server.engine.background_loops import BackgroundLoops
    from semel_server.rpc.core_memory import bound_core_memory
    from semel_server.telemetry.start import start_telemetry

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    # A start can wait on its store without end, and has nothing to drain. Unwinding it would cancel
    # a commit that waits for a standby, and so make that commit succeed without one.
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, os._exit, 128 + number)
    config = read()
    bound_core_memory(config.memory_limit)
    server = Server(config, timings, recorder=start_telemetry(config))
    reloader = Reloader(server, read, path)
    loop.add_signal_handler(signal.SIGHUP, reloader.ask)
    async with server:
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
        # Objects from start-up are never freed, and a batch makes thousands of short-lived ones.
        gc.freeze()
        gc.set_threshold(20_000)
        # While a thread fingerprints JSON, the loop waits this long for each of its turns.
        sys.setswitchinterval(0.0002)
        reloading = BackgroundLoops(reloader.run)
        await stop.wait()
        await reloading.stop()


async def _migrate(config: "Config", timings: Timings) -> None:
    from semel_server.app.stores import store_urls
    from semel_server.stores import store_for
    from semel_server.stores.postgres.shard import PostgresShard

    for url, name in store_urls(config).items():
        store = store_for(url, timings)
        await store.open()
        await store.close()
        # Giving Citus a shard that was made without it takes as long as copying its rows does.
        if isinstance(shard := store_for(url, replace(timings, store_call=3600)), PostgresShard):
            await shard.distribute()
        say(f"The {name} store's schema is up to date.")
