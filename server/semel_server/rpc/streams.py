"""The Stream RPC: reading, writing, and when a stream ends."""

import asyncio
import logging
import math
import random
import time
from typing import Any

from google.protobuf.message import DecodeError

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.commands import Actor
from semel_server.core.errors import INTERNAL, Refusal
from semel_server.rpc.methods import Methods, malformed
from semel_server.rpc.status import Context, abort
from semel_server.service.access import Role
from semel_server.service.call import Call
from semel_server.service.dispatch import Dispatcher
from semel_server.service.jobs import check_size
from semel_server.service.reply_budget import ReplyAccount
from semel_server.service.reporting import report
from semel_server.service.statuses import CODES
from semel_server.service.stream import ServedStream

log = logging.getLogger(__name__)

_METHOD = "semel.v1.IdempotencyService/Stream"
# In seconds. gRPC does not tell a handler that its connection has reached its maximum age. So a
# stream ends within the grace that follows it, whenever it began.
LONGEST_LIFE = 60.0
# In seconds: how often streams are checked for their age and their token.
_CHECK_INTERVAL = 0.5


class _OpenStream:
    """A stream, and the task that reads its requests."""

    def __init__(self, stream: ServedStream, authorization: str, ends_at: float) -> None:
        self.stream = stream
        self.authorization = authorization
        self.ends_at = ends_at
        self.reading: asyncio.Task[Refusal | None] | None = None

    def end(self) -> None:
        """Answer what has been taken, and take no more."""
        if self.reading is not None:
            self.reading.cancel()
        self.stream.stop_taking(hurry=True)


class Streams:
    """Serves every stream. The server calls `drain` when it stops."""

    def __init__(self, methods: Methods, dispatcher: Dispatcher) -> None:
        self.longest_life = LONGEST_LIFE
        self._methods = methods
        self._dispatcher = dispatcher
        self._open: set[_OpenStream] = set()
        self._draining = False
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._open)

    def drain(self) -> None:
        self._draining = True
        for opened in self._open:
            opened.end()

    async def serve(self, _: object, context: Context) -> None:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        try:
            await self._serve(context, metadata.get("authorization", ""))
        except Refusal as refusal:
            observer = self._methods.observer
            report(observer, None, refusal)
            observer.rpc_finished(_METHOD, CODES[refusal.reason].name, 0.0, metadata, (), None)
            await abort(context, refusal)

    async def _serve(self, context: Context, authorization: str) -> None:
        methods = self._methods
        caller = methods.access.admit(authorization, Role.READ)
        if self._draining:
            return
        await context.send_initial_metadata(())
        replies = ReplyAccount(methods.reply_budget, object(), caller.name)
        stream = ServedStream(self._dispatcher, methods.observer, replies)
        # Streams that were opened together, as after a restart, do not all end together.
        life = self.longest_life * random.uniform(0.9, 1.0)
        opened = _OpenStream(stream, authorization, time.monotonic() + life)
        reading = opened.reading = asyncio.create_task(self._read(context, opened))
        self._open.add(opened)
        self._check_later()
        try:
            while not stream.finished:
                if (response := stream.next_response()) is not None:
                    await context.write(response)
                    stream.sent()
                    del response
                else:
                    await stream.until_writable()
        except Exception:
            # gRPC raises an error of its own making for a write to a caller that has gone.
            return
        finally:
            reading.cancel()
            self._open.remove(opened)
            stream.close()
        if reading.done() and not reading.cancelled() and (refusal := reading.result()):
            raise Refusal(refusal.reason, refusal.message)

    async def _read(self, context: Context, opened: _OpenStream) -> Refusal | None:
        """Returns what was wrong with the last request, if anything."""
        hurry = True
        try:
            while True:
                if opened.stream.full:
                    await opened.stream.until_ready()
                data = await context.read()
                if not isinstance(data, bytes):
                    hurry = False
                    return None
                if not await self._take(opened, data):
                    return None
                del data
                # Asking gRPC for the next request is slow. After one turn of the loop this one is
                # on its way to Redis or the store, and the asking then delays nothing.
                await asyncio.sleep(0)
        except Refusal as refusal:
            return Refusal(refusal.reason, refusal.message)
        except Exception:
            # gRPC would send the exception's text to the caller.
            log.exception("rpc_failed", extra={"method": _METHOD})
            return INTERNAL
        finally:
            opened.stream.stop_taking(hurry=hurry)

    async def _take(self, opened: _OpenStream, data: bytes) -> bool:
        """False if the token has been revoked. The next stream is then told why."""
        try:
            caller = self._methods.access.admit(opened.authorization, Role.READ)
        except Refusal:
            return False
        check_size(len(data))
        try:
            request = pb.StreamRequest.FromString(data)
        except DecodeError:
            raise malformed("StreamRequest") from None
        actor, replies = Actor(caller.name, self._methods.where), opened.stream.replies
        call = Call(math.inf, caller, actor, len(data), opened.authorization, {}, replies)
        await opened.stream.take(request, call)
        return True

    def _check_later(self) -> None:
        if self._open and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_INTERVAL, self._check)

    def _check(self) -> None:
        self._timer = None
        now = time.monotonic()
        for opened in self._open:
            try:
                self._methods.access.admit(opened.authorization, Role.READ)
            except Refusal:
                opened.ends_at = now
            if opened.ends_at <= now or self._draining:
                opened.end()
        self._check_later()
