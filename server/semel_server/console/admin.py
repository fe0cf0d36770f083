"""The console's calls to AdminService, each with the token of the person who asked."""

from dataclasses import replace
from typing import Any

import grpc

from semel._for_server import Endpoint, error_from_rpc
from semel.errors import UnavailableError
from semel.v1 import admin_pb2 as pb
from semel.v1.admin_pb2_grpc import AdminServiceStub
from semel_server.console.settings import ConsoleTimings


class AdminClient:
    """Calls AdminService with one person's token. A refusal raises a `SemelError`."""

    def __init__(self, stub: AdminServiceStub, endpoint: Endpoint, timings: ConsoleTimings) -> None:
        self._stub = stub
        self._endpoint = endpoint
        self._timings = timings

    def with_token(self, token: str | None) -> "AdminClient":
        return AdminClient(self._stub, replace(self._endpoint, token=token), self._timings)

    async def namespaces(self) -> pb.NamespacesResponse:
        limit = self._timings.greeting
        found: pb.NamespacesResponse = await self._send("Namespaces", pb.NamespacesRequest(), limit)
        return found

    async def call(self, method: str, request: object) -> Any:
        return await self._send(method, request, self._timings.call)

    async def ask(self, namespace: pb.Namespace, method: str, request: object) -> tuple[Any, str]:
        """Call a method in one namespace. Returns the reply, or None and why there is none.

        It does not raise for an outage: one store that is down must not hide the others.
        """
        if trouble := _trouble_with(namespace):
            return None, trouble
        try:
            return await self.call(method, request), ""
        except UnavailableError as error:
            return None, f"It could not be read ({error})."

    async def _send(self, method: str, request: object, timeout: float) -> Any:
        send = getattr(self._stub, method)
        try:
            return await send(request, timeout=timeout, metadata=self._endpoint.metadata)
        except grpc.RpcError as failure:
            error = error_from_rpc(failure)
            # The reason that starts a message is for programs, and these words go on a page.
            error.args = (str(error).removeprefix(f"{error.reason}: "),)
            raise error from None


def _trouble_with(namespace: pb.Namespace) -> str:
    """Why this server cannot read a namespace's records, or "" if it should be able to."""
    if namespace.home:
        return f"Its records are in the region {namespace.home}. Open that region's console."
    if namespace.blocked:
        return f"The server refuses it for now: {namespace.blocked}."
    if not (namespace.store.up or namespace.missing_shards):
        cause = f" ({namespace.store.cause})" if namespace.store.cause else ""
        return f"Its store is not answering{cause}."
    return ""
