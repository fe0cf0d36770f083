"""The interface of a connection to another region."""

from collections.abc import Sequence
from typing import Protocol

from semel.v1 import peer_pb2


class Peer(Protocol):
    """Another region, as `rpc.peer_client` reaches it. A failed call raises grpc.RpcError."""

    name: str

    async def forward(
        self, request: peer_pb2.ForwardRequest, timeout: float, metadata: Sequence[tuple[str, str]]
    ) -> peer_pb2.ForwardResponse: ...

    async def describe(
        self, namespaces: list[str], timeout: float
    ) -> peer_pb2.DescribeResponse: ...

    def reload_certificates(self) -> None: ...

    async def close(self) -> None: ...
