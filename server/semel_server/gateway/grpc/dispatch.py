"""The handler that every gRPC call enters."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc

from semel._for_server.grpc import KEY_METADATA, Reply
from semel._for_server.http import Problem, Refusal
from semel_server.gateway.exchange import Traffic
from semel_server.gateway.grpc.call import GrpcCall
from semel_server.gateway.grpc.catalog import MethodTypes
from semel_server.gateway.grpc.metadata import as_headers, is_valid, peer_address
from semel_server.gateway.grpc.routes import GrpcRoute, RouteGuard, to_bytes
from semel_server.gateway.grpc.schema import Schema
from semel_server.gateway.grpc.streams import pass_through
from semel_server.gateway.grpc.upstream import GrpcUpstream
from semel_server.gateway.headers import RequestHeaders
from semel_server.gateway.problems import GatewayProblem, Refused, instead_of_upstream
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.telemetry import Telemetry
from semel_server.gateway.upstream import NotSent

log = logging.getLogger(__name__)


class GrpcCallHandler(grpc.GenericRpcHandler):
    """Cleans a call's metadata, hands it to its route, sends its reply, and logs and counts it."""

    def __init__(
        self,
        settings: GatewaySettings,
        routes: Sequence[GrpcRoute],
        schema: Schema,
        upstream: GrpcUpstream,
        traffic: Traffic,
        telemetry: Telemetry,
    ) -> None:
        self._routes = routes
        self._schema = schema
        self._upstream = upstream
        self._traffic = traffic
        self._telemetry = telemetry
        self._headers = RequestHeaders(settings.believed, settings.caller_header)
        self._scheme = "https" if settings.listen_cert else "http"
        self._warned_of: set[str] = set()

    def service(self, handler_call_details: Any) -> Any:
        # Some servers run a method whose name lacks its first slash, so a route must match that.
        path = "/" + handler_call_details.method.lstrip("/")
        route = next(it for it in self._routes if it.matches(path))
        guard = route.guard if route.guard and route.guard.rules.covers(path) else None
        method = self._schema.catalog.methods.get(path)
        # A lone response leaves together with its status, which is much cheaper than a stream.
        if guard and method and not method.streams:
            handle = partial(self._handle, route, guard, path, method)
            return grpc.stream_unary_rpc_method_handler(handle, None, to_bytes)
        handle = partial(self._handle, route, guard, path, None)
        return grpc.stream_stream_rpc_method_handler(handle, None, to_bytes)

    async def _handle(
        self,
        route: GrpcRoute,
        guard: RouteGuard | None,
        path: str,
        unary: MethodTypes | None,
        _requests: object,
        context: Any,
    ) -> object:
        headers = self._headers.clean(
            as_headers(context.invocation_metadata()), peer_address(context.peer()), self._scheme
        )
        report = partial(self._telemetry.request, route.name)
        call = GrpcCall(self._traffic, path, headers, context, report)
        task = self._traffic.in_flight[call] = asyncio.create_task(self._run(call, guard, unary))
        task.add_done_callback(lambda _: self._end(call, route))
        try:
            reply = await call.reply
        except asyncio.CancelledError:  # The caller has hung up, or its deadline has passed.
            if not call.keyed:
                task.cancel()
            raise
        if reply.initial:
            await context.send_initial_metadata(tuple(reply.initial))
        context.set_trailing_metadata(tuple(reply.trailing))
        if reply.code is not grpc.StatusCode.OK:
            await context.abort(reply.code, reply.details)
        if not unary and reply.response is not None:
            return await context.write(reply.response)
        return reply.response

    async def _run(
        self, call: GrpcCall, guard: RouteGuard | None, unary: MethodTypes | None
    ) -> None:
        try:
            self._traffic.check_room()
            reply = await self._reply(call, guard, unary)
        except Refused as refused:
            reply = call.reply_to(refused)
        except NotSent as error:
            call.cause, problem = str(error), GatewayProblem.UPSTREAM_UNREACHABLE
            reply = call.reply_to(instead_of_upstream(problem, may_have_run=False)[0])
        except grpc.aio.InternalError:  # A write found that the caller had gone.
            return
        except Exception:
            log.exception("request_failed")
            reply = call.reply_to(Refused(GatewayProblem.INTERNAL, "Retry with the same key."))
        call.answer(reply)

    async def _reply(
        self, call: GrpcCall, guard: RouteGuard | None, unary: MethodTypes | None
    ) -> Reply:
        if not all(is_valid(*entry) for entry in call.metadata):
            raise Refused(GatewayProblem.MALFORMED, "Metadata must be printable ASCII, or -bin.")
        method = unary or self._schema.catalog.methods.get(call.path)
        if guard and not method:
            method = await self._new_method(call, guard)
        call.method = call.path if method else ""
        if guard and method and not method.streams:
            call.data = await self._read_request(call)
            return await guard.serve(call, method)
        if guard and method:
            self._warn_of_a_key(call)
        return await pass_through(call, self._upstream, uploads=bool(method and method.uploads))

    async def _new_method(self, call: GrpcCall, guard: RouteGuard) -> MethodTypes | None:
        """Look up a method that the catalog lacks, or refuse the call.

        Without its type, the gateway cannot even tell whether a call has a key.
        """
        try:
            if method := await self._schema.method(call.path):
                return method
            raise Refused(GatewayProblem.UNKNOWN_METHOD, "This attempt did not run.")
        except (Refused, NotSent):
            if guard.lets_through(Refusal(Problem.BODY_UNREADABLE, "")):
                return None
            raise

    async def _read_request(self, call: GrpcCall) -> bytes:
        try:
            async with asyncio.timeout(self._traffic.client_timeout):
                data = await call.context.read()
        except TimeoutError:
            raise Refused(GatewayProblem.TOO_SLOW, "It did not arrive in time.") from None
        if not isinstance(data, bytes):
            raise Refused(GatewayProblem.MALFORMED, "It has no message.")
        return data

    def _warn_of_a_key(self, call: GrpcCall) -> None:
        if call.path not in self._warned_of and KEY_METADATA in dict(call.metadata):
            self._warned_of.add(call.path)
            log.warning("streaming_method_unprotected", extra={"method": call.path})

    def _end(self, call: GrpcCall, route: GrpcRoute) -> None:
        # Only a call that was cancelled, by its caller or by the drain, has had no answer yet.
        if not call.reply.done():
            call.cause = "drained"
        call.answer(Reply(code=grpc.StatusCode.UNAVAILABLE, details="The gateway is stopping."))
        call.share.give_back(call.share.size)
        del self._traffic.in_flight[call]
        if call.late:
            self._traffic.late.discard(call)
            self._telemetry.late_request(route.name, call)
