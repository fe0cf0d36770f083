"""Every fault. Each starts before its `yield`, and has ended when it returns."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import psycopg

from tests.faults.caller import TOGGLE_DUPLICATES
from tests.faults.cluster import Cluster
from tests.faults.tee import tee
from tests.support.daemon import Daemon, run
from tests.support.programs import program
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

Steps = Callable[[Cluster, Random], Iterator[None]]


class Fault(NamedTuple):
    name: str
    # Faults run side by side only if their targets differ.
    target: str
    inject: Callable[[Cluster, Random], AbstractContextManager[None]]


FAULTS: dict[str, Fault] = {}


def fault(target: str, name: str = "") -> Callable[[Steps], Steps]:
    def register(steps: Steps) -> Steps:
        known_as = name or steps.__name__
        FAULTS[known_as] = Fault(known_as, target, contextmanager(steps))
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


fault("server", "server_clock_ahead")(partial(_wrong_clock, 1))
fault("server", "server_clock_behind")(partial(_wrong_clock, -1))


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


@fault("postgres")
def postgres_crashed(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _killed(cluster.postgres)


@fault("postgres")
def postgres_frozen(cluster: Cluster, dice: Random) -> Iterator[None]:
    yield from _paused(cluster.postgres)


@fault("postgres")
def postgres_out_of_connections(cluster: Cluster, dice: Random) -> Iterator[None]:
    """The servers' connections are ended, and others take every one that there is."""
    url = cluster.postgres.url()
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


@fault("postgres")
def postgres_failed_over(cluster: Cluster, dice: Random) -> Iterator[None]:
    """The standby is away for the primary's last moments, so all that it then commits is lost."""
    standby = cluster.standby
    assert standby is not None
    standby.kill()
    yield
    cluster.postgres.close()
    # Replaying the log can cancel any query on a standby, even a call to pg_promote().
    pg_ctl = Path(program("postgres")).resolve().with_name("pg_ctl")
    run(*standby.as_user, pg_ctl, "promote", "-D", standby.start().data, cwd=standby.directory)
    cluster.postgres, cluster.standby = standby, None
    for node in cluster.nodes:
        node.to_postgres.target = standby.address


def _proxies(link: str, cluster: Cluster, dice: Random) -> list[Proxy]:
    """That link of one server, or of several."""
    nodes = dice.sample(cluster.nodes, dice.randint(1, len(cluster.nodes)))
    return [getattr(node, link) for node in nodes]


def _broken_link(
    link: str, harm: Callable[[Proxy, Random], None], cluster: Cluster, dice: Random
) -> Iterator[None]:
    proxies = _proxies(link, cluster, dice)
    for proxy in proxies:
        harm(proxy, dice)
    yield
    for proxy in proxies:
        proxy.heal()


def _duplicating_link(link: str, cluster: Cluster, dice: Random) -> Iterator[None]:
    proxies = _proxies(link, cluster, dice)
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
}
for _harm_name, _harm in _HARMS.items():
    fault("network", f"caller_{_harm_name}")(partial(_broken_link, "from_callers", _harm))
for _store in ("postgres", "redis"):
    for _harm_name, _harm in _HARMS.items():
        fault(_store, f"{_store}_{_harm_name}")(partial(_broken_link, f"to_{_store}", _harm))
    fault(_store, f"{_store}_requests_duplicated")(partial(_duplicating_link, f"to_{_store}"))
