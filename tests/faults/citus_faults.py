"""Faults that strike the workers of a Citus cluster. Importing this registers them."""

import shutil
import time
from collections.abc import Iterator
from itertools import count
from random import Random
from uuid import uuid4

import grpc

from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.core.record import record_id
from semel_server.stores.shards import shard_of, shard_urls
from tests.faults.cluster import Cluster
from tests.faults.faults import fault
from tests.faults.losses import gone_back, loss
from tests.faults.recovery import serves
from tests.faults.sender import CHANNEL_OPTIONS
from tests.faults.workload import NAMESPACES
from tests.support.citus import schema_of
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

CITUS = ["citus"]


def _others_are_served(cluster: Cluster, struck: Postgres) -> None:
    """Every server finishes a new key of each shard that is elsewhere, at the first try."""
    if not cluster.one_fault:
        return
    store = cluster.store
    elsewhere = "SELECT logicalrelid::text FROM pg_dist_shard JOIN pg_dist_shard_placement"
    tables = store.primary.sql(f"{elsewhere} USING (shardid) WHERE nodeport <> %s", [struck.port])
    shards = [
        (name, number)
        for name in ("default", *NAMESPACES)
        for number, url in enumerate(shard_urls(store.url, name, store.shards))
        if (f"{schema_of(url)}.semel_records",) in tables
    ]
    assert shards
    for node in cluster.nodes:
        with grpc.insecure_channel(node.server.address, CHANNEL_OPTIONS) as channel:
            for name, number in shards:
                key = _new_key(name, number, store.shards)
                assert serves(IdempotencyServiceStub(channel), name, key)


def _new_key(namespace: str, shard: int, shards: int) -> str:
    keys = (uuid4().hex for _ in count())
    return next(key for key in keys if shard_of(record_id(namespace, "", key), shards) == shard)


@fault("store", setups=CITUS)
def worker_crashed(cluster: Cluster, dice: Random) -> Iterator[None]:
    worker = dice.choice(cluster.store.citus.workers)
    worker.kill()
    yield
    _others_are_served(cluster, worker)
    worker.start()


@fault("store", setups=CITUS)
def worker_frozen(cluster: Cluster, dice: Random) -> Iterator[None]:
    worker = dice.choice(cluster.store.citus.workers)
    worker.freeze()
    _others_are_served(cluster, worker)
    yield
    _others_are_served(cluster, worker)
    worker.thaw()


@fault("store", setups=CITUS)
def worker_failed_over(cluster: Cluster, dice: Random) -> Iterator[None]:
    """To a synchronous standby, which is away for the worker's last moments."""
    citus = cluster.store.citus
    worker = dice.choice(citus.workers)
    standby = worker.standby()
    cluster.cleanup.callback(standby.close)
    standby.catch_up()
    standby.kill()
    yield
    worker.kill()
    standby.start().promote()
    citus.replace_worker(worker, standby)


@loss(setups=CITUS)
def worker_restored(cluster: Cluster, dice: Random) -> Iterator[None]:
    """From a copy of its files."""
    worker, since = dice.choice(cluster.store.citus.workers), time.monotonic()
    backup = Postgres(worker.settings, primary=worker)
    cluster.cleanup.callback(backup.close)
    backup.start().stop()
    (backup.data / "standby.signal").unlink()

    def go_back() -> None:
        worker.kill()
        shutil.rmtree(worker.data)
        backup.data.rename(worker.data)
        worker.start()

    yield from gone_back(cluster, since, go_back)


@fault("store", setups=CITUS)
def shards_rebalanced(cluster: Cluster, dice: Random) -> Iterator[None]:
    """A third worker is added and takes its share. If there is one already, it is drained."""
    citus = cluster.store.citus
    sql = citus.coordinator.sql
    synced = "SELECT bool_and(metadatasynced) FROM pg_dist_node"
    eventually(lambda: sql(synced) == [(True,)], what="Citus to tell its workers of a failover")
    if len(citus.workers) == 2:
        added = citus.add_worker()
        sql("SELECT rebalance_table_shards(rebalance_strategy => 'by_shard_count')")
        assert sql("SELECT 1 FROM pg_dist_shard_placement WHERE nodeport = %s", [added.port])
    else:
        leaving = citus.workers.pop()
        node = leaving.address.split(":")[0], leaving.port
        sql("SELECT citus_drain_node(%s, %s, rebalance_strategy => 'by_shard_count')", node)
        sql("SELECT citus_remove_node(%s, %s)", node)
        leaving.close()
    yield
