"""A plain client of the Stream call, which resends nothing and hides no failure."""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

import grpc

from semel.v1 import idempotency_pb2 as pb
from tests.faults.history import NO_ANSWER, Answer, Request
from tests.faults.messages import decode_reply, encode

# In seconds: how long a message collects operations.
_LINGER = 0.02


class Stream:
    """One stream at a time to one server. When it ends, whatever it still owed has no answer."""

    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._ids = itertools.count(1)
        self._unsent = pb.StreamRequest()
        self._owed: dict[int, asyncio.Future[Answer]] = {}
        self._running: asyncio.Task[None] | None = None

    async def ask(self, request: Request, timeout: float) -> Answer:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        name, message = encode(request)
        number = next(self._ids)
        operation = pb.Operation(**{name: message})
        self._unsent.operations.add(id=number, operation=operation, timeout_ms=int(timeout * 1000))
        loop = asyncio.get_running_loop()
        answer = self._owed[number] = loop.create_future()
        timer = loop.call_later(timeout, self._settle, number, NO_ANSWER)
        try:
            return await answer
        finally:
            timer.cancel()

    async def close(self) -> None:
        if self._running is not None:
            self._running.cancel()
            await asyncio.wait([self._running])

    async def _run(self) -> None:
        await asyncio.sleep(_LINGER)  # or a server that is down would be asked without pause
        call = self._stub.Stream()
        writing = asyncio.create_task(self._write(call))
        try:
            with suppress(grpc.aio.AioRpcError):
                while (response := await call.read()) is not grpc.aio.EOF:
                    for reply in response.replies:
                        self._settle(reply.id, decode_reply(reply.reply))
        finally:
            writing.cancel()
            call.cancel()
            self._unsent = pb.StreamRequest()
            for number in list(self._owed):
                self._settle(number, NO_ANSWER)

    async def _write(self, call: Any) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                request, self._unsent = self._unsent, pb.StreamRequest()
                # What piled up behind a stalled write may no longer fit in a message.
                if wanted := [op for op in request.operations if op.id in self._owed]:
                    await call.write(pb.StreamRequest(operations=wanted))
                await asyncio.sleep(_LINGER)

    def _settle(self, number: int, answer: Answer) -> None:
        if (owed := self._owed.pop(number, None)) and not owed.done():
            owed.set_result(answer)
