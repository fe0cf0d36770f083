"""What every RPC goes through: the access check, parsing, error mapping and reporting."""

import logging
import math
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
from semel_server.service.access import Access, Role
from semel_server.service.call import Call, Method
from semel_server.service.reply_budget import NO_ROOM, SMALL_REPLY, ReplyAccount, ReplyBudget
from semel_server.service.reporting import report
from semel_server.service.statuses import CODES

log = logging.getLogger(__name__)

StreamHandler = Callable[[object, Context], Awaitable[None]]

# gRPC's core keeps a queue for each registered method, so these never wait behind Claims. The
# other methods must stay unregistered, to share their queue with the backlog's marker.
_OWN_QUEUE = {"Complete", "Fail", "Renew", "Stream"}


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
        self.access = access
        self.observer = observer
        self.where = where
        self.reply_budget = ReplyBudget()
        self._server = server
        self._intake = intake

    def add(
        self,
        service: ServiceDescriptor,
        methods: Mapping[str, Method],
        streams: Mapping[str, StreamHandler] | None = None,
    ) -> None:
        """Every method in the proto must be given, and so must have a rule."""
        # The wire is the same as for a unary handler, which would start only after the reading.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method.name: grpc.stream_stream_rpc_method_handler((streams or {})[method.name])
            if method.client_streaming
            else grpc.stream_unary_rpc_method_handler(self._wrap(method, methods[method.name]))
            for method in service.methods
        }
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        self._server.add_generic_rpc_handlers([generic])
        registered = {name: handlers[name] for name in handlers.keys() & _OWN_QUEUE}
        self._server.add_registered_method_handlers(service.full_name, registered)
        self.services.append(service.full_name)

    def _wrap(
        self, descriptor: MethodDescriptor, method: Method
    ) -> Callable[[object, Context], Awaitable[bytes]]:
        name = f"{descriptor.containing_service.full_name}/{descriptor.name}"
        parse = GetMessageClass(descriptor.input_type).FromString
        role, handle = method
        observer = self.observer

        async def serve(_: object, context: Context) -> bytes:
            started = time.monotonic()
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            status = "CANCELLED"
            call = None
            try:
                try:
                    call, request = await self._receive(context, metadata, role, parse)
                    response = await handle(request, call)
                    if isinstance(response, bytes):
                        _hold_until_sent(response, call)
                except Refusal as refusal:
                    response = refusal.with_traceback(None)
                    report(observer, None, response)
                except DecodeError:
                    response = malformed(descriptor.input_type.name)
                    report(observer, None, response)
                except Exception:
                    # gRPC would send the exception's text to the caller.
                    log.exception("rpc_failed", extra={"method": name})
                    response = INTERNAL
                    report(observer, None, response)
                status = "OK" if isinstance(response, bytes) else CODES[response.reason].name
            finally:
                # An abort leaves this frame in a cycle, which may not be collected for long.
                request = None
                outcomes, command = (call.outcomes, call.command) if call else ((), None)
                seconds = time.monotonic() - started
                observer.rpc_finished(name, status, seconds, metadata, outcomes, command)
                if call is not None and status == "OK" and call.replies.held:
                    context.add_done_callback(call.replies.close)  # type: ignore[arg-type]
                elif call is not None:
                    call.replies.close()
            if isinstance(response, Refusal):
                call = command = None
                await abort(context, response)
            return response

        return serve

    async def _receive(
        self, context: Context, metadata: dict[str, Any], role: Role, parse: Callable[[bytes], Any]
    ) -> tuple[Call, Any]:
        authorization = metadata.get("authorization", "")
        caller = self.access.admit(authorization, role)
        data = await self._intake.read(context)
        left = context.time_remaining()
        deadline = math.inf if left is None else time.monotonic() + left
        actor = Actor(caller.name, self.where)
        replies = ReplyAccount(self.reply_budget, (context.peer(), caller.name), caller.name)
        call = Call(deadline, caller, actor, len(data), authorization, metadata, replies)
        return call, parse(data)


def malformed(message_name: str) -> Refusal:
    return Refusal(
        Reason.INVALID_ARGUMENT, f"the request is not a valid {message_name}; is its text UTF-8?"
    )


def _hold_until_sent(response: bytes, call: Call) -> None:
    """Charge the budget what the response really takes. One that decided nothing may be refused."""
    replies = call.replies
    if len(response) <= SMALL_REPLY:
        replies.adjust(-replies.held)
    elif call.outcomes or replies.has_room:
        replies.adjust(len(response) - replies.held)
    else:
        raise Refusal(NO_ROOM.reason, NO_ROOM.message)
