"""What can go wrong. Each fault is a generator that begins it, yields, and ends it."""

import asyncio
import io
import math
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from semel_server.app.recovery import OperatorDecision, decide
from semel_server.app.transfer.exporting import export_stores
from semel_server.app.transfer.importing import Export, Importer
from semel_server.app.transfer.rows import TransferError
from semel_server.core.errors import ConfigError, StoreError
from semel_server.stores.sealed import Keyring
from semel_server.trust.recovery import Choice
from tests.faults.history import ERASED, Status
from tests.simulation.callers import Callers
from tests.simulation.memory import store_of
from tests.simulation.world import Deployment, Server

HOUR, DAY = 3600, 86_400


class Fault(NamedTuple):
    name: str
    # Faults that strike together have different targets.
    target: str
    weight: float
    strike: Callable
    # The only targets that may be struck beside it, if not all.
    beside: tuple[str, ...] | None


FAULTS: list[Fault] = []


def fault(target, weight=1.0, name=None, beside=None):
    def register(steps):
        strike = asynccontextmanager(steps)
        FAULTS.append(Fault(name or steps.__name__, target, weight, strike, beside))
        return steps

    return register


async def _disturbed(pick, how, run):
    troubled = pick(run)
    troubled.disturb(how)
    yield
    troubled.mend(how)
    if how == "lossy":
        # Calls that are under way may still time out.
        troubled.calm_since = troubled.lossy_until = run.world.now + run.world.timings.store_call


def _a_server(run):
    server = run.world.dice.choice(run.production.servers)
    run.world.say(f"  which is {server.name}")
    return server


for _target, _weight, _name, _pick, _how in (
    ("link", 1, "server_cut_off", _a_server, "cut off"),
    ("link", 2, "server_network_lossy", _a_server, "lossy"),
    ("link", 2, "store_network_lossy", lambda run: run.production, "lossy"),
    ("link", 1, "store_away", lambda run: run.production, "down"),
    ("redis", 2, "redis_away", lambda run: run.world.redis, "down"),
    ("redis", 2, "redis_network_lossy", lambda run: run.world.redis, "lossy"),
):
    fault(_target, _weight, _name)(partial(_disturbed, _pick, _how))


def replace_dead(deployment):
    servers = deployment.servers
    servers[:] = [it if it.alive else Server(deployment, it.name) for it in servers]


@fault("server", 2)
async def server_killed(run):
    _a_server(run).kill()
    yield
    replace_dead(run.production)


@fault("server", 1.5)
async def server_restarted(run):
    server = _a_server(run)
    stopped = run.world.loop.create_future()

    async def stop():
        await server.stop()
        stopped.set_result(None)

    server.spawn(stop())
    await asyncio.wait([stopped], timeout=8)
    server.kill()
    replace_dead(run.production)
    yield


@fault("server", 1.5)
async def every_server_killed(run):
    for server in run.production.servers:
        server.kill()
    yield
    replace_dead(run.production)


@fault("process", 2)
async def server_frozen(run):
    server = _a_server(run)
    server.disturb("frozen")
    server.loop.freeze()
    yield
    server.mend("frozen")
    if server.alive:
        server.loop.thaw()


@fault("process", 0.5)
async def server_clock_stepped(run):
    server = _a_server(run)
    server.clock_error = run.world.dice.choice((-DAY, 3 * DAY))
    yield
    server.clock_error = 0


@fault("process", 0.5)
async def settings_reloaded(run):
    async def reload(server):
        with suppress(ConfigError):  # the store is down
            await server.routing.apply(server.config())

    run.production.reloaded ^= True
    for server in run.production.servers:
        if server.ready:
            server.spawn(reload(server))
    yield


@fault("redis")
async def redis_emptied(run):
    redis = run.world.redis
    redis.disturb("down")
    redis.cache.values, redis.knows_until = {}, -math.inf
    yield
    redis.mend("down")


@fault("redis")
async def redis_went_back(run):
    redis = run.world.redis
    redis.disturb("stale")
    values, knew = dict(redis.cache.values), redis.knows_until
    yield
    redis.cache.values, redis.knows_until = values, min(knew, redis.knows_until)
    redis.mend("stale")


@fault("store", 1.5)
async def store_restarted(run):
    """As does a failover to a synchronous standby."""
    run.production.disturb("down")
    run.production.database.restart()
    yield
    run.production.mend("down")


@fault("store", 0.5)
async def store_keeps_restarting(run):
    for _ in range(3):
        async with asynccontextmanager(store_restarted)(run):
            await asyncio.sleep(0.3)
        await asyncio.sleep(2.7)
    yield


@fault("store", 0.5)
async def store_moved(run):
    """By a dump or by logical replication, with nothing left behind."""
    yield
    run.production.put_in_place(run.production.database.copy(physical=False))


def _go_back(run, database):
    run.world.oracle.store_goes_back(database)
    run.production.put_in_place(database)
    run.world.oracle.forget_copies()
    run.backups.clear()


@fault("store", 2.5)
async def stale_standby_promoted(run):
    standby = run.production.database.copy(physical=True)
    yield
    _go_back(run, standby)


def _backup(run):
    """Perhaps from before some restarts."""
    now = run.production.database.copy(physical=False)
    return run.world.dice.choice([now, *run.backups])


@fault("store", 1.5)
async def backup_restored(run):
    backup = _backup(run)
    yield
    _go_back(run, backup)


def _readdress(run, database):
    for server in run.production.servers:
        server.kill()
    _go_back(run, database)
    run.production.url = f"postgresql://restored-{run.world.dice.randrange(3)}/semel"
    replace_dead(run.production)


@fault("store", beside=("redis", "server", "process", "link", "clock"))
async def backup_restored_elsewhere(run):
    backup = _backup(run)
    yield
    _readdress(run, backup)


@fault("store", 0.5, beside=("process",))
async def everything_restored_before_redis(run):
    """The store comes back from a backup and the servers start, while Redis is still away."""
    backup, redis = _backup(run), run.world.redis
    await run.callers.call_for(4, 1)
    if redis:
        redis.disturb("down")
    for server in run.production.servers:
        server.kill()
    _go_back(run, backup)
    replace_dead(run.production)
    await run.callers.call_for(5, 1)
    yield
    if redis:
        redis.mend("down")


@fault("store", 0.5, beside=("redis", "process"))
async def old_export_imported(run):
    file, database = io.BytesIO(), run.production.empty_database()
    exported = run.production.database.copy(physical=True)
    database.clock = exported.clock
    database.create()
    with suppress(TransferError):  # its clock is out
        await export_stores([store_of(exported)], file, lambda *_: None)
    yield
    if file.getvalue():
        file.seek(0)
        importer = Importer([store_of(database)], Keyring([]), lambda *_: None, print)
        await importer.run(Export.of(file))
        database.commits = exported.commits
        _readdress(run, database)


@fault("store", 0.5)
async def rows_put_back(run):
    """By DELETE and COPY, which leave the incarnation as it was."""
    backup = run.production.database.copy(physical=True)
    yield
    backup.incarnation = run.production.database.incarnation
    _go_back(run, backup)


@fault("store", 0.5, beside=("server",))
async def store_emptied(run):
    yield
    database = run.production.empty_database()
    database.create()
    _go_back(run, database)


async def _clock_stepped(errors, shared, run):
    production = run.production
    production.disturb("clock")
    production.clock_error, production.shares_clock = run.world.dice.choice(errors), shared
    # A step is measured only to within the time that a call takes.
    run.world.oracle.known.slack = 2 * run.world.timings.store_call
    yield
    production.clock_error = 0
    production.mend("clock")


fault("clock", 1.5, "store_clock_ahead")(partial(_clock_stepped, (HOUR, 9 * DAY), False))
fault("clock", 1.5, "store_clock_behind")(partial(_clock_stepped, (-HOUR, -9 * DAY), False))
fault("clock", 0.5, "all_clocks_ahead")(partial(_clock_stepped, (HOUR, 9 * DAY), True))


@fault("clock", 2, beside=("redis", "link"))
async def clock_stepped_twice(run):
    """Servers restart during a first step ahead, or are away when a first step back ends."""
    dice, stepped = run.world.dice, asynccontextmanager(_clock_stepped)
    errors = [dice.choice((HOUR, 9 * DAY, -HOUR, -9 * DAY))]
    async with stepped(errors, False, run):
        await asyncio.sleep(2)
        for server in run.production.servers:
            server.kill()
        if errors[0] > 0:
            replace_dead(run.production)
        await asyncio.sleep(1)
    replace_dead(run.production)
    await run.callers.call_for(3, 1)
    async with stepped(errors, False, run):
        await asyncio.sleep(1.5)
        yield


@fault("link", 1)
async def server_cut_off_under_load(run):
    """It keeps its owners' results, while others take their keys over."""
    await run.callers.call_for(0.3, 15)
    async with asynccontextmanager(_disturbed)(_a_server, "cut off", run):
        await run.callers.call_for(3, 4)
        yield


async def _another_deployment(run, deployment):
    """Its callers use production's keys. Neither deployment may replay the other's results."""
    world, began, callers = run.world, run.world.now, Callers(deployment)
    callers.use_keys_of(run.callers)
    calling = world.loop.create_task(callers.call_for(5, 1))
    yield
    await calling
    if deployment.name == "clone" and world.dice.random() < 0.5:
        with suppress(StoreError):
            await decide(
                deployment.lookout(), OperatorDecision(Choice.AS_NEW_STORE, "ops", "staging")
            )
    await callers.call_for(3, 1)
    for server in deployment.servers:
        server.kill()
    # Its testimony may have taken the place of production's.
    world.redis.knows_until, world.redis.calm_since = -math.inf, world.now
    run.backups.clear()
    earlier = {op.request.result for op in run.callers.sender.operations if op.sent <= began}
    later = {op.request.result for op in run.callers.sender.operations} - earlier - {ERASED}
    for operation in callers.sender.operations:
        if operation.answer.status is Status.REPLAY and operation.answer.result in later:
            world.complain("no_replay_across_deployments", f"{deployment.name} got {operation}")


@fault("other", 1.5, beside=("redis", "server", "process", "link", "store"))
async def clone_started(run):
    database = run.production.database.copy(physical=run.world.dice.random() < 0.7)
    async for _ in _another_deployment(run, Deployment(run.world, "clone", 1, database)):
        yield


@fault("other", 0.5, beside=())
async def clone_started_at_the_same_address(run):
    """As when each deployment has a pooler on localhost."""
    database = run.production.database.copy(physical=True)
    clone = Deployment(run.world, "clone", 1, database, run.production.url)
    async for _ in _another_deployment(run, clone):
        yield
    await asyncio.sleep(2)


@fault("other", 0.5, beside=("redis", "server", "process"))
async def neighbour_joined_redis(run):
    """Another store, which has the same address and has so far done without Redis."""
    neighbour = Deployment(run.world, "neighbour", 1, url=run.production.url)
    neighbour.redis = None
    await asyncio.sleep(2)
    neighbour.servers[0].kill()
    neighbour.redis = run.world.redis
    replace_dead(neighbour)
    async for _ in _another_deployment(run, neighbour):
        yield
