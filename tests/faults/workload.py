"""Callers that compete for the same keys, and behave as badly as real ones do."""

import asyncio
import math
import random
import time
from collections.abc import Coroutine

from msgspec.structs import replace

from tests.faults.history import ERASED, Answer, Key, Kind, Request, Status
from tests.faults.sender import Sender
from tests.faults.story import Namespace

NAMESPACES = {
    "retried": Namespace(),
    "held": Namespace(hold=True),
    # Keeps the reaper at work among the callers.
    "brief": Namespace(retention=8),
    # Its keys are forgotten, and start again, while callers still ask for them.
    "fleeting": Namespace(retention=1.5, forgets=True),
}
_NAMES = list(NAMESPACES)
# An operator corrects and erases some of its few keys, each of which has a scope of its own.
NAMESPACES["edited"] = Namespace()
_ONE_EDITED_IN = 97
# The payload that nearly every Claim has, and the one that a few have.
FINGERPRINTS = ("usual", "other")

# New keys a second, as a share of one process's visits.
_NEW_KEYS = 0.5
# Each task has one request out at most, so all of them fit in a Batch. Duplicates get the spare.
_MAX_VISITS = 700
_MAX_TASKS = 1000
# How a visit sends its requests: the names of the Sender's methods, and their shares.
_WAYS = {"on_stream": 6, "in_next_batch": 3.5, "alone": 0.5}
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

    With `holds`, some callers ask for a hold, and a held key in doubt never expires. An operator
    then edits some results, too.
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
        self._operator = holds
        self._editing = False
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
        if self._operator and number % _ONE_EDITED_IN == 0:
            return Key("edited", f"pay:account-{number}", "order")
        # Each key's text is shared by several records, which must not mix.
        text, place = divmod(number, 2 * len(_NAMES))
        return Key(_NAMES[place // 2], f"tenant-{place % 2}", f"order-{text}")

    async def _visit(self) -> None:
        key, dice = self._pick_key(), self._random
        (way,) = dice.choices(list(_WAYS), list(_WAYS.values()))
        wait = dice.choice((0.3, 1.0)) if way != "in_next_batch" and self._chance(0.2) else 0
        if self._chance(0.15):
            await self._send(Request(Kind.LOOKUP, key, wait=wait), way)
            return
        for _ in range(3):
            claim = Request(
                Kind.CLAIM,
                key,
                lease=dice.choice(_LEASES),
                fingerprint=FINGERPRINTS[self._chance(0.02)],
                attempt_id="" if self._chance(0.1) else dice.randbytes(8).hex(),
                on_unknown="retry"
                if NAMESPACES[key.namespace].forgets
                else dice.choice(self._on_unknown),
                wait=wait,
            )
            answer = await self._send(claim, way)
            if answer.status is Status.ACQUIRED:
                await self._own(claim, answer, way)
            if answer.status in (Status.NO_ANSWER, Status.OVERLOADED):
                await self._withdraw(claim, way)
            if answer.status is Status.HELD and key.namespace == "held" and self._operator:
                await self._resolve(key, way)
            if answer.status is Status.REPLAY and key.namespace == "edited" and not self._editing:
                await self._edit(claim, way)
            if answer.status is not Status.IN_PROGRESS:
                return
            await asyncio.sleep(dice.uniform(0, 0.4))

    async def _withdraw(self, claim: Request, way: str) -> None:
        """Not where a clean failure lets the key be forgotten. Its Claim may then come late."""
        if claim.attempt_id and math.isinf(NAMESPACES[claim.key.namespace].retention):
            await self._send(Request(Kind.WITHDRAW, claim.key, attempt_id=claim.attempt_id), way)
            if self._chance(0.3):
                await self._send_once(claim, way, 0)

    async def _resolve(self, key: Key, way: str) -> None:
        """The attempt's own result may still be on its way, or kept by a server."""
        seen = await self._send(Request(Kind.LOOKUP, key), way)
        if seen.status is Status.UNKNOWN and self._chance(0.5):
            result = f"resolved/{self._random.randbytes(4).hex()}"
            request = Request(Kind.RESOLVE, key, result=result, attempt=seen.attempt)
            await self._sender.edit(self._home_server(), request, 3)

    def _home_server(self) -> int:
        """The last server may be in another region, which takes no admin calls."""
        return self._random.randrange(max(self._sender.servers - 1, 1))

    async def _edit(self, claim: Request, way: str) -> None:
        """One at a time, since each voids all of the namespace's copies."""
        dice = self._random
        result = ERASED if self._chance(0.3) else f"corrected/{dice.randbytes(4).hex()}"
        self._editing = True
        await self._sender.edit(
            self._home_server(), Request(Kind.EDIT, claim.key, result=result), 10
        )
        self._editing = False
        for server in range(self._sender.servers):
            await getattr(self._sender, way)(server, claim, 3)

    async def _own(self, claim: Request, grant: Answer, way: str) -> None:
        key, dice, sequence = claim.key, self._random, grant.checkpoint
        for _ in range(dice.choice((0, 0, 1, 2))):
            await self._work(claim.lease)
            sequence += dice.randint(0, 1)
            renew = Request(Kind.RENEW, key, grant.token, lease=claim.lease, checkpoint=sequence)
            if (await self._send(renew, way)).status is Status.LEASE_LOST and self._chance(0.5):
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
        await self._send(ending, way)
        if self._chance(0.1):
            # Right after an unknown outcome, and refused after any other.
            await self._send(replace(ending, kind=Kind.COMPLETE, result=f"{result}/again"), way)
        if self._chance(0.5):
            await self._send(Request(Kind.LOOKUP, key), way)

    async def _work(self, lease: float) -> None:
        """Most work ends well inside the lease. Some stays silent until after it."""
        late = self._chance(0.15)
        share = self._random.uniform(0.9, 2.5) if late else self._random.uniform(0, 0.3)
        await asyncio.sleep(lease * share)

    async def _send(self, request: Request, way: str) -> Answer:
        if (self.duplicate_everything or self._chance(0.03)) and len(self._tasks) < _MAX_TASKS:
            self._spawn(self._send_once(request, way, self._random.choice((0, 0, 0.1, 1.5))))
        answer = await self._send_once(request, way, 0)
        for _ in range(_RESENDS):
            if answer.status in (Status.NO_ANSWER, Status.OVERLOADED):
                answer = await self._send_once(request, way, self._random.uniform(0.05, 0.6))
        return answer

    async def _send_once(self, request: Request, way: str, after: float) -> Answer:
        if after:
            await asyncio.sleep(after)
        send = getattr(self._sender, way)
        server = self._random.randrange(self._sender.servers)
        return await send(server, request, self._random.choice(_TIMEOUTS))
