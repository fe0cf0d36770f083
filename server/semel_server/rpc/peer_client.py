"""The connection to another region."""

import asyncio
from collections.abc import Sequence

import grpc

from semel._for_server import Endpoint
from semel.errors import InvalidArgumentError
from semel.v1 import peer_pb2, peer_pb2_grpc
from semel_server.config.certificates import CertificateWatcher, Contents
from semel_server.config.model import Config, RegionConfig
from semel_server.core.errors import ConfigError


class PeerClient:
    """Uses TLS if this server does, and then presents this server's own certificate."""

    def __init__(self, name: str, region: RegionConfig, config: Config) -> None:
        self.name = name
        authority = region.tls_ca or config.tls_client_ca
        secure = bool(config.tls_cert or authority)
        self._endpoint = Endpoint(
            region.address,
            tls=secure,
            tls_ca=authority,
            tls_cert=config.tls_cert,
            tls_key=config.tls_key,
        )
        self._retired: set[asyncio.Task[None]] = set()
        paths = (authority, config.tls_cert, config.tls_key)
        self._certificates = CertificateWatcher(f"regions.{name}", paths, self._connect)

    async def close(self) -> None:
        await self._channel.close()

    async def forward(
        self, request: peer_pb2.ForwardRequest, timeout: float, metadata: Sequence[tuple[str, str]]
    ) -> peer_pb2.ForwardResponse:
        response: peer_pb2.ForwardResponse = await self._stub.Forward(
            request, timeout=timeout, metadata=metadata
        )
        return response

    async def describe(self, namespaces: list[str], timeout: float) -> peer_pb2.DescribeResponse:
        request = peer_pb2.DescribeRequest(namespaces=namespaces)
        response: peer_pb2.DescribeResponse = await self._stub.Describe(request, timeout=timeout)
        return response

    def reload_certificates(self) -> None:
        """Reconnect if the files have changed. Calls in flight end on the old channel."""
        old = self._channel
        if self._certificates.reload():
            closing = asyncio.create_task(old.close(grace=90))
            self._retired.add(closing)
            closing.add_done_callback(self._retired.discard)

    def _connect(self, _: Contents) -> None:
        try:
            self._channel: grpc.aio.Channel = self._endpoint.open_async()
        except (OSError, InvalidArgumentError) as error:
            raise ConfigError(f"regions.{self.name}: {error}") from None
        self._stub = peer_pb2_grpc.PeerServiceStub(self._channel)
