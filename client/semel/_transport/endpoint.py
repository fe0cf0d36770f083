"""How to reach a server, and what its statuses mean."""

import codecs
import ipaddress
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from semel import errors

DEFAULT_ADDRESS = "127.0.0.1:50051"

StrPath = str | os.PathLike[str]

_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.service_config_disable_resolution", 1),
    # Without a pool of its own, a new channel would reuse an old one's stalled connections.
    ("grpc.use_local_subchannel_pool", 1),
    # The defaults leave a restarted server unused for up to 120 s, and a new one for 30 s.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # The server permits a ping every 5 s, also between calls.
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
)
_URL_SCHEMES = ("http://", "https://", "grpc://", "grpcs://")
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def setting(name: str) -> str | None:
    """Returns the variable SEMEL_<name>, or None if it is unset or blank."""
    return os.environ.get(f"SEMEL_{name}", "").strip() or None


@dataclass(frozen=True)
class Endpoint:
    """An address with its credentials.

    `address` is `host:port`, several of those separated by commas, or a gRPC target such as
    `dns:///semel.internal:50051`. `tls=True` alone trusts the usual root certificates. Naming
    any of the three PEM files turns TLS on.
    """

    address: str
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    tls_ca: StrPath | None = None
    tls_cert: StrPath | None = None
    tls_key: StrPath | None = None

    def __post_init__(self) -> None:
        if not self.targets or self.address.startswith(_URL_SCHEMES):
            raise errors.InvalidArgumentError(
                f"address must be host:port, such as {DEFAULT_ADDRESS}, not {self.address!r}"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise errors.InvalidArgumentError("tls_cert and tls_key must be set together")
        if self.token and not (self.token.isascii() and self.token.strip().isprintable()):
            raise errors.InvalidArgumentError("token must be printable ASCII")

    @classmethod
    def from_environment(
        cls,
        address: str | None = None,
        token: str | None = None,
        tls: bool | None = None,
        tls_ca: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
    ) -> "Endpoint":
        """Takes whatever is not given from SEMEL_ADDRESS, SEMEL_TOKEN and SEMEL_TLS*."""
        if tls is not False:
            tls_ca = tls_ca or setting("TLS_CA")
            tls_cert = tls_cert or setting("TLS_CERT")
            tls_key = tls_key or setting("TLS_KEY")
        if tls is None:
            switch = setting("TLS") or ""
            tls = _SWITCH.get(switch.lower())
            if tls is None:
                raise errors.InvalidArgumentError(f"SEMEL_TLS must be true or false: {switch!r}")
        address = address or setting("ADDRESS") or DEFAULT_ADDRESS
        return cls(address, token or setting("TOKEN"), tls, tls_ca, tls_cert, tls_key)

    @property
    def secure(self) -> bool:
        return bool(self.tls or self.tls_ca or self.tls_cert)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What each call must carry."""
        return (("authorization", f"Bearer {self.token.strip()}"),) if self.token else ()

    @property
    def targets(self) -> list[str]:
        """The gRPC targets that cover the address.

        One channel can balance over a name's records or over a list of IPv4 addresses. It has
        only one name to resolve and to check certificates against, so other lists need several.
        """
        if self.address.startswith(("ipv4:", "ipv6:")):
            return [self.address]
        parts = [part.strip() for part in self.address.split(",") if part.strip()]
        if len(parts) > 1 and not self.secure:
            addresses = [_ip_address(part) for part in parts]
            if all(isinstance(address, ipaddress.IPv4Address) for address in addresses):
                return ["ipv4:" + ",".join(parts)]
        return parts

    @property
    def stream_targets(self) -> list[str]:
        """A target for each stream that a client may have open: one for each address listed.

        A lone name gets two, since it may stand for many servers.
        """
        targets = self.targets
        scheme, _, listed = targets[0].partition(":")
        if scheme in ("ipv4", "ipv6"):
            return [f"{scheme}:{part}" for part in listed.split(",")]
        lone_name = len(targets) == 1 and not _ip_address(targets[0])
        return targets * 2 if lone_name and _host(targets[0]) not in ("localhost", "") else targets

    def credentials(self) -> grpc.ChannelCredentials | None:
        """Reads the PEM files afresh, so that a new channel picks up rotated ones."""
        if not self.secure:
            return None
        return grpc.ssl_channel_credentials(
            _read_pem("tls_ca", self.tls_ca),
            _read_pem("tls_key", self.tls_key),
            _read_pem("tls_cert", self.tls_cert),
        )

    def open(self, target: str | None = None) -> grpc.Channel:
        """Opens a channel to one of `targets`, by default the first."""
        target = target or self.targets[0]
        if credentials := self.credentials():
            return grpc.secure_channel(target, credentials, channel_options(target))
        return grpc.insecure_channel(target, channel_options(target))

    def open_async(self, target: str | None = None) -> grpc.aio.Channel:
        """As `open`, for the running event loop."""
        target = target or self.targets[0]
        if credentials := self.credentials():
            return grpc.aio.secure_channel(target, credentials, channel_options(target))
        return grpc.aio.insecure_channel(target, channel_options(target))


def _read_pem(name: str, path: StrPath | None) -> bytes | None:
    if path is None:
        return None
    try:
        pem = Path(path).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise errors.InvalidArgumentError(f"cannot read {name}: {error}") from None
    if b"-----BEGIN " not in pem:
        raise errors.InvalidArgumentError(f"{name} is not a PEM file: {path}")
    return pem


def _host(target: str) -> str:
    first = target.removeprefix("ipv4:").removeprefix("ipv6:").removeprefix("dns:").split(",")[0]
    return first.rpartition("/")[2].rpartition(":")[0].strip("[]")


def _ip_address(target: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(_host(target))
    return None


def channel_options(target: str) -> tuple[tuple[str, int | str], ...]:
    # gRPC obeys http_proxy even for loopback.
    address = _ip_address(target)
    if _host(target) == "localhost" or (address and address.is_loopback):
        return (*_OPTIONS, ("grpc.enable_http_proxy", 0))
    return _OPTIONS


_CODES = {code.value[0]: code for code in grpc.StatusCode}
_BY_REASON: dict[str, type[errors.SemelError]] = {
    "LEASE_LOST": errors.LeaseLostError,
    "ALREADY_FINISHED": errors.AlreadyFinishedError,
    "UNKNOWN_NAMESPACE": errors.UnknownNamespaceError,
}
_BY_CODE: dict[grpc.StatusCode, type[errors.SemelError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidArgumentError,
    grpc.StatusCode.UNAUTHENTICATED: errors.AuthError,
    grpc.StatusCode.PERMISSION_DENIED: errors.AuthError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.UnavailableError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.UnavailableError,
    # gRPC's core sheds load as CANCELLED, and reports a broken stream as INTERNAL or UNKNOWN.
    grpc.StatusCode.CANCELLED: errors.UnavailableError,
    grpc.StatusCode.INTERNAL: errors.UnavailableError,
    grpc.StatusCode.UNKNOWN: errors.UnavailableError,
}


def error_from_status(code: int, reason: str, message: str) -> errors.SemelError:
    """Returns the error for a status. A request may be sent again after an UnavailableError."""
    status = _CODES.get(code, grpc.StatusCode.UNKNOWN)
    error = (_BY_REASON.get(reason) or _BY_CODE.get(status, errors.SemelError))(message)
    error.code = status
    error.reason = reason or status.name
    return error


def error_from_rpc(error: grpc.RpcError) -> errors.SemelError:
    """Returns the error for a failed call. Without a reason, `reason` is the status's name."""
    reason = reason_in(error.trailing_metadata())
    return error_from_status(error.code().value[0], reason, error.details() or "")


def reason_in(trailers: Iterable[Any] | None) -> str:
    """The reason that a failed call's trailers give, if any."""
    info = error_details_pb2.ErrorInfo()
    for name, value in trailers or ():
        if name == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    return str(info.reason)
