"""The gRPC server's socket and options."""

import socket

import grpc

from semel_server.config import Config
from semel_server.config.model import split_address
from semel_server.core.errors import ConfigError
from semel_server.core.limits import KIB, MIB
from semel_server.rpc.tls import Certificates
from semel_server.service.backlog import LONGEST_QUEUE

_OPTIONS = {
    # On by default, which lets a second server bind a taken port in silence.
    "grpc.so_reuseport": 0,
    # Above every limit of ours, so that the error for a large request can name the field.
    "grpc.max_receive_message_length": 16 * MIB,
    # The core buffers a waiting call's request up to the flow-control window, before admission can
    # count it. Probing would grow that window from 64 KiB to many MiB for every call.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 64 * KIB,
    # Clients look for new replicas only when a connection ends. The grace outlasts any wait,
    # and any stream.
    "grpc.max_connection_age_ms": 300_000,
    "grpc.max_connection_age_grace_ms": 90_000,
    # Notice callers that vanish, and let callers check on us as often.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 4_000,
    # Refusing a lone operation costs Python about half as much as serving it, so a flood of them
    # must end in the core, which can only say CANCELLED. Admission sheds from a shorter queue.
    "grpc.server.max_pending_requests": LONGEST_QUEUE * 12 // 10,
    "grpc.server.max_pending_requests_hard_limit": LONGEST_QUEUE * 13 // 10,
    # In seconds. A longer queue would serve only callers that are about to give up.
    "grpc.server_max_unrequested_time_in_server": 8,
}


def new_server() -> grpc.aio.Server:
    return grpc.aio.server(options=list(_OPTIONS.items()))


def bind(setting: str, address: str) -> socket.socket:
    """A listening socket, or a ConfigError that says why there can be none."""
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise ConfigError(f"{setting}: cannot listen on {address}: {cause}") from None


def listen(server: grpc.aio.Server, config: Config) -> str:
    """Bind the server, and return its address with the port that it got."""
    credentials = None
    if config.tls_cert and config.tls_key:
        certificates = Certificates(config.tls_cert, config.tls_key, config.tls_client_ca)
        credentials = certificates.credentials()
    host = config.listen.rpartition(":")[0] or "0.0.0.0"
    return f"{host}:{add_port(server, config.listen, credentials)}"


def add_port(
    server: grpc.aio.Server, listen: str, credentials: grpc.ServerCredentials | None
) -> int:
    bind("listen", listen).close()  # gRPC would print its own error, and give no cause
    address = f"{listen.rpartition(':')[0] or '0.0.0.0'}:{split_address(listen)[1]}"
    try:
        if credentials:
            return server.add_secure_port(address, credentials)
        return server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"listen: cannot listen on {listen}") from None
