"""`semel console`. It imports the console only when it runs, since that is an extra."""

import os
from typing import Annotated

import typer

from semel_server.cli.output import CommandError, option
from semel_server.cli.remote import Address
from semel_server.core.errors import ConfigError


def console(
    context: typer.Context,
    listen: Annotated[str | None, option("HOST:PORT", "[default: 127.0.0.1:8090]")] = None,
    ops_listen: Annotated[
        str | None, option("HOST:PORT", "Serve /metrics and the probes here.")
    ] = None,
    address: Address = None,
    hosts: Annotated[
        str | None, option("NAME,…", "The names that people open it by, besides localhost.")
    ] = None,
    listen_cert: Annotated[str | None, option("FILE", "Serve HTTPS with this chain.")] = None,
    listen_key: Annotated[str | None, option("FILE", "Its private key.")] = None,
    insecure: Annotated[
        bool | None, typer.Option("--insecure", help="Beyond loopback, need no TLS or callers.")
    ] = None,
    config: Annotated[str | None, option("FILE", "TOML file of these settings.")] = None,
    log_level: Annotated[str | None, option("LEVEL", "debug, info, warning or error.")] = None,
) -> None:
    """Serve the web console. Each option is also a SEMEL_* variable."""
    if context.args:
        raise ConfigError("console takes only options, as in --address HOST:PORT")
    try:
        import uvloop

        from semel_server.config.load import load_as
        from semel_server.console.server import run
        from semel_server.console.settings import ConsoleSettings
    except ModuleNotFoundError as error:
        raise CommandError(
            f"this command needs the `console` extra ({error.name} is not installed)"
        ) from None
    uvloop.run(run(load_as(ConsoleSettings, context.params, os.environ)))
