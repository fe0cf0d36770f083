"""Every fault. Each starts before its `yield`, and has ended when it returns."""

import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from random import Random
from typing import NamedTuple

import psycopg

from tests.faults.caller import TOGGLE_DUPLICATES
from tests.faults.cluster import Cluster
from tests.faults.store_setups import SETUPS
from tests.faults.tee import tee
from tests.support.daemon import Daemon
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

Steps = Callable[[Cluster, Random], Iterator[None]]


class Fault(NamedTuple):
    name: str
    # Faults run side by side only if their targets differ.
    target: str
    inject: Callable[[Cluster, Random], AbstractContextManager[None]]
    # The names of the store setups that it can strike.
    setups: Collection[str]


FAULTS: dict[str, Fault] = {}

POSTGRES = ("postgres", "pgbouncer", "regions")
_NETWORKED = (*POSTGRES, "redis", "citus")


def fault(
    target: str, name: str = "", setups: Collection[str] = SETUPS
) -> Callable[[Steps], Steps]:
    def register(steps: Steps) -> Steps:
        known_as = name or steps.__name__
        FAULTS[known_as] = Fault(known_as, target, contextmanager(steps), setups)
        return steps

    return register


def _paused(daemon: Daemon) -> Iterator[None]:
    daemon.freeze()
    yield
    daemon.thaw()


def _killed(daemon: Daemon) -> Iterator[None]:
    daemon.kill()
    yield
    daemon.start()


@fault("server")
def server_killed(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _killed(dice.choice(cluster.nodes).server)


@fault("server")
def server_paused(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _paused(dice.choice(cluster.nodes).server)


@fault("server")
def server_restarted(cluster: Cluster, dice: Random) -> Iterator[None]:
    server = dice.choice(cluster.nodes).server
    server.terminate()
    yield
    assert server.wait() == 0, f"the server did not stop cleanly:\n{server.log()[-2000:]}"
    server.start()


def _wrong_clock(sign: int, cluster: Cluster, dice: Random) -> Iterator[None]:
    cluster.set_clock(sign * dice.randint(120, 600))
    yield
    cluster.set_clock(0)


# An SQLite file has no clock but its servers', and they all run on one machine.
fault("server", "server_clock_ahead", _NETWORKED)(partial(_wrong_clock, 1))
fault("server", "server_clock_behind", _NETWORKED)(partial(_wrong_clock, -1))


@fault("callers")
def owners_killed(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _killed(dice.choice(cluster.callers))


@fault("callers")
def owners_paused(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _paused(dice.choice(cluster.callers))


@fault("callers")
def caller_requests_duplicated(cluster: Cluster, dice: Random) -> Iterator[None]:
    """Each request goes out twice, to any server, and both replies come back."""
    caller = dice.choice(cluster.callers)
    caller.send_signal(TOGGLE_DUPLICATES)
    yield
    caller.send_signal(TOGGLE_DUPLICATES)


@fault("redis")
def redis_flushed(cluster: Cluster, dice: Random) -> Iterator[None]:
    cluster.redis.flush()
    yield
    cluster.redis.flush()


def _redis_short_of_memory(policy: str, cluster: Cluster, dice: Random) -> Iterator[None]:
    client = cluster.redis.client
    used = client.info("memory")["used_memory"]
    client.config_set("maxmemory-policy", policy)
    client.config_set("maxmemory", used * 3 // 4)
    yield
    client.config_set("maxmemory", 0)


fault("redis", "redis_evicting")(partial(_redis_short_of_memory, "allkeys-random"))
fault("redis", "redis_full")(partial(_redis_short_of_memory, "noeviction"))


@fault("redis")
def redis_frozen(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _paused(cluster.redis)


@fault("redis")
def redis_restored(cluster: Cluster, dice: Random) -> Iterator[None]:
    """It comes back from the first snapshot that it took, however old that is by now."""
    if not (cluster.redis.directory / "dump.rdb").exists():
        cluster.redis.client.save()
    yield
    cluster.redis.kill()
    cluster.redis.start().promote()  # after a failover, its file still names the old master


@fault("redis")
def redis_failed_over(cluster: Cluster, dice: Random) -> Iterator[None]:
    """The replica that takes over has missed all that was written during the fault."""
    replica = cluster.cleanup.enter_context(cluster.redis.replica())
    replica.promote()
    yield
    cluster.redis.close()
    cluster.redis = replica
    for node in cluster.nodes:
        node.to_redis.target = replica.address


@fault("store", setups=_NETWORKED)
def store_crashed(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _killed(cluster.store.primary)


@fault("store", setups=_NETWORKED)
def store_frozen(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _paused(cluster.store.primary)


@fault("store", setups=["sqlite"])
def sqlite_locked(cluster: Cluster, dice: Random) -> Iterator[None]:
    with closing(sqlite3.connect(cluster.store.path, timeout=60, isolation_level=None)) as locker:
        locker.execute("BEGIN EXCLUSIVE")
        yield


@fault("store", setups=["postgres", "regions"])
def postgres_out_of_connections(cluster: Cluster, dice: Random) -> Iterator[None]:
    """The servers' connections are ended, and others take every one that there is."""
    url = cluster.store.primary.url()
    evict = (
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'semel'"
    )
    with ExitStack() as hogs:
        admin = hogs.enter_context(psycopg.connect(url, autocommit=True))

        def take_all() -> bool:
            with suppress(psycopg.OperationalError):
                while True:
                    hogs.callback(psycopg.connect(url).close)
            return not admin.execute(evict).fetchall()

        eventually(take_all, 60, what="the servers to lose their connections")
        yield


@fault("store", setups=POSTGRES)
def postgres_failed_over(cluster: Cluster, dice: Random) -> Iterator[None]:
    """The standby is away for the primary's last moments, so all that it then commits is lost."""
    cluster.store.standby.kill()
    yield
    cluster.store.fail_over()


Route = Callable[[Cluster], list[Proxy]]


def _some(route: Route, cluster: Cluster, dice: Random) -> list[Proxy]:
    """That route of one server, or of several."""
    proxies = route(cluster)
    return dice.sample(proxies, dice.randint(1, len(proxies)))


def _broken(
    route: Route, harm: Callable[[Proxy, Random], None], cluster: Cluster, dice: Random
) -> Iterator[None]:
    proxies = _some(route, cluster, dice)
    for proxy in proxies:
        harm(proxy, dice)
    yield
    for proxy in proxies:
        proxy.heal()


def _duplicating(route: Route, cluster: Cluster, dice: Random) -> Iterator[None]:
    proxies = _some(route, cluster, dice)
    store = proxies[0].target
    with tee(store, dice.choice((0, 0.05, 0.5))) as doubled:
        _redirect(proxies, doubled)
        yield
        _redirect(proxies, store)


def _redirect(proxies: list[Proxy], target: str) -> None:
    for proxy in proxies:
        proxy.target = target
        proxy.disconnect()


_HARMS: dict[str, Callable[[Proxy, Random], None]] = {
    "requests_dropped": lambda proxy, dice: proxy.drop_requests(),
    "replies_dropped": lambda proxy, dice: proxy.drop_replies(),
    "requests_delayed": lambda proxy, dice: proxy.delay(requests=dice.choice((0.1, 0.7, 2.5))),
    "replies_delayed": lambda proxy, dice: proxy.delay(replies=dice.choice((0.1, 0.7, 2.5))),
    "requests_cut_mid_message": lambda proxy, dice: proxy.tear("requests", 0.05),
    "replies_cut_mid_message": lambda proxy, dice: proxy.tear("replies", 0.05),
}
_ROUTES: dict[str, tuple[str, Route, Collection[str]]] = {
    "caller": ("network", lambda cluster: [node.from_callers for node in cluster.nodes], SETUPS),
    "region": ("regions", lambda cluster: cluster.between_regions, ["regions"]),
    "redis": ("redis", lambda cluster: [node.to_redis for node in cluster.nodes], SETUPS),
    "store": ("store", lambda cluster: cluster.store.proxies, _NETWORKED),
}
for _name, (_target, _route, _setups) in _ROUTES.items():
    for _harm_name, _harm in _HARMS.items():
        fault(_target, f"{_name}_{_harm_name}", _setups)(partial(_broken, _route, _harm))
    if _name in ("redis", "store"):
        fault(_target, f"{_name}_requests_duplicated", _setups)(partial(_duplicating, _route))
