"""Reads descriptors from a service's reflection."""

import asyncio
from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc import StatusCode
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from semel_server.gateway.grpc.upstream import GrpcUpstream
from semel_server.gateway.upstream import NotSent

# The two versions have the same messages. Python's servers have only the second.
_METHODS = [
    f"/grpc.reflection.{it}.ServerReflection/ServerReflectionInfo" for it in ("v1", "v1alpha")
]
_REFUSALS = {StatusCode.UNIMPLEMENTED, StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED}


class NoReflection(Exception):
    """The service is up, and has no reflection that the gateway may use."""


class Reflection:
    """A client of the service's gRPC reflection.

    Its methods raise NoReflection, or NotSent if the service gives no answer.
    """

    def __init__(self, upstream: GrpcUpstream, timeout: float) -> None:
        self._upstream = upstream
        self._timeout = timeout

    async def services(self) -> list[str]:
        [answer] = await self._ask([ServerReflectionRequest(list_services="*")])
        return [service.name for service in answer.list_services_response.service]

    async def files(self, symbols: Iterable[str]) -> dict[str, FileDescriptorProto]:
        """The files that define these services or messages, and all that they import, by name."""
        files: dict[str, FileDescriptorProto] = {}
        asked: set[str] = set()
        questions = [ServerReflectionRequest(file_containing_symbol=name) for name in symbols]
        while questions:
            for answer in await self._ask(questions):
                found = answer.file_descriptor_response.file_descriptor_proto
                files |= {file.name: file for file in map(FileDescriptorProto.FromString, found)}
            imported = {name for file in files.values() for name in file.dependency}
            lacking = imported - files.keys() - asked
            asked |= lacking
            questions = [ServerReflectionRequest(file_by_filename=name) for name in lacking]
        return files

    async def _ask(self, questions: list[Any]) -> list[Any]:
        channel = await self._upstream.connected()
        return await asyncio.gather(*(self._ask_one(channel, it) for it in questions))

    async def _ask_one(self, channel: grpc.aio.Channel, question: Any) -> Any:
        """Send one reflection request, in whichever version the service has.

        A stream of one question and one answer is a unary call on the wire.
        """
        for method in _METHODS:
            stub: Any = channel.unary_unary(method, None, ServerReflectionResponse.FromString)
            try:
                answer = await stub(question.SerializeToString(), timeout=self._timeout)
            except grpc.aio.AioRpcError as error:
                code = error.code()
                if code not in _REFUSALS:
                    raise NotSent(f"reflection: {code.name}") from None
                if code is not StatusCode.UNIMPLEMENTED:
                    break
            else:
                return answer or ServerReflectionResponse()
        raise NoReflection(code.name)
