"""A private Citus cluster, from the extension that is installed beside the tests' Postgres."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from semel_server.stores.shards import shard_urls
from tests.support.ports import HOST
from tests.support.postgres import Postgres

_SETTINGS = {
    "shared_preload_libraries": "citus",
    "fsync": "off",
    # For moving a shard while it is written to.
    "wal_level": "logical",
    "citus.node_conninfo": "sslmode=disable",
    "citus.background_task_queue_interval": 100,
}
_MISSING = (
    "these tests need the Citus extension, which is not installed for the Postgres that they run."
    " Install Citus 13 or later for that Postgres: https://github.com/citusdata/citus"
)


class Citus:
    """A coordinator and its workers, on loopback. All use the database `postgres`."""

    def __init__(self, workers: int = 2, settings: Mapping[str, object] | None = None) -> None:
        self._settings = {**_SETTINGS, **(settings or {})}
        self._stack = ExitStack()
        self._wanted = workers
        self.workers: list[Postgres] = []

    def __enter__(self) -> Self:
        try:
            self.coordinator = self._start_node()
            self.url = self.coordinator.url()
            here = [HOST, self.coordinator.port]
            self.coordinator.sql("SELECT citus_set_coordinator_host(%s, %s)", here)
            for _ in range(self._wanted):
                self.add_worker()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def add_worker(self) -> Postgres:
        worker = self._start_node()
        self.coordinator.sql("SELECT citus_add_node(%s, %s)", [HOST, worker.port])
        self.workers.append(worker)
        return worker

    def replace_worker(self, old: Postgres, new: Postgres) -> None:
        """Tell the coordinator of a failover."""
        self.coordinator.sql(
            "SELECT citus_update_node(nodeid, %s, %s, force => true, lock_cooldown => 1000)"
            " FROM pg_dist_node WHERE nodeport = %s",
            [HOST, new.port, old.port],
        )
        self.workers[self.workers.index(old)] = new

    def worker_of(self, url: str) -> Postgres:
        """The worker that holds the shard of a URL."""
        ((port,),) = self.coordinator.sql(
            "SELECT nodeport FROM pg_dist_shard JOIN pg_dist_shard_placement USING (shardid)"
            " WHERE logicalrelid = (%s || '.semel_records')::regclass",
            [schema_of(url)],
        )
        return next(worker for worker in self.workers if worker.port == port)

    def move(self, url: str, worker: Postgres) -> None:
        move = "SELECT citus_schema_move(%s::regnamespace, %s, %s)"
        self.coordinator.sql(move, [schema_of(url), HOST, worker.port])

    def _start_node(self) -> Postgres:
        node = Postgres(self._settings)
        try:
            self._stack.enter_context(node)
        except RuntimeError as error:
            if 'could not access file "citus"' in str(error):
                raise RuntimeError(_MISSING) from None
            raise
        node.sql("CREATE EXTENSION citus")
        return node


def schema_of(url: str) -> str:
    return url.rpartition("semel_schema=")[2]


def new_namespace() -> str:
    """A name whose shards no other test has made."""
    return f"n{uuid.uuid4().hex[:12]}"


def shared_shard_urls(url: str, namespace: str, count: int) -> list[str]:
    """Stands in for `shard_urls`, so that all namespaces have the same shards."""
    return shard_urls(url, "all", count)
