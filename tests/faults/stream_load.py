"""`load.Load` over streams. Only the server's not reading holds this sender back."""

import asyncio
import itertools
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from typing import Self

import grpc

from semel.v1 import idempotency_pb2 as pb
from tests.faults.load import DEADLINE, Pacing

_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_SERIAL = "#" * 12
# Added to the id of a Claim, to make that of its Complete.
_COMPLETING = 2**40
_RESULT = pb.Result(code=201, body=b"ok")


class StreamLoad(Pacing):
    """Sends `size` Claims a request, and Completes before any Claim that is still queued.

    A Claim that has queued here for half its deadline is given up, as "QUEUED_TOO_LONG".
    """

    def __init__(self, address: str, namespace: str, size: int, streams: int) -> None:
        self.size = size
        # Operations by how they ended: "OK" or a reason.
        self.claims: Counter[str] = Counter()
        self.completes: Counter[str] = Counter()
        self._address = address
        self._streams = streams
        self._names = {"namespace": namespace, "scope": uuid.uuid4().hex[:4]}
        self._serials = itertools.count()
        # Each request that is yet to be sent: when it was offered, and who to tell of its end.
        self._offered: deque[tuple[float, Callable[[], None]]] = deque()
        # By a request's serial: its keys that have not ended, and who to tell when all have.
        self._left: dict[int, int] = {}
        self._done: dict[int, Callable[[], None]] = {}
        self._wakeups = [asyncio.Event() for _ in range(streams)]
        self._template = pb.StreamRequest()
        for i in range(size):
            claim = pb.ClaimRequest(**self._names, key=f"{_SERIAL}{i}", fingerprint="f")
            self._template.operations.add(
                operation={"claim": claim}, timeout_ms=int(DEADLINE * 500)
            )

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._keep_stream(event)) for event in self._wakeups]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def _claim(self, done: Callable[[], None]) -> None:
        self._offered.append((time.monotonic(), done))
        self._wakeups.append(wakeup := self._wakeups.pop(0))
        wakeup.set()

    async def _keep_stream(self, wakeup: asyncio.Event) -> None:
        """What a stream leaves unanswered when the server ends it is not sent again."""
        async with grpc.aio.insecure_channel(self._address, _OPTIONS) as channel:
            while True:
                call = channel.stream_stream("/semel.v1.IdempotencyService/Stream")()
                completes: deque[pb.StreamRequest] = deque()
                writing = asyncio.create_task(self._write(call, completes, wakeup))
                try:
                    async for data in call:
                        self._read(data, completes)
                        wakeup.set()
                finally:
                    writing.cancel()

    async def _write(
        self,
        call: grpc.aio.StreamStreamCall[bytes, bytes],
        completes: deque[pb.StreamRequest],
        wakeup: asyncio.Event,
    ) -> None:
        while True:
            if completes:
                await call.write(completes.popleft().SerializeToString())
            elif self._offered:
                if data := self._next_claims():
                    await call.write(data)
            else:
                wakeup.clear()
                await wakeup.wait()

    def _next_claims(self) -> bytes:
        offered_at, done = self._offered.popleft()
        if time.monotonic() - offered_at > DEADLINE / 2:
            self.claims["QUEUED_TOO_LONG"] += self.size
            done()
            return b""
        serial = next(self._serials)
        self._left[serial], self._done[serial] = self.size, done
        for number, entry in enumerate(self._template.operations, serial * self.size):
            entry.id = number
        return self._template.SerializeToString().replace(_SERIAL.encode(), b"%012d" % serial)

    def _read(self, data: bytes, completes: deque[pb.StreamRequest]) -> None:
        """Counts a response's replies. Queues the Completes for its grants."""
        for entry in pb.StreamResponse.FromString(data).replies:
            reply, (serial, i) = entry.reply, divmod(entry.id % _COMPLETING, self.size)
            counts = self.completes if entry.id >= _COMPLETING else self.claims
            counts[reply.error.reason or "OK"] += 1
            if token := reply.claim.token:
                if not completes or len(completes[-1].operations) == 1000:
                    completes.append(pb.StreamRequest())
                add = completes[-1].operations.add
                add(id=entry.id + _COMPLETING).operation.complete.CopyFrom(
                    pb.CompleteRequest(
                        **self._names, key=f"{serial:012}{i}", token=token, result=_RESULT
                    )
                )
                continue
            self._left[serial] -= 1
            if not self._left[serial]:
                del self._left[serial]
                self._done.pop(serial)()
