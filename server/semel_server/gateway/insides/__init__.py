"""The gateway's code that depends on undocumented parts of uvicorn, aiohttp and grpcio.

`listener` and `connection` serve clients, with uvicorn's protocol and httptools' parser. `pool`
reaches the upstream, with aiohttp, and `grpc_stream` writes to a gRPC one. Each checks at start
that the names which it needs are there.
"""

from importlib.metadata import version

from semel_server.core.errors import ConfigError


def require(library: str, owner: object, names: str) -> None:
    """Stop the start if `owner` lacks one of these attributes.

    Python would not complain: to set a renamed attribute, or override a renamed method, does
    nothing. A bound or a safeguard would then be gone in silence.
    """
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        kind = owner if isinstance(owner, type) else type(owner)
        raise ConfigError(
            f"the gateway cannot use {library} {version(library)}, whose {kind.__name__} has no"
            f" {', '.join(missing)}; install the versions that semel[gateway] names"
        )
