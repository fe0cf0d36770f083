"""Routes: which methods each matches, and the interceptor's guard that protects them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message

import semel
from semel._for_server.grpc import GrpcGuard, GrpcRules, Reply, refuse
from semel._for_server.http import Problem, Refusal
from semel_server.core.errors import ConfigError
from semel_server.gateway.callers import AccountReader
from semel_server.gateway.grpc.call import GrpcCall
from semel_server.gateway.grpc.catalog import MethodTypes
from semel_server.gateway.grpc.proxy import GrpcProxy
from semel_server.gateway.grpc.schema import Schema
from semel_server.gateway.grpc.settings import verdicts_by_code
from semel_server.gateway.labels import OWN_LABELS, LabelTable
from semel_server.gateway.problems import GatewayProblem, Refused
from semel_server.gateway.route_settings import ProtectionSettings
from semel_server.gateway.routes import shared_options
from semel_server.gateway.timings import GatewayTimings
from semel_server.gateway.upstream import NotSent

# The current call. The guard passes no metadata to a labels function, so that reads it here.
_call: ContextVar[GrpcCall] = ContextVar("semel.grpc_call")


class RouteGuard(GrpcGuard):
    """Protects one route's calls as the interceptor does, with the proxy as their handler.

    It parses requests with the service's own types.
    """

    def __init__(
        self,
        client: semel.AsyncClient,
        options: Mapping[str, Any],
        proxy: GrpcProxy,
        schema: Schema,
        max_body: int,
    ) -> None:
        super().__init__(client, semel.AsyncClient, GrpcRules(**options))
        self._proxy = proxy
        self._schema = schema
        self._max_body = max_body
        self._handler: Any = grpc.unary_unary_rpc_method_handler(proxy, None, to_bytes)

    async def serve(self, call: GrpcCall, method: MethodTypes) -> Reply:
        """Answer a unary call, whose request has been read."""
        reply = None
        try:
            request = await self._schema.request(call.path, method, call.data)
            if request is None:  # Its `request_id` cannot be read either.
                name = method.request.DESCRIPTOR.full_name
                raise Refusal(Problem.BODY_UNREADABLE, f"It is not a {name}.")
            if isinstance(key := self.key(request, call), str):
                await self._admit(call, request)
        except (Refusal, Refused, NotSent) as error:
            if not self.lets_through(_as_refusal(error)):
                if isinstance(error, Refusal):
                    return refuse(error)
                raise
        else:
            if isinstance(key, str):
                call.has_key = True
                _call.set(call)
                reply = await self.answer(self._handler, call.path, key, request, call)
            else:
                reply = key
        return reply or await self._proxy(call)

    async def run(self, handler: Any, request: object, context: Any) -> Reply:
        return await self._proxy(context)

    def types(self) -> DescriptorPool:
        return self._schema.catalog.pool

    async def _admit(self, call: GrpcCall, request: Message) -> None:
        if len(call.data) > self._max_body:
            raise Refusal(Problem.BODY_TOO_LARGE, f"The limit is {self._max_body:,} bytes.")
        if not call.share.try_take(len(call.data)):
            raise Refused(GatewayProblem.BUSY, "This attempt did not run. Retry with the same key.")
        await self._schema.learn_packed_types(request)


@dataclass(frozen=True)
class GrpcRoute:
    name: str
    protection: ProtectionSettings
    guard: RouteGuard | None
    """None where nothing is protected."""
    methods: re.Pattern[str] | None
    """None matches every method."""

    def matches(self, path: str) -> bool:
        return self.methods is None or self.methods.fullmatch(path) is not None


def guard_options(
    protection: ProtectionSettings, caller: AccountReader, timings: GatewayTimings
) -> dict[str, Any]:
    options = shared_options(protection, caller, timings)
    account = options["caller"]
    options["caller"] = lambda call: account({"headers": call.headers})
    if protection.classify is not None:
        options["classify"] = verdicts_by_code(protection.classify).get
    options["labels"] = OWN_LABELS
    if protection.labels:
        options["labels"] = partial(_labels, LabelTable(protection.labels))
    return options


def _labels(table: LabelTable, _method: str, request: Any) -> dict[str, str]:
    def document() -> object:
        # A message has no JSON form if it packs an unknown type, or a time that is out of range.
        with suppress(json_format.Error, TypeError, ValueError, DecodeError):
            pool = request.DESCRIPTOR.file.pool
            return json_format.MessageToDict(
                request, preserving_proto_field_name=True, descriptor_pool=pool
            )
        return None

    return table.values(dict(_call.get().metadata).get, document)


def check_routes_match(routes: list[GrpcRoute], methods: Mapping[str, MethodTypes]) -> None:
    """Raise ConfigError for a route that matches none of the service's unary methods.

    A misspelt method would go without its route's protection, and nothing would show it.
    """
    unary = [path for path, method in methods.items() if not method.streams]
    for route in routes:
        if route.guard and route.methods and not any(map(route.matches, unary)):
            raise ConfigError(
                f"routes.{route.name}.path: matches none of the service's unary methods, which"
                f" are {', '.join(sorted(it for it in unary if not it.startswith('/grpc.')))}"
            )


def to_bytes(response: Any) -> bytes:
    """Serialise a response, unless it is bytes already.

    A replay's response is a message if this process happens to know its type.
    """
    return response if isinstance(response, bytes) else bytes(response.SerializeToString())


def _as_refusal(error: Exception) -> Refusal:
    """Convert an error to a Refusal. An observing route treats the gateway's own as an outage."""
    return error if isinstance(error, Refusal) else Refusal(Problem.UNAVAILABLE, "")
