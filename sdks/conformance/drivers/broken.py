"""A client with the usual mistakes, which shows that the suite can fail. Copy nothing from it."""

import asyncio
import json
import os
from types import SimpleNamespace
from typing import Any

import grpc

import semel
from sdks.conformance.drivers.python import Driver, Message
from semel.fingerprint import value_fingerprint
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub

_REFUSALS = {pb.OUTCOME_MISMATCH: semel.MismatchError, pb.OUTCOME_HELD: semel.OutcomeUnknownError}


class BrokenDriver(Driver):
    """It also never renews, never resends an ending, and forgets a Claim that is cancelled."""

    def open(self, command: Message) -> None:
        super().open(command)
        address = os.environ["SEMEL_ADDRESS"].split(",")[0]
        channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.stub = IdempotencyServiceStub(channel)

    async def once(self, call: str, command: Message) -> Any:
        try:
            return await self.run(call, command)
        except grpc.aio.AioRpcError as error:
            raise semel.UnavailableError(error.details()) from None

    async def run(self, call: str, command: Message) -> Any:
        # Mistake: the operation is not escaped.
        scope = ":".join(filter(None, (command["operation"], command["scope"])))
        name = {"scope": scope, "key": command["key"]}
        # Mistake: integers become doubles.
        fingerprint = value_fingerprint(json.loads(command["payload"], parse_int=float))
        request = pb.ClaimRequest(**name, fingerprint=fingerprint, on_unknown=pb.ON_UNKNOWN_HOLD)
        try:
            claim = await self.stub.Claim(request)
        except grpc.aio.AioRpcError:
            claim = await self.stub.Claim(request)  # Mistake: with no attempt_id.
        if claim.outcome == pb.OUTCOME_REPLAY:
            return json.loads(claim.result.body or "null")
        if claim.outcome in _REFUSALS:
            raise _REFUSALS[claim.outcome]("refused")
        # Mistake: any other outcome counts as a grant.
        attempt = SimpleNamespace(attempt=claim.attempt, previous_unknown=False, checkpoint=None)
        name["token"] = claim.token
        try:
            value = await self.work(call, "work", attempt)
        except Exception:
            # Mistake: every error means that nothing happened.
            await self.stub.Fail(pb.FailRequest(**name, kind=pb.FAILURE_KIND_RETRYABLE))
            raise
        result = pb.Result(body=json.dumps(value, default=repr).encode())
        await self.stub.Complete(pb.CompleteRequest(**name, result=result))
        return value


if __name__ == "__main__":
    asyncio.run(BrokenDriver().serve())
