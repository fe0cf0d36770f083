"""One seed's run: rounds of faults under load, an operator who mends what they leave, a verdict."""

import asyncio
import logging
import math
from collections import Counter
from typing import NamedTuple
from unittest.mock import patch

from semel_server.app.recovery import OperatorDecision, RecoveryError, decide
from semel_server.trust.notes import Standing
from semel_server.trust.recovery import Choice, inspect
from tests.faults import checker
from tests.faults.history import NO_ANSWER, Operation
from tests.faults.later_rules import Period
from tests.faults.workload import NAMESPACES
from tests.simulation.callers import Callers
from tests.simulation.faults import FAULTS
from tests.simulation.world import Deployment, World
from tests.support.citus import shared_shard_urls

ROUNDS = 3
# In seconds: how long after the faults every server must serve again, the operator's turn included.
PATIENCE = 25


class Outcome(NamedTuple):
    # Pairs of a rule's name and what broke it.
    problems: list[tuple[str, str]]
    faults: Counter
    excuses: Counter
    operations: int
    seconds: float
    trace: list[str]


def simulate(seed, *, rounds=ROUNDS, tracing=False, sharded=False):
    world = World(seed, tracing=tracing, sharded=sharded)
    run, logger = Run(world), logging.getLogger("semel_server")
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_Listener(world)], False
    logger.setLevel(logging.INFO if tracing else logging.ERROR)
    try:
        with patch("semel_server.app.stores.shard_urls", shared_shard_urls):
            world.scheduler.run(world.loop.create_task(run.play(rounds)))
    finally:
        logger.handlers = [logging.NullHandler()]
        problems = world.problems + [("no_crash", error) for error in world.scheduler.errors]
        world.scheduler.close()
        logger.handlers, logger.propagate, _ = before
        logger.setLevel(before[2])
    operations = run.callers.sender.operations
    violations = run.check()
    for violation in violations:
        problems.append((violation.rule, "; ".join(map(_describe, violation.evidence))))
    trace = []
    if tracing:
        keys = {violation.key for violation in violations}
        shown = [op for op in operations if not keys or op.request.key in keys]
        events = world.trace + [(op.sent, f"    {_describe(op)}") for op in shown]
        trace = [f"{at:8.3f}  {text}" for at, text in sorted(events, key=lambda event: event[0])]
    return Outcome(problems, world.faults, world.excuses, len(operations), world.now, trace)


class Run:
    def __init__(self, world):
        self.world = world
        self.production = Deployment(world, "production", world.dice.choice((1, 2, 2, 3)))
        world.oracle.production = self.production
        self.callers = Callers(self.production)
        # Dumps of the store since it last went back.
        self.backups = []
        needs_redis = () if world.redis else ("redis", "other")
        self._faults = [fault for fault in FAULTS if fault.target not in needs_redis]
        if world.sharded:
            # The other deployments have no shards, and a start on an emptied shard is refused.
            self._faults = [
                it for it in self._faults if it.target != "other" and it.name != "store_emptied"
            ]
        # Each run leans towards a few kinds of fault, so that they meet and recur.
        self._weights = [it.weight * world.dice.choice((0.2, 1, 1, 6)) for it in self._faults]

    async def play(self, rounds):
        world, oracle = self.world, self.world.oracle
        servers, redis = len(self.production.servers), "a Redis" if world.redis else "no Redis"
        world.say(f"{servers} servers, {redis}, and messages that take up to {world.latency} s")
        await self._heal()
        self.callers.sender.lossy = world.dice.random() < 0.8
        for _ in range(rounds):
            await self.callers.call_for(world.dice.uniform(0, 3), self._rate())
            if world.problems or oracle.time_lost_at < math.inf:
                return
            began = world.now
            self.backups.append(self.production.database.copy(physical=False))
            await self._strike()
            await self._heal()
            oracle.known.cut_off.append(Period(began, world.now + world.timings.store_call))
        self.callers.sender.lossy = False
        await self.callers.finish()
        if world.problems or oracle.time_lost_at < math.inf:
            return
        if world.redis:
            world.redis.cache.values = {}  # a copy could hide a result that the store has lost
        oracle.known.calm_from = world.now - 1e-6
        await self.callers.end_every_key()

    def check(self):
        oracle, operations = self.world.oracle, self.callers.sender.operations
        ended = min(oracle.time_lost_at, self.world.now + 1)
        if oracle.loss:
            oracle.close_loss()
        known = [
            op if op.received < ended else Operation(op.request, NO_ANSWER, op.sent, math.inf)
            for op in operations
            if op.sent < ended
        ]
        violations = checker.check(known, NAMESPACES, oracle.known)
        ran_to_its_end = oracle.known.calm_from > 0
        return [it for it in violations if ran_to_its_end or it.rule != "answerable_in_the_end"]

    def _rate(self):
        """Visits a second. Idle spells matter as much as busy ones."""
        return self.world.dice.choice((0, 0.5, 1, 3))

    async def _strike(self):
        dice, together = self.world.dice, []
        for fault in dice.choices(self._faults, self._weights, k=dice.randint(1, 6)):
            if all(_go_together(fault, other) for other in together):
                together.append(fault)
        striking = asyncio.gather(*map(self._one_fault, together))
        await self.callers.call_for(3, self._rate())
        await striking
        await self.callers.call_for(dice.uniform(0, 2), self._rate())

    async def _one_fault(self, fault):
        world = self.world
        await asyncio.sleep(world.dice.uniform(0, 2))
        world.say(f"{fault.name} begins")
        world.faults[fault.name] += 1
        async with fault.strike(self):
            await asyncio.sleep(world.dice.choice((0.02, 0.3, 1, 1.5, 2.5, 3, 6)))
            world.say(f"{fault.name} ends")

    async def _heal(self):
        """Wait until every server serves. An operator answers an alarm, and nothing else."""
        world, oracle, servers = self.world, self.world.oracle, self.production.servers
        began = world.now
        while world.now - began < PATIENCE and not world.problems:
            ready = [server for server in servers if server.ready]
            if any(server.link.finding for server in ready):
                await self.callers.call_for(world.dice.uniform(0.2, 2), self._rate())
                await self._accept_loss()
            elif world.now - began > 10 and oracle.time_lost_at < math.inf:
                await self._decide(Choice.ACCEPT_CLOCK)
            # Servers need a few seconds to notice a loss, or a step of the clock.
            patient = oracle.loss and world.now - began < 5
            if ready == servers and not patient and not any(it.routing.troubles() for it in ready):
                oracle.close_loss()
                return
            await self.callers.call_for(0.5, 0.5)
        if not world.problems:
            troubles = [it.routing.troubles() if it.ready else "starting" for it in servers]
            world.complain("every_server_serves_again", f"after {PATIENCE} s: {troubles}")

    async def _accept_loss(self):
        world = self.world
        finding = (await inspect(self.production.lookout())).finding
        if finding is None:
            return
        world.oracle.close_loss()
        name = f"semel:{finding.identity}".encode()
        values = world.redis.cache.values if world.redis else {}
        ours = self.production.copies
        copies = {k: held for k, held in values.items() if k.startswith(name) and held[0] in ours}
        if await self._decide(Choice.ACCEPT_LOSS):
            world.oracle.accepted(
                {
                    k: value
                    for k, (value, ends) in copies.items()
                    if ends > world.redis.cache.clock()
                }
            )
            self.backups.clear()
            # Servers may still raise the alarm that was just answered, until their next look.
            world.oracle.alarm_is_true = True
            await asyncio.sleep(world.timings.heartbeat)
            world.oracle.alarm_is_true = False
            again = Standing.from_notes(self.production.database.notes).finding
            # Marks that were left under an unseen step of the clock may need a second acceptance.
            if again and world.oracle.time_lost_at == math.inf:
                world.complain("no_false_alarm", f"after the acceptance, {again.summary}")

    async def _decide(self, choice):
        try:
            written = await decide(
                self.production.lookout(), OperatorDecision(choice, "ops", "a drill")
            )
        except RecoveryError as error:
            self.world.say(f"recover --{choice}: the store {error}")
            return False
        self.world.say(f"recover --{choice}: done, with {written}")
        return True


def _go_together(one, other):
    allowed = all(a.beside is None or b.target in a.beside for a, b in ((one, other), (other, one)))
    return allowed and one.target != other.target


class _Listener(logging.Handler):
    """Hears what servers log."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def handle(self, record):
        server = getattr(asyncio._get_running_loop(), "server", None)
        name = server.name if server else "an operator"
        if record.exc_info:
            self._world.complain("no_crash", f"{name}: {record.msg}: {record.exc_info[1]!r}")
        self._world.say(f"{name} logs {record.msg} {getattr(record, 'cause', '')}")
        if record.msg == "store_lost_writes":
            self._world.oracle.alarm(server)


def _describe(op):
    request, answer = op.request, op.answer
    asked = [request.kind, "/".join((request.key.namespace, request.key.scope)), request.token[:6]]
    asked += [request.result, request.attempt_id[:6], request.lease and f"lease {request.lease}"]
    told = [answer.status, answer.attempt and f"attempt {answer.attempt}", answer.token[:6]]
    told += [answer.result, answer.previous_unknown and "after doubt"]
    asked, told = (" ".join(map(str, filter(None, words))) for words in (asked, told))
    return f"{asked} to server {op.server} at {op.sent:.3f} -> {told} at {op.received:.3f}"
