"""The gRPC channel to the service. It resends no call that ran, and reports one never sent."""

import asyncio
import ssl
from pathlib import Path
from typing import Any

import grpc
from grpc import ChannelConnectivity

from semel._for_server.grpc import Metadata
from semel_server.config.certificates import CertificateWatcher, Contents, keep_loaded
from semel_server.core.limits import MIB
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.timings import GatewayTimings
from semel_server.gateway.upstream import NotSent, upstream_context

_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    # A retry policy in DNS would resend calls that have run. What is left is gRPC's transparent
    # retry, of a call that was never written or that the service says it did not take.
    "grpc.service_config_disable_resolution": 1,
    # Past these limits gRPC itself says RESOURCE_EXHAUSTED, which would free a key that has run.
    "grpc.max_receive_message_length": -1,
    "grpc.max_metadata_size": 16 * MIB,
    "grpc.absolute_max_metadata_size": 16 * MIB,
    # Notice soon that a service is back, even at a new address.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # A connection that a firewall has forgotten would leave its next call in doubt. Pings are no
    # remedy, since a server drops a client that sends more than it allows.
    "grpc.client_idle_timeout_ms": 30_000,
}


class GrpcUpstream:
    """Owns the channel that every call to the service uses."""

    def __init__(self, settings: GatewaySettings, timings: GatewayTimings) -> None:
        scheme, _, authority = settings.upstream.partition("://")
        self._settings = settings
        self._target = f"dns:///{authority}"
        self._connect_timeout = timings.connect
        largest = max(it.max_body for it in settings.protections.values())
        own = {
            # Despite its name, this is the time that one attempt to connect may take.
            "grpc.min_reconnect_backoff_ms": int(timings.connect * 1000),
            # A larger call that the service did not take would not be sent again, but be in doubt.
            "grpc.per_rpc_retry_buffer_size": min(int(largest) + MIB, 2**31 - 1),
        }
        self._options = list((_OPTIONS | own).items())
        # The last is in use. Calls may still be running on those with earlier certificates.
        self._channels: list[grpc.aio.Channel] = []
        self.certificates: CertificateWatcher | None = None
        if scheme == "grpcs":
            files = (settings.upstream_ca, settings.upstream_cert, settings.upstream_key)
            self.certificates = CertificateWatcher("upstream", files, self._open_with_tls)
        else:
            self._channels.append(grpc.aio.insecure_channel(self._target, self._options))

    async def connected(self, seconds: float | None = None) -> grpc.aio.Channel:
        """Return the channel once it is connected, or raise NotSent.

        A call's own failure could not show that it was never sent.
        """
        channel = self._channels[-1]
        if channel.get_state() is ChannelConnectivity.READY:
            return channel
        try:
            async with asyncio.timeout(
                min(self._connect_timeout, seconds or self._connect_timeout)
            ):
                while (state := channel.get_state(True)) is not ChannelConnectivity.READY:
                    if state is ChannelConnectivity.TRANSIENT_FAILURE:
                        raise NotSent("no connection")
                    await channel.wait_for_state_change(state)
        except TimeoutError:
            raise NotSent("TimeoutError") from None
        return channel

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    def _open_with_tls(self, contents: Contents) -> None:
        settings = self._settings
        # gRPC would accept bad files here, and fail each handshake.
        context = upstream_context(settings.upstream_ca)
        if settings.upstream_cert and settings.upstream_key:
            keep_loaded("upstream", context, settings.upstream_cert, settings.upstream_key)
        ca, cert, key = contents
        credentials = grpc.ssl_channel_credentials(ca or _system_roots(), key, cert)
        self._channels.append(grpc.aio.secure_channel(self._target, credentials, self._options))


def start_unary(
    channel: grpc.aio.Channel, method: str, data: bytes, metadata: Metadata, seconds: float | None
) -> Any:
    """Start a unary call that waits for the next connection if this one ends before it is taken.

    It would otherwise fail just like a call that has run, and leave its key in doubt.
    """
    stub: Any = channel.unary_unary(method)
    return stub(data, metadata=metadata, timeout=seconds, wait_for_ready=True)


def _system_roots() -> bytes | None:
    """The system's root certificates, or None to use those that come with gRPC."""
    path = ssl.get_default_verify_paths().cafile
    return Path(path).read_bytes() if path else None
