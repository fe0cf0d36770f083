"""The things that faults strike: the network, Redis, and each deployment's store and servers."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random

from semel_server.app.routing import Routing
from semel_server.config import Config
from semel_server.core.errors import StoreError
from semel_server.core.machine import Machine
from semel_server.core.observer import Observer
from semel_server.core.record import record_id
from semel_server.core.timings import Timings
from semel_server.service.admin import AdminService
from semel_server.service.dispatch import Dispatcher
from semel_server.service.regions import Regions
from semel_server.service.survey import Scanner
from semel_server.stores.sealed import Keyring
from semel_server.stores.shards import shard_of
from semel_server.trust.observe import Lookout
from tests.faults.workload import NAMESPACES
from tests.simulation.memory import Cache, Database, MemoryFront, MemoryStore
from tests.simulation.oracle import Oracle
from tests.simulation.scheduler import Loop, Scheduler
from tests.support.citus import shared_shard_urls

# The time of day at which every run begins.
EPOCH = 1_800_000_000


class World:
    def __init__(self, seed, *, tracing=False, sharded=False):
        # Faults then strike the second of two shards. The first and the main store stay sound.
        self.sharded = sharded
        self.dice = dice = Random(seed)
        self.scheduler = Scheduler()
        # Callers, operators and the network run here.
        self.loop = Loop(self.scheduler, "the world")
        self.trace = [] if tracing else None
        self.faults, self.excuses = Counter(), Counter()
        self.problems = []
        # The longest that a message takes one way, when nothing is wrong.
        self.latency = dice.choice((0.001, 0.005, 0.02))
        self.timings = replace(
            Timings(),
            heartbeat_while_down=dice.choice((0.2, 0.5, 0.5)),
            reaper_rest=dice.choice((2, 8)),
            generation=dice.choice((6, Timings().generation)),
        )
        self.oracle = Oracle(self)
        self.redis = Redis(self) if dice.random() < 0.7 else None

    @property
    def now(self):
        return self.scheduler.now

    def say(self, text):
        if self.trace is not None:
            self.trace.append((self.now, text))

    def complain(self, rule, detail):
        self.problems.append((rule, detail))
        self.say(f"VIOLATION of {rule}: {detail}")

    def draw(self):
        return self.dice.randbytes(8).hex()

    async def carry(self, work, timeout, *, lossy):
        """Take a call to its far end and bring the reply back, as a network would."""
        dice, loop = self.dice, asyncio.get_running_loop()
        fate = dice.random()
        if lossy and fate < 0.4:
            out, back = self.mishap(timeout)
        elif fate < 0.7:
            return work()  # most calls take no time, which keeps the simulator quick
        else:
            out, back = dice.random() * self.latency, dice.random() * self.latency
        reply = loop.create_future()

        def settle(setter, value):
            if not reply.done():
                setter(value)

        def arrive():
            try:
                outcome = reply.set_result, work()
            except StoreError as error:
                outcome = reply.set_exception, error
            if out + back < timeout:
                loop.call_later(back, settle, *outcome)

        if out < math.inf:
            self.loop.call_later(out, arrive)
        if out + back >= timeout:
            loop.call_later(timeout, settle, reply.set_exception, StoreError("no answer"))
        return await reply

    def mishap(self, timeout):
        """How long a request and its reply take when one of them is lost or late."""
        late = self.dice.uniform(0.05, 1.5 * timeout)
        name, out, back = self.dice.choice(
            (
                ("request_lost", math.inf, 0),
                ("request_late", late, 0),
                ("reply_lost", 0, math.inf),
                ("reply_late", 0, late),
            )
        )
        self.faults[name] += 1
        return out, back


class Troubled:
    """Something that faults can disturb. The oracle asks for how long they have not."""

    def __init__(self, world):
        self.world = world
        self.troubles = Counter()
        self.calm_since = world.now
        self.lossy_until = -math.inf

    @property
    def calm(self):
        return not self.troubles

    def disturb(self, how):
        self.world.oracle.take_stock()
        self.troubles[how] += 1

    def mend(self, how):
        self.troubles -= Counter([how])
        self.calm_since = max(self.calm_since, self.world.now)


class Redis(Troubled):
    def __init__(self, world):
        super().__init__(world)
        self.cache = Cache(lambda: world.now)
        # It has evidence of all of production's commits up to this time.
        self.knows_until = -math.inf

    def front(self, copies=None):
        """The value of each copy that is sent through it is added to `copies`."""
        front = MemoryFront(self._reach, lambda: "down" not in self.troubles)

        def put(entries):
            copies.update([entry.value for entry in entries])
            return front.remember(entries)

        front.put = put
        return front

    def _reach(self, work):
        def at_redis():
            if "down" in self.troubles:
                raise StoreError("Redis is down")
            return work(self.cache)

        lossy = "lossy" in self.troubles
        return self.world.carry(at_redis, self.world.timings.redis_call, lossy=lossy)


@dataclass(eq=False)
class Commit:
    at: float
    server: "Server | None"
    acknowledged_at: float = math.inf


class Deployment(Troubled):
    """A store's place and its servers. Its troubles are the store's."""

    def __init__(self, world, name, size, database=None, url=None):
        super().__init__(world)
        self.name = name
        self.url = url or f"postgresql://{name}/semel"
        self.redis = world.redis
        # Seconds by which the store's clock is out, and whether the servers' are out with it.
        self.clock_error, self.shares_clock = 0.0, False
        self.reloaded = False
        self.copies = set()
        self._committed = None
        self.put_in_place(database or self.empty_database())
        self.bystanders = [self._bystander() for _ in range(2 * world.sharded)]
        self.servers = [Server(self, f"{name} {number}") for number in range(size)]

    def empty_database(self):
        return Database(None, self.world.draw)

    def _bystander(self):
        database = self.empty_database()
        database.clock = lambda: int((EPOCH + self.world.now) * 1e6)
        return database

    @property
    def urls(self):
        """Those of its stores. The last is the one that faults strike."""
        return [self.url, *(shared_shard_urls(self.url, "", 2) if self.world.sharded else ())]

    def holds(self, key):
        """Whether a key is in that store."""
        return not self.world.sharded or shard_of(record_id(key.namespace, "", key.key), 2) == 1

    def put_in_place(self, database):
        self.database = database
        scheduler = self.world.scheduler
        database.clock = lambda: int((EPOCH + scheduler.now + self.clock_error) * 1e6)
        database.on_commit = self._on_commit

    def _on_commit(self, database):
        self._committed = Commit(self.world.now, None)
        database.commits.append(self._committed)

    async def reach(self, server, work):
        """A call to the store, from a server or from an operator."""
        world, troubles, commit = self.world, server.troubles if server else (), None

        def at_store():
            nonlocal commit
            if "down" in self.troubles or "cut off" in troubles:
                raise StoreError("cannot connect")
            self._committed = None
            result = work(self.database)
            if commit := self._committed:
                commit.server = server
            if server and work is Database.read_notes and not server.store.expected:
                world.oracle.first_reading(self)
            return result

        lossy = "lossy" in troubles or "lossy" in self.troubles
        result = await world.carry(at_store, world.timings.store_call, lossy=lossy)
        if commit:
            commit.acknowledged_at = world.now
        return result

    def machine(self, name, time_of_day):
        now = self.world.loop.time
        return Machine(now, time_of_day, now, self.world.dice.randbytes, lambda: name)

    def lookout(self):
        """What `semel recover` has of the store."""
        machine = self.machine("an operator's", lambda: EPOCH + self.world.now)
        store, front = MemoryStore(partial(self.reach, None)), self.redis and self.redis.front()
        return Lookout(store, self.urls[-1], front, self.world.timings, machine)


class Server(Troubled):
    """One run of a server's process, from its start to its end: all of it that lies below gRPC."""

    def __init__(self, deployment, name):
        super().__init__(deployment.world)
        self.name, self.deployment = name, deployment
        self.started_at = self.world.now
        self.alive, self.ready = True, False
        self.store = MemoryStore(partial(deployment.reach, self))
        # Seconds by which its own time of day is out.
        self.clock_error = 0.0
        # It has evidence of all of its deployment's commits up to this time.
        self.knows_until = -math.inf
        self.machine = deployment.machine(name, self._time_of_day)
        self.loop = Loop(self.world.scheduler, name)
        self.loop.server = self
        self.spawn(self._start())

    def spawn(self, work):
        """Run something in the process. It must not fail."""

        def check(task):
            if not task.cancelled() and (error := task.exception()):
                self.world.complain("no_crash", f"{self.name}: {error!r}")

        task = self.loop.create_task(work)
        task.add_done_callback(check)
        return task

    def kill(self):
        self.world.oracle.take_stock()
        self.alive = self.ready = False
        self.loop.freeze()

    async def stop(self):
        self.world.oracle.take_stock()
        self.alive, was_ready, self.ready = False, self.ready, False
        if was_ready:
            await self.dispatcher.kept.close()
            self.dispatcher.close()
            await self.routing.close()

    def config(self):
        return _config(
            self.deployment.url, self.deployment.reloaded, 2 if self.world.sharded else 1
        )

    async def _start(self):
        deployment, timings, observer = self.deployment, self.world.timings, Observer()
        front = deployment.redis and deployment.redis.front(deployment.copies)
        stores = [MemoryStore(partial(self._reach_bystander, it)) for it in deployment.bystanders]
        given = dict(zip(deployment.urls, [*stores, self.store], strict=True))
        self.routing = routing = Routing(front, Keyring([]), observer, timings, given, self.machine)
        await routing.apply(self.config())
        regions = Regions("", [], routing.engines[0], routing.routes)
        routing.on_change = regions.review
        self.dispatcher = Dispatcher(routing.routes, regions, observer, timings)
        self.admin = AdminService(
            routing.routes, Scanner(), self.dispatcher.kept, observer
        ).methods()
        self.link = routing.links[-1]
        self.ready = self.alive

    def _reach_bystander(self, database, work):
        return self.world.carry(partial(work, database), self.world.timings.store_call, lossy=False)

    def _time_of_day(self):
        deployment = self.deployment
        shared = deployment.clock_error if deployment.shares_clock else 0
        return EPOCH + self.world.now + self.clock_error + shared


@cache
def _config(url, reloaded, shards):
    namespaces = {
        name: {
            "retention": "forever" if math.isinf(retention) else f"{retention}s",
            "tombstone": "0s" if forgets else "7d",
            "on_unknown": "hold" if hold else "retry",
            "cache": "2h" if reloaded else "1h",
            "shards": shards,
        }
        for name, (retention, hold, forgets) in NAMESPACES.items()
    }
    return Config(store=url, namespaces=namespaces | ({"added": {}} if reloaded else {}))
