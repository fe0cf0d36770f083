"""Faults in which the store goes back, or its clock steps. Importing this registers them."""

import shutil
import sqlite3
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import partial
from random import Random

from tests.faults.cluster import Cluster
from tests.faults.faults import POSTGRES, Steps, fault
from tests.faults.later_rules import Loss, Period
from tests.faults.store_setups import DATABASE
from tests.support.daemon import run
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

DAY = 86_400
# The names of the faults that must raise the alarm. No other may.
LOSSES: set[str] = set()
# In seconds: how long callers go on writing what the store will lose.
_DOOMED = 1.0
# How long a mutant, which will never notice, is left on the stale store.
_UNNOTICED = 10.0


def loss(setups: Collection[str]) -> Callable[[Steps], Steps]:
    def register(steps: Steps) -> Steps:
        LOSSES.add(steps.__name__)
        return fault("store", setups=setups)(steps)

    return register


def gone_back(cluster: Cluster, since: float, go_back: Callable[[], None]) -> Iterator[None]:
    """Loses the writes made `since`, and has an operator accept that once the fault ends."""
    time.sleep(_DOOMED)
    intact_until = time.monotonic()
    go_back()
    lost = Period(since, time.monotonic())
    yield
    if cluster.mutant:
        time.sleep(_UNNOTICED)
        cluster.known.losses.append(Loss(lost, intact_until, time.monotonic()))
        return
    eventually(cluster.stores_with_losses, 60, what="the loss to be noted in the store")
    cluster.known.losses.append(Loss(lost, intact_until, time.monotonic()))
    cluster.accept_losses()


@loss(setups=POSTGRES)
def stale_standby_promoted(cluster: Cluster, dice: Random) -> Iterator[None]:
    store, since = cluster.store, time.monotonic()
    store.standby.kill()
    store.primary.sql("ALTER SYSTEM RESET synchronous_standby_names")
    store.primary.sql("SELECT pg_reload_conf()")
    yield from gone_back(cluster, since, store.fail_over)


@loss(setups=POSTGRES)
def backup_restored(cluster: Cluster, dice: Random) -> Iterator[None]:
    """Over the live tables, so that no connection breaks."""
    postgres, since = cluster.store.primary, time.monotonic()
    url = postgres.url(DATABASE)
    dump = postgres.dump(url)
    yield from gone_back(cluster, since, lambda: postgres.restore(dump, url))
    dump.unlink()


@loss(setups=POSTGRES)
def database_swapped(cluster: Cluster, dice: Random) -> Iterator[None]:
    """An empty, migrated database takes the name for a while. No key may be granted from it."""
    postgres = cluster.store.primary
    url, empty = postgres.url(DATABASE), postgres.create_database()
    run(sys.executable, "-m", "semel_server", "migrate", "--store", empty)
    _rename(postgres, (DATABASE, "aside"), (empty.rpartition("/")[2], DATABASE))
    yield
    postgres.drop_database(url)
    _rename(postgres, ("aside", DATABASE))


def _rename(postgres: Postgres, *moves: tuple[str, str]) -> None:
    for source, target in moves:
        postgres.sql(f"ALTER DATABASE {source} ALLOW_CONNECTIONS false")
        ending = "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = %s"
        postgres.sql(ending, [source])
        postgres.sql(f"ALTER DATABASE {source} RENAME TO {target}")
        postgres.sql(f"ALTER DATABASE {target} ALLOW_CONNECTIONS true")


@loss(setups=["redis"])
def snapshot_restored(cluster: Cluster, dice: Random) -> Iterator[None]:
    redis, since = cluster.store.primary, time.monotonic()
    log, saved = redis.directory / "appendonlydir", redis.directory / "saved"
    redis.freeze()
    shutil.copytree(log, saved)
    redis.thaw()

    def go_back() -> None:
        redis.kill()
        shutil.rmtree(log)
        saved.rename(log)
        redis.start()

    yield from gone_back(cluster, since, go_back)


@loss(setups=["sqlite"])
def file_replaced(cluster: Cluster, dice: Random) -> Iterator[None]:
    path, since = cluster.store.path, time.monotonic()
    backup = path.with_name("backup")
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(backup)) as copy:
        live.backup(copy)
    yield from gone_back(cluster, since, lambda: shutil.move(backup, path))


def _stepped(offset: int, cluster: Cluster, dice: Random) -> Iterator[None]:
    cluster.store.clock.set(offset)
    yield
    cluster.store.clock.set(0)


fault("store", "store_clock_ahead", POSTGRES)(partial(_stepped, 9 * DAY))
fault("store", "store_clock_behind", POSTGRES)(partial(_stepped, -3600))
