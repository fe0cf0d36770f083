"""Puts the gateway of a gRPC service together."""

import re
from typing import Any

import semel
from semel_server.core.errors import ConfigError
from semel_server.gateway.callers import AccountReader
from semel_server.gateway.grpc.catalog import read_descriptors
from semel_server.gateway.grpc.dispatch import GrpcCallHandler
from semel_server.gateway.grpc.listener import GrpcListener
from semel_server.gateway.grpc.proxy import GrpcProxy
from semel_server.gateway.grpc.reflection import Reflection
from semel_server.gateway.grpc.routes import (
    GrpcRoute,
    RouteGuard,
    check_routes_match,
    guard_options,
)
from semel_server.gateway.grpc.schema import ReflectedSchema, Schema
from semel_server.gateway.grpc.upstream import GrpcUpstream
from semel_server.gateway.insides.grpc_stream import check_names
from semel_server.gateway.route_settings import ProtectionSettings
from semel_server.gateway.server import Gateway


class GrpcGateway(Gateway):
    _listener: GrpcListener

    async def _prepare(self, caller: AccountReader) -> None:
        check_names()
        settings = self.settings
        self._upstream = upstream = GrpcUpstream(settings, self._timings)
        self._cleanup.push_async_callback(upstream.close)
        if upstream.certificates:
            self._keep_running(upstream.certificates.follow(self._timings.sweep))
        self._schema = schema = await self._open_schema()
        self._message_of = lambda path, value: schema.catalog.response_from_json(path, value)
        routes = [self._route(name, it, caller) for name, it in settings.protections.items()]
        if schema.catalog.methods:
            check_routes_match(routes, schema.catalog.methods)
        dispatcher = GrpcCallHandler(
            settings, routes, schema, upstream, self._traffic, self._telemetry
        )
        self._listener = GrpcListener(settings, dispatcher, self._traffic, self._timings)

    async def _listen(self) -> int:
        return await self._listener.open()

    def options(self, protection: ProtectionSettings, caller: AccountReader) -> dict[str, Any]:
        """A route's settings, as the interceptor's keywords."""
        return guard_options(protection, caller, self._timings)

    async def _open_schema(self) -> Schema:
        if self.settings.descriptors:
            return Schema(read_descriptors(self.settings.descriptors))
        reflection = Reflection(self._upstream, self._timings.types_fetch)
        schema = ReflectedSchema(reflection, self._timings)
        await schema.open()
        self._keep_running(schema.follow())
        return schema

    def _route(self, name: str, protection: ProtectionSettings, caller: AccountReader) -> GrpcRoute:
        own = self.settings.routes.get(name)
        methods = re.compile(own.expression) if own else None
        if not protection.protect:
            return GrpcRoute(name, protection, None, methods)
        proxy = GrpcProxy(self._upstream, protection.upstream_timeout, protection.upstream_deadline)
        options = self.options(protection, caller)
        try:
            guard = RouteGuard(self.client, options, proxy, self._schema, protection.max_body)
        except (TypeError, ValueError, semel.InvalidArgumentError) as error:
            raise ConfigError(f"routes.{name}: {error}" if own else str(error)) from None
        return GrpcRoute(name, protection, guard, methods)
