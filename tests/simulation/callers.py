"""The fault run's callers, sending to simulated servers."""

import asyncio
import math

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.commands import Actor
from semel_server.core.errors import Refusal
from semel_server.service.access import Access, Role
from semel_server.service.call import Call
from semel_server.service.jobs import job_for
from semel_server.service.reply_budget import ReplyAccount, ReplyBudget
from tests.faults import messages
from tests.faults.history import NO_ANSWER, Answer, Key, Kind, Operation, Request, Status
from tests.faults.workload import FINGERPRINTS, NAMESPACES, Workload

_ANYBODY = Access({}).admit("", Role.ADMIN)
_RESPONSES = {
    "claim": pb.ClaimResponse,
    "complete": pb.CompleteResponse,
    "fail": pb.FailResponse,
    "lookup": pb.LookupResponse,
    "renew": pb.RenewResponse,
}


class Sender:
    """Stands in for gRPC, and records every request."""

    def __init__(self, deployment):
        self.sharded = deployment.world.sharded
        self.operations = []
        # Whether the network between callers and servers loses and delays messages.
        self.lossy = False
        # Whether each owner keeps to one server, which is then left to keep its result.
        self.sticky = deployment.world.dice.random() < 0.5
        self.servers = len(deployment.servers)
        self._deployment = deployment
        self._world = deployment.world
        self._replies = ReplyAccount(ReplyBudget(), "callers", "callers")

    async def alone(self, server, request, timeout):
        if self.sticky and request.token:
            server = int(request.token, 16) % self.servers
        (answer,) = await self._send(server, [request], timeout + request.wait, self._decide)
        return answer

    on_stream = in_next_batch = alone

    async def together(self, server, requests, timeout):
        return await self._send(server, requests, timeout, self._decide)

    async def edit(self, server, request, timeout):
        return (await self._send(server, [request], timeout, self._repair))[0]

    async def _send(self, number, requests, timeout, serve):
        world, server = self._world, self._deployment.servers[number]
        operations = [Operation(it, NO_ANSWER, world.now, math.inf, number) for it in requests]
        if not server.ready:
            return [NO_ANSWER] * len(requests)  # the connection is refused, so nothing happened
        self.operations += operations
        actor, reply = Actor("caller", server.name), world.loop.create_future()
        call = Call(world.now + timeout, _ANYBODY, actor, 0, "", {}, self._replies)
        call.machine = server.machine

        def finish(answers):
            if not reply.done():
                reply.set_result(answers)

        async def handle():
            world.loop.call_later(back, finish, await serve(server, requests, call))

        # No call is instant, so that the history puts any two in order.
        out = back = 1e-6
        if self.lossy and world.dice.random() < 0.35:
            out, back = (max(it, 1e-6) for it in world.mishap(timeout))
        server.loop.call_later(out, lambda: server.spawn(handle()))
        deadline = world.loop.call_later(timeout, finish, [NO_ANSWER] * len(requests))
        answers = await reply
        deadline.cancel()
        for operation, answer in zip(operations, answers, strict=True):
            if answer.status is not Status.NO_ANSWER:
                operation.answer, operation.received = answer, world.now
                world.oracle.answered(server, operation)
        return answers

    @staticmethod
    async def _decide(server, requests, call):
        jobs = [job_for(*messages.encode(request)) for request in requests]
        await server.dispatcher.run(jobs, call, may_wait=len(jobs) == 1)
        answers = []
        for job in jobs:
            response = _RESPONSES[job.kind]()
            refusal = job.fill(response)
            answers.append(
                messages.refusal(refusal.reason) if refusal else messages.decode(response)
            )
        return answers

    @staticmethod
    async def _repair(server, requests, call):
        name, message = messages.encode_admin(requests[0])
        refused = isinstance(await server.admin[name].handle(message, call), Refusal)
        return [NO_ANSWER if refused else Answer(Status.OK, requests[0].attempt)]


class Callers(Workload):
    """Few keys, so that a short run has races on each."""

    def __init__(self, deployment):
        self.sender = Sender(deployment)
        super().__init__(self.sender, deployment.world.draw(), 0, 0, holds=True)
        self._world = deployment.world
        self._keys = []

    async def call_for(self, seconds, rate):
        """Start `rate` visits a second, on average. They go on after this has returned."""
        until = self._world.now + seconds
        while rate and (pause := self._random.expovariate(rate)) < until - self._world.now:
            await asyncio.sleep(pause)
            self._spawn(self._visit())
        await asyncio.sleep(until - self._world.now)

    def use_keys_of(self, other):
        self._keys = other._keys

    async def finish(self):
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def end_every_key(self):
        """Reconcile each key until it replays or has expired. The checker reports any other."""
        left = dict.fromkeys([op.request.key for op in self.sender.operations], FINGERPRINTS[0])
        for turn in range(12):
            server = turn % self.sender.servers
            claims = [
                Request(Kind.CLAIM, key, lease=5, fingerprint=it, on_unknown="reconcile")
                for key, it in left.items()
            ]
            completes = []
            for key, answer in zip(
                list(left), await self.sender.together(server, claims, 5), strict=True
            ):
                if answer.status in (Status.REPLAY, Status.EXPIRED):
                    del left[key]
                elif answer.status is Status.MISMATCH:
                    left[key] = FINGERPRINTS[left[key] == FINGERPRINTS[0]]
                elif answer.status is Status.ACQUIRED:
                    result = f"reconciled/{self._world.draw()}"
                    completes.append(Request(Kind.COMPLETE, key, answer.token, result))
            if not left:
                return
            await (self.sender.together(server, completes, 5) if completes else asyncio.sleep(1))

    def _spawn(self, work):
        task = self._world.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(asyncio.Task.result)

    def _pick_key(self):
        dice, keys = self._random, self._keys
        if not keys or self._chance(0.35):
            # Of two shards, "charge" is in the one that faults strike, and "order" in the other.
            name = "charge" if self.sender.sharded and len(keys) % 4 else "order"
            keys.append(Key(dice.choice(list(NAMESPACES)), f"pay:account-{len(keys)}", name))
            return keys[-1]
        return dice.choice(keys[-2:] if self._chance(0.6) else keys)
