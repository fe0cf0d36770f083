"""Callers that compete for the same keys, and behave as badly as real ones do."""

import asyncio
import random
import time
from collections.abc import Coroutine

from msgspec.structs import replace

from tests.faults.checker import Namespace
from tests.faults.history import Answer, Key, Kind, Request, Status
from tests.faults.sender import Sender

NAMESPACES = {
    "retried": Namespace(),
    "held": Namespace(hold=True),
    # Keeps the reaper at work among the callers.
    "brief": Namespace(retention=8),
}
_NAMES = list(NAMESPACES)
# The payload that nearly every Claim has, and the one that a few have.
FINGERPRINTS = ("usual", "other")

# New keys a second, as a share of one process's visits.
_NEW_KEYS = 0.5
# Each task has one request out at most, so all of them fit in a Batch. Duplicates get the spare.
_MAX_VISITS = 700
_MAX_TASKS = 1000
_UNARY_SHARE = 0.08
_RESENDS = 3
_LEASES = (0.2, 0.4, 0.8, 2.0)
_TIMEOUTS = (0.3, 1.0, 3.0, 3.0)
_ON_UNKNOWN = ["retry"] * 16 + ["reconcile"] * 3 + ["hold"]
# None is an owner that vanishes.
_ENDINGS = {
    Kind.COMPLETE: 9,
    Kind.FAIL_RETRYABLE: 4,
    Kind.FAIL_UNKNOWN: 2,
    Kind.FAIL_FINAL: 1,
    None: 2,
}


class Workload:
    """Starts `rate` visits a second. The clock picks their keys, so all processes overlap.

    With `holds`, some callers ask for a hold, and a held key in doubt never expires.
    """

    def __init__(
        self, sender: Sender, seed: str, rate: float, epoch: float, *, holds: bool
    ) -> None:
        self.duplicate_everything = False
        self._sender = sender
        self._random = random.Random(seed)
        self._rate = rate
        self._epoch = epoch
        self._on_unknown = _ON_UNKNOWN if holds else ["retry"]
        self._tasks: set[asyncio.Task[object]] = set()
        self._group = asyncio.TaskGroup()

    async def run(self, stop: asyncio.Event) -> None:
        async with self._group:
            last = time.monotonic()
            while not stop.is_set():
                await asyncio.sleep(0.01)
                due = int((time.monotonic() - last) * self._rate)
                last += due / self._rate
                for _ in range(min(due, int(self._rate / 10), _MAX_VISITS - len(self._tasks))):
                    self._spawn(self._visit())

    def _spawn(self, work: Coroutine[None, None, object]) -> None:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _pick_key(self) -> Key:
        """Mostly a key that others want now or have just used, and sometimes one of any age."""
        elapsed = time.monotonic() - self._epoch
        span = self._random.choice((0.05, 0.05, 0.05, 0.5, 1.5, 1.5, 4, 15, elapsed))
        number = int((elapsed - self._random.uniform(0, span)) * self._rate * _NEW_KEYS)
        # Each key's text is shared by six records, which must not mix.
        return Key(_NAMES[number % 3], f"tenant-{number % 2}", f"order-{number // 6}")

    async def _visit(self) -> None:
        key, dice = self._pick_key(), self._random
        unary = self._chance(_UNARY_SHARE)
        wait = dice.choice((0, 0, 0.3, 1.0)) if unary else 0
        if self._chance(0.15):
            await self._send(Request(Kind.LOOKUP, key, wait=wait), unary)
            return
        for _ in range(3):
            claim = Request(
                Kind.CLAIM,
                key,
                lease=dice.choice(_LEASES),
                fingerprint=FINGERPRINTS[self._chance(0.02)],
                attempt_id="" if self._chance(0.1) else dice.randbytes(8).hex(),
                on_unknown=dice.choice(self._on_unknown),
                wait=wait,
            )
            answer = await self._send(claim, unary)
            if answer.status is Status.ACQUIRED:
                await self._own(claim, answer, unary)
            if answer.status is not Status.IN_PROGRESS:
                return
            await asyncio.sleep(dice.uniform(0, 0.4))

    async def _own(self, claim: Request, grant: Answer, unary: bool) -> None:
        key, dice, sequence = claim.key, self._random, grant.checkpoint
        for _ in range(dice.choice((0, 0, 1, 2))):
            await self._work(claim.lease)
            sequence += dice.randint(0, 1)
            renew = Request(Kind.RENEW, key, grant.token, lease=claim.lease, checkpoint=sequence)
            if (await self._send(renew, unary)).status is Status.LEASE_LOST and self._chance(0.5):
                return
        await self._work(claim.lease)
        (kind,) = dice.choices(list(_ENDINGS), list(_ENDINGS.values()))
        if kind is None:
            return
        if kind is Kind.FAIL_RETRYABLE and key.namespace == "brief":
            kind = Kind.FAIL_UNKNOWN  # a clean failure leaves no tombstone: the key is forgotten
        result = f"{key.namespace}/{key.scope}/{key.key}/{dice.randbytes(4).hex()}"
        finishes = kind in (Kind.COMPLETE, Kind.FAIL_FINAL)
        ending = Request(kind, key, grant.token, result if finishes else "")
        await self._send(ending, unary)
        if self._chance(0.1):
            # Right after an unknown outcome, and refused after any other.
            await self._send(replace(ending, kind=Kind.COMPLETE, result=f"{result}/again"), unary)
        if self._chance(0.5):
            await self._send(Request(Kind.LOOKUP, key), unary)

    async def _work(self, lease: float) -> None:
        """Most work ends well inside the lease. Some stays silent until after it."""
        late = self._chance(0.15)
        share = self._random.uniform(0.9, 2.5) if late else self._random.uniform(0, 0.3)
        await asyncio.sleep(lease * share)

    async def _send(self, request: Request, unary: bool) -> Answer:
        if (self.duplicate_everything or self._chance(0.03)) and len(self._tasks) < _MAX_TASKS:
            self._spawn(self._send_once(request, unary, self._random.choice((0, 0, 0.1, 1.5))))
        answer = await self._send_once(request, unary, 0)
        for _ in range(_RESENDS):
            if answer.status in (Status.NO_ANSWER, Status.OVERLOADED):
                answer = await self._send_once(request, unary, self._random.uniform(0.05, 0.6))
        return answer

    async def _send_once(self, request: Request, unary: bool, after: float) -> Answer:
        if after:
            await asyncio.sleep(after)
        send = self._sender.alone if unary else self._sender.in_next_batch
        server = self._random.randrange(self._sender.servers)
        return await send(server, request, self._random.choice(_TIMEOUTS))
