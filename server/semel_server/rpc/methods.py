"""What every RPC goes through: the access check, parsing, error mapping and reporting."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from semel_server.core.commands import Actor
from semel_server.core.errors import INTERNAL, Reason, Refusal
from semel_server.core.observer import Observer
from semel_server.rpc.intake import Intake
from semel_server.rpc.status import Context, abort
from semel_server.service.access import Access
from semel_server.service.call import Call, Method
from semel_server.service.statuses import CODES

log = logging.getLogger(__name__)


class Methods:
    """Adds services to a server. Requests are read only once their caller is known."""

    def __init__(
        self,
        server: grpc.aio.Server,
        access: Access,
        intake: Intake,
        observer: Observer,
        where: str,
    ) -> None:
        self.services: list[str] = []
        self._server = server
        self._access = access
        self._observer = observer
        self._where = where
        self._intake = intake

    def add(self, service: ServiceDescriptor, methods: Mapping[str, Method]) -> None:
        """Every method in the proto must be given, and so must have a rule."""
        # The wire is the same as for a unary handler, which would start only after the reading.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method.name: grpc.stream_unary_rpc_method_handler(
                self._wrap(method, methods[method.name])
            )
            for method in service.methods
            if not method.client_streaming
        }
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        self._server.add_generic_rpc_handlers([generic])
        # gRPC's core keeps a queue for each registered method, so owners never wait behind Claims.
        # The other methods must stay unregistered, to share their queue with the backlog's marker.
        owners = {name: handlers[name] for name in handlers.keys() & {"Complete", "Fail", "Renew"}}
        self._server.add_registered_method_handlers(service.full_name, owners)
        self.services.append(service.full_name)

    def _wrap(
        self, descriptor: MethodDescriptor, method: Method
    ) -> Callable[[object, Context], Awaitable[bytes]]:
        name = f"{descriptor.containing_service.full_name}/{descriptor.name}"
        parse = GetMessageClass(descriptor.input_type).FromString
        malformed = f"the request is not a valid {descriptor.input_type.name}; is its text UTF-8?"
        role, handle = method
        access, observer, where = self._access, self._observer, self._where
        read = self._intake.read

        async def serve(_: object, context: Context) -> bytes:
            started = time.monotonic()
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            authorization = metadata.get("authorization", "")
            traceparent = metadata.get("traceparent", "")
            status = "CANCELLED"
            call = None
            try:
                try:
                    caller = access.admit(authorization, role)
                    data = await read(context)
                    actor = Actor(caller.name, where)
                    call = Call(
                        context.time_remaining, caller, actor, len(data), authorization, traceparent
                    )
                    response = await handle(parse(data), call)
                except Refusal as refusal:
                    response = refusal
                    observer.refused(response, None)
                except DecodeError:
                    response = Refusal(Reason.INVALID_ARGUMENT, malformed)
                    observer.refused(response, None)
                except Exception:
                    # gRPC would send the exception's text to the caller.
                    log.exception("rpc_failed", extra={"method": name})
                    response = INTERNAL
                    observer.refused(response, None)
                status = "OK" if isinstance(response, bytes) else CODES[response.reason].name
            finally:
                outcomes = call.outcomes if call else ()
                observer.rpc_finished(
                    name, status, time.monotonic() - started, traceparent, outcomes
                )
            if isinstance(response, Refusal):
                await abort(context, response)
            return response

        return serve
