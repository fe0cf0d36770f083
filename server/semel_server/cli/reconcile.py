"""`semel reconcile`. It needs the `gateway` extra, which it imports only when it runs."""

import os
from typing import Annotated

import typer

import semel
from semel_server.cli.output import CommandError, option, say, switch
from semel_server.core.errors import ConfigError

_VARIABLES = ("SEMEL_RECONCILE_SECRET", "SEMEL_RECONCILER_TOKEN", "SEMEL_LOG_LEVEL")


def reconcile(
    context: typer.Context,
    operation: Annotated[str | None, option("NAME", "Whose keys to settle.")] = None,
    url: Annotated[str | None, option("URL", "Where to POST each key in doubt.")] = None,
    older_than: Annotated[
        str | None, option("TIME", "Leave younger doubt alone. [default: 5m]")
    ] = None,
    once: Annotated[
        bool | None, switch("--once", "Make one round. Exit with 1 if it leaves keys in doubt.")
    ] = None,
    interval: Annotated[str | None, option("TIME", "Between rounds. [default: 10s]")] = None,
    timeout: Annotated[str | None, option("TIME", "For each answer. [default: 30s]")] = None,
    concurrency: Annotated[str | None, option("NUMBER", "Questions at once. [default: 20]")] = None,
    address: Annotated[
        str | None, option("HOST:PORT", "The server. [default: SEMEL_ADDRESS, or 127.0.0.1:50051]")
    ] = None,
    namespace: Annotated[
        str | None, option("NAME", "[default: SEMEL_NAMESPACE, or default]")
    ] = None,
    ops_listen: Annotated[
        str | None, option("HOST:PORT", "Serve /metrics and the probes here.")
    ] = None,
    log_level: Annotated[str | None, option("LEVEL", "debug, info, warning or error.")] = None,
) -> None:
    """Settle keys in doubt by asking an HTTP endpoint, which is sent SEMEL_RECONCILE_SECRET."""
    if context.args:
        # Not quoted: it may be a URL with a password, and this line may go to a log.
        raise ConfigError("reconcile takes only options, as in --url URL")
    try:
        import uvloop

        from semel_server.config.load import load_as
        from semel_server.gateway.reconciling.command import run
        from semel_server.gateway.reconciling.settings import ReconcileSettings
    except ModuleNotFoundError as error:
        raise CommandError(
            f"this command needs the `gateway` extra ({error.name} is not installed)"
        ) from None
    # It often shares its environment with a gateway, whose other variables are not meant for it.
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    settings = load_as(ReconcileSettings, context.params, variables)
    try:
        found = uvloop.run(run(settings))
    except semel.AuthError as error:
        raise CommandError(f"{error} (set SEMEL_TOKEN to a reconciler's token)") from None
    except semel.SemelError as error:
        raise CommandError(str(error)) from None
    if settings.once:
        say(
            f"{found.happened} happened, {found.nothing_happened} did not, "
            f"{found.not_known} not known yet, {found.unusable} with an unusable answer, "
            f"{found.overtaken} changed meanwhile"
        )
        if found.not_known or found.unusable:
            raise typer.Exit(1)
