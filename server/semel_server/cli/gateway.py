"""`semel gateway`. It imports the gateway only when it runs, since that is an extra."""

import os
from typing import Annotated

import typer

from semel_server.cli.output import CommandError, option, switch
from semel_server.core.errors import ConfigError


def gateway(
    context: typer.Context,
    upstream: Annotated[
        str | None, option("URL", "The service, as http://HOST:PORT or grpc://HOST:PORT.")
    ] = None,
    descriptors: Annotated[
        str | None, option("FILE", "A gRPC service's types. [default: its reflection]")
    ] = None,
    operation: Annotated[
        str | None, option("NAME", "Keeps this service's keys apart from others'.")
    ] = None,
    on_unknown: Annotated[
        str | None, option("retry|hold", "What follows a request that may have taken effect.")
    ] = None,
    caller_header: Annotated[
        str | None, option("NAME", "The account is this header, set by a proxy in front.")
    ] = None,
    caller_jwt: Annotated[
        str | None, option("FILE|URL", "The account is in a JWT that this key or JWKS verifies.")
    ] = None,
    caller_api_key: Annotated[
        str | None, option("NAME", "The account is a hash of the API key in this header.")
    ] = None,
    single_tenant: Annotated[
        bool | None, switch("--single-tenant", "Everyone has the same account.")
    ] = None,
    jwt_issuer: Annotated[str | None, option("TEXT", "What `iss` must be.")] = None,
    jwt_audience: Annotated[
        str | None, option("TEXT", "What `aud`, or else `client_id`, holds.")
    ] = None,
    jwt_claim: Annotated[
        str | None, option("NAME,…", "The claims that name the account. [default: sub]")
    ] = None,
    trusted_proxies: Annotated[
        str | None, option("CIDR,…", "Whose caller header and X-Forwarded-* are believed.")
    ] = None,
    listen: Annotated[str | None, option("HOST:PORT", "[default: 127.0.0.1:8080]")] = None,
    ops_listen: Annotated[
        str | None, option("HOST:PORT", "For metrics and probes. [default: 127.0.0.1:9465]")
    ] = None,
    address: Annotated[
        str | None, option("HOST:PORT", "Semel's server. [default: 127.0.0.1:50051]")
    ] = None,
    embedded: Annotated[
        str | None, option("HOST:PORT", "With no address, start a server here, on ./semel.db.")
    ] = None,
    namespace: Annotated[str | None, option("NAME", "[default: default]")] = None,
    config: Annotated[str | None, option("FILE", "TOML file of settings and routes.")] = None,
    observe: Annotated[
        bool | None, switch("--observe", "Pass everything on, and count what would change.")
    ] = None,
    required: Annotated[
        bool | None, switch("--required", "Refuse a request that has no key.")
    ] = None,
    key_header: Annotated[str | None, option("NAME", "[default: Idempotency-Key]")] = None,
    key: Annotated[
        str | None, option("POINTER", "Read the key from a JSON body or a form, as in /id.")
    ] = None,
    wait: Annotated[
        str | None, option("TIME", "How long a duplicate waits for the first. [default: 0]")
    ] = None,
    lease: Annotated[str | None, option("TIME", "[default: the namespace's]")] = None,
    max_body: Annotated[
        str | None, option("SIZE", "Of a request with a key. [default: 1MiB]")
    ] = None,
    upstream_timeout: Annotated[
        str | None, option("TIME", "When a silent service means 504. [default: 60s]")
    ] = None,
    upstream_deadline: Annotated[
        str | None, option("TIME", "Until when its late answer is stored. [default: 15m]")
    ] = None,
    reconcile_url: Annotated[
        str | None, option("URL", "Ask here what became of each request in doubt.")
    ] = None,
    reconcile_older_than: Annotated[
        str | None, option("TIME", "Leave younger doubt alone. [default: 5m]")
    ] = None,
    client_timeout: Annotated[
        str | None, option("TIME", "How long a client may stall. [default: 30s]")
    ] = None,
    record_timeout: Annotated[
        str | None, option("TIME", "How long an exit waits to store results. [default: 60s]")
    ] = None,
    max_connections: Annotated[str | None, option("NUMBER", "[default: 1024]")] = None,
    max_buffered: Annotated[
        str | None, option("SIZE", "For all bodies in memory. [default: 128MiB]")
    ] = None,
    listen_cert: Annotated[str | None, option("FILE", "Serve TLS with this chain.")] = None,
    listen_key: Annotated[str | None, option("FILE", "Its private key.")] = None,
    upstream_ca: Annotated[
        str | None, option("FILE", "The service's authority. [default: the system's]")
    ] = None,
    upstream_cert: Annotated[str | None, option("FILE", "Show the service this chain.")] = None,
    upstream_key: Annotated[str | None, option("FILE", "Its private key.")] = None,
    log_level: Annotated[str | None, option("LEVEL", "debug, info, warning or error.")] = None,
) -> None:
    """Protect an HTTP or gRPC service, as a proxy. Each option is also a SEMEL_* variable."""
    if context.args:
        # Not quoted: it may be a URL with a password, and this line may go to a log.
        raise ConfigError("gateway takes only options, as in --upstream URL")
    try:
        import uvloop

        from semel_server.config.load import load_as
        from semel_server.gateway.process import run
        from semel_server.gateway.settings import GatewaySettings
    except ModuleNotFoundError as error:
        raise CommandError(
            f"this command needs the `gateway` extra ({error.name} is not installed)"
        ) from None
    except ImportError as error:
        raise ConfigError(f"{error}; install the versions that semel[gateway] names") from None
    settings = load_as(GatewaySettings, context.params, os.environ)
    if abandoned := uvloop.run(run(settings, context.obj)):
        raise CommandError(f"results that could not be recorded: {abandoned}. The log names each")
