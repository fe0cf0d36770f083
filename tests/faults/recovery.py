"""Finds out when service is back after a fault, and whether every key can be ended after all."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import grpc

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.faults.history import Answer, Key, Kind, Recorder, Request, Status
from tests.faults.sender import CHANNEL_OPTIONS, Sender
from tests.faults.workload import FINGERPRINTS
from tests.support.waiting import eventually

# In seconds. Past this, service counts as gone for good.
PATIENCE = 60
_PROBE_TIMEOUT = 10
# Several times the longest lease. Keys are given up once none has ended for this long.
_STUCK_AFTER = 20
_KEYS_PER_BATCH = 500


class Probe:
    """Keeps its connections through the faults, as a caller would."""

    def __init__(self, addresses: Sequence[str], cleanup: ExitStack) -> None:
        channels = [grpc.insecure_channel(address, CHANNEL_OPTIONS) for address in addresses]
        self._stubs = [IdempotencyServiceStub(cleanup.enter_context(c)) for c in channels]

    def time_to_service(self, also: Callable[[], bool] = lambda: True) -> float:
        """Seconds until every server has granted a new key and stored its result, and `also`."""
        started = time.monotonic()
        waiting = list(self._stubs)

        def all_serve() -> bool:
            while waiting and serves(waiting[-1]):
                waiting.pop()
            return not waiting and also()

        eventually(all_serve, PATIENCE, ignoring=grpc.RpcError, what="service to come back")
        return time.monotonic() - started


def serves(stub: IdempotencyServiceStub, namespace: str = "", key: str = "") -> bool:
    key = key or uuid.uuid4().hex
    claim = pb.ClaimRequest(namespace=namespace, key=key, fingerprint="probe")
    grant = stub.Claim(claim, timeout=_PROBE_TIMEOUT)
    if grant.outcome != pb.OUTCOME_ACQUIRED:
        return False
    complete = pb.CompleteRequest(namespace=namespace, key=key, token=grant.token)
    stub.Complete(complete, timeout=_PROBE_TIMEOUT)
    return True


async def end_every_key(addresses: Sequence[str], keys: Iterable[Key], history: Path) -> None:
    """Reconcile each key until it replays or has expired. The checker reports any that do not."""
    recorder = Recorder(history)
    sender = Sender(addresses, recorder)
    left = list(keys)
    give_up_at = time.monotonic() + _STUCK_AFTER
    while left and time.monotonic() < give_up_at:
        shares = [left[i : i + _KEYS_PER_BATCH] for i in range(0, len(left), _KEYS_PER_BATCH)]
        before, left = len(left), []
        for number, share in enumerate(shares):
            left += await _advance(sender, number % sender.servers, share)
        if len(left) < before:
            give_up_at = time.monotonic() + _STUCK_AFTER
        await asyncio.sleep(0.2)
    await sender.close()
    recorder.close()


async def _advance(sender: Sender, server: int, keys: list[Key]) -> list[Key]:
    """Bring each key a step nearer its end, and return those that were not yet there."""
    answers: dict[Key, Answer] = {}
    matching: dict[Key, str] = {}
    for fingerprint in FINGERPRINTS:
        asked = [
            key for key in keys if key not in answers or answers[key].status is Status.MISMATCH
        ]
        matching |= dict.fromkeys(asked, fingerprint)
        claims = [_reconciling(key, fingerprint) for key in asked]
        answers |= zip(asked, await sender.together(server, claims, PATIENCE), strict=True)
    ended = {key for key in keys if answers[key].status in (Status.REPLAY, Status.EXPIRED)}
    if completes := [
        Request(Kind.COMPLETE, key, answer.token, f"reconciled/{uuid.uuid4().hex}")
        for key, answer in answers.items()
        if answer.status is Status.ACQUIRED
    ]:
        await sender.together(server, completes, PATIENCE)
        # At once: by the next pass over many keys, a fleeting one would be forgotten.
        finished = [complete.key for complete in completes]
        again = [_reconciling(key, matching[key]) for key in finished]
        replays = zip(finished, await sender.together(server, again, PATIENCE), strict=True)
        ended.update(key for key, answer in replays if answer.status is Status.REPLAY)
    return [key for key in keys if key not in ended]


def _reconciling(key: Key, fingerprint: str) -> Request:
    return Request(
        Kind.CLAIM,
        key,
        lease=5,
        fingerprint=fingerprint,
        attempt_id=uuid.uuid4().hex,
        on_unknown="reconcile",
    )
