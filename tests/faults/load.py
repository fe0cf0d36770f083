"""A cheap source of load: each new key is claimed, then completed."""

import asyncio
import itertools
import random
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Self

from semel.v1 import idempotency_pb2 as pb
from tests.faults.flood import Connection, call_headers, connect

# In seconds. The deadline is the Python client's default.
DEADLINE = 10.0
_RESEND_AFTER = 0.1
_CONNECTIONS = 4
_SERIAL = "#" * 12
_RESULT = pb.Result(code=201, body=b"ok")


class Pacing(ABC):
    """When a load sends its next request of `size` Claims."""

    size: int

    async def offer(self, rate: float) -> None:
        """Claim `rate` keys a second, whatever becomes of them, until cancelled."""
        clock = asyncio.get_running_loop().time
        started, sent = clock(), 0
        while True:
            while sent * self.size < (clock() - started) * rate:
                sent += 1
                self._claim(lambda: None)
            await asyncio.sleep(0.005)

    def keep_busy(self, callers: int) -> None:
        """Add callers that each start again as soon as they are done."""
        for _ in range(callers):
            self._claim(partial(self.keep_busy, 1))

    @abstractmethod
    def _claim(self, done: Callable[[], None]) -> None: ...


class Load(Pacing):
    """Sends `size` operations a call. A Complete that is shed is sent again, and a Claim is not."""

    def __init__(self, address: str, namespace: str, size: int) -> None:
        self.size = size
        # Operations by how they ended: "OK" or the name of a status.
        self.claims: Counter[str] = Counter()
        self.completes: Counter[str] = Counter()
        self._address = address
        self._namespace = namespace
        self._serials = itertools.count()
        self._connections: list[Connection] = []
        self._headers = {
            name: call_headers(name, DEADLINE) for name in ("Claim", "Complete", "Batch")
        }
        self._scope = uuid.uuid4().hex[:4]
        claims = [
            pb.ClaimRequest(
                namespace=namespace, scope=self._scope, key=f"{_SERIAL}{i}", fingerprint="f"
            )
            for i in range(size)
        ]
        batch = pb.BatchRequest(operations=[pb.Operation(claim=claim) for claim in claims])
        self._claim_template = (batch if size > 1 else claims[0]).SerializeToString()

    async def __aenter__(self) -> Self:
        self._connections = [await connect(self._address) for _ in range(_CONNECTIONS)]
        return self

    async def __aexit__(self, *exception: object) -> None:
        while self._connections:
            self._connections.pop().close()

    def _call(self, method: str, request: bytes, on_reply: Callable[[bytes | str], None]) -> None:
        if self._connections:
            headers = self._headers["Batch" if self.size > 1 else method]
            random.choice(self._connections).call(headers, request, on_reply)

    def _claim(self, done: Callable[[], None]) -> None:
        serial = f"{next(self._serials):012}"

        def on_reply(reply: bytes | str) -> None:
            if isinstance(reply, str):
                self.claims[reply] += self.size
                done()
                return
            if self.size > 1:
                tokens = [one.claim.token for one in pb.BatchResponse.FromString(reply).replies]
            else:
                tokens = [pb.ClaimResponse.FromString(reply).token]
            granted = {f"{serial}{i}": token for i, token in enumerate(tokens) if token}
            self.claims["OK"] += len(granted)
            if self.size > 1:
                self.claims.update(_errors(reply))
            self._complete(granted, done)

        self._call(
            "Claim", self._claim_template.replace(_SERIAL.encode(), serial.encode()), on_reply
        )

    def _complete(self, granted: dict[str, str], done: Callable[[], None]) -> None:
        if not granted:
            done()
            return
        batch = pb.BatchRequest()
        for key, token in granted.items():
            batch.operations.add().complete.CopyFrom(
                pb.CompleteRequest(
                    namespace=self._namespace,
                    scope=self._scope,
                    key=key,
                    token=token,
                    result=_RESULT,
                )
            )

        def on_reply(reply: bytes | str) -> None:
            if isinstance(reply, str):
                left = granted
                self.completes[reply] += len(left)
            elif self.size > 1:
                replies = zip(granted, pb.BatchResponse.FromString(reply).replies, strict=True)
                left = {key: granted[key] for key, one in replies if one.HasField("error")}
                self.completes.update(_errors(reply) if left else ())
            else:
                left = {}
            self.completes["OK"] += len(granted) - len(left)
            if left:
                pause = _RESEND_AFTER * random.uniform(0.5, 1.5)
                asyncio.get_running_loop().call_later(pause, self._complete, left, done)
            else:
                done()

        request = batch if self.size > 1 else batch.operations[0].complete
        self._call("Complete", request.SerializeToString(), on_reply)


def _errors(response: bytes) -> list[str]:
    replies = pb.BatchResponse.FromString(response).replies
    return [
        "RESOURCE_EXHAUSTED" if one.error.reason == "OVERLOADED" else one.error.reason
        for one in replies
        if one.HasField("error")
    ]
