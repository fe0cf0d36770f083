"""Redis standalone, under Sentinel and as a Cluster, each optionally with TLS and a password."""

from contextlib import ExitStack
from typing import Any, Self
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from tests.support.certificates import Certificates
from tests.support.ports import HOST, free_port
from tests.support.redis import Redis
from tests.support.waiting import eventually

# In milliseconds. Until a test expects a crash, no stall may pass for one.
_LONG = 300_000


class Standalone:
    """`url` reaches it and `nodes` hold its data. With `tls`, clients need certificates too."""

    scheme = ""

    def __init__(self, *, password: str = "", tls: Certificates | None = None) -> None:
        self.nodes: list[Redis] = []
        self._password = password
        self._tls = tls
        self._cleanup = ExitStack()

    @property
    def url(self) -> str:
        return self._url(self.nodes, "/0", {})

    @property
    def masters(self) -> list[Redis]:
        running = [node for node in self.nodes if node.running]
        return [node for node in running if node.client.info("replication")["role"] == "master"]

    def flush(self) -> None:
        for master in self.masters:
            master.flush()

    def __enter__(self) -> Self:
        with self._cleanup:
            self._start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _start(self) -> None:
        self.nodes.append(self._node({}))

    def _node(self, settings: dict[str, object], *, sentinel_password: str | None = None) -> Redis:
        sentinel = sentinel_password is not None
        password = sentinel_password if sentinel else self._password
        if password:
            settings = {**settings, "requirepass": password}
            settings |= {} if sentinel else {"masterauth": password}
        node = Redis(settings, sentinel=sentinel)
        if tls := self._tls:
            with node.config_file.open("a") as config:
                config.write(
                    f"port 0\ntls-port {node.port}\ntls-cert-file {tls.server.cert}\n"
                    f"tls-key-file {tls.server.key}\ntls-ca-cert-file {tls.ca}\n"
                    "tls-replication yes\ntls-cluster yes\n"
                )
            node.client = redis.Redis(
                HOST,
                node.port,
                password=password,
                socket_timeout=10,
                retry=Retry(NoBackoff(), 1),
                ssl=True,
                **self._tls_files(),
            )
        return self._cleanup.enter_context(node)

    def _tls_files(self) -> dict[str, Any]:
        if self._tls is None:
            return {}
        return {
            "ssl_ca_certs": str(self._tls.ca),
            "ssl_certfile": str(self._tls.client.cert),
            "ssl_keyfile": str(self._tls.client.key),
        }

    def _url(self, nodes: list[Redis], path: str, options: dict[str, str]) -> str:
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        hosts = ",".join(node.address for node in nodes)
        query = "&".join(f"{k}={quote(v)}" for k, v in (self._tls_files() | options).items())
        scheme = f"redis{'s' if self._tls else ''}{self.scheme}"
        return f"{scheme}://{login}{hosts}{path}?{query}".removesuffix("?")


class Sentinel(Standalone):
    """A master, a replica and three Sentinels, whose password differs from the master's."""

    scheme = "+sentinel"
    name = "semel"

    @property
    def url(self) -> str:
        login = {"sentinel_password": self._sentinel_password} if self._password else {}
        return self._url(self.sentinels, f"/{self.name}/0", login)

    @property
    def _sentinel_password(self) -> str:
        return self._password and f"watch-{self._password}"

    def announced(self) -> Redis:
        """The master, as the first Sentinel has it."""
        _, port = self._tell(self.sentinels[0], "GET-MASTER-ADDR-BY-NAME")
        return next(node for node in self.nodes if node.port == int(port))

    def fail_over(self) -> None:
        """Promote the replica while the master lives, as an operator would."""
        old = self.announced()
        self._tell(self.sentinels[0], "SET", "failover-timeout", _LONG)
        eventually(lambda: self._tell(self.sentinels[0], "FAILOVER"), ignoring=redis.ResponseError)
        eventually(lambda: self.announced() is not old, what="the failover")

    def _start(self) -> None:
        master = self._node({})
        replica = self._node({"replicaof": f"{HOST} {master.port}"})
        self.nodes = [master, replica]
        _await_link(replica)
        watching: dict[str, object] = {
            f"sentinel monitor {self.name}": f"{HOST} {master.port} 2",
            f"sentinel down-after-milliseconds {self.name}": _LONG,
            f"sentinel failover-timeout {self.name}": 3000,
        }
        if self._password:
            watching[f"sentinel auth-pass {self.name}"] = self._password
        password = self._sentinel_password
        self.sentinels = [self._node(watching, sentinel_password=password) for _ in range(3)]
        for sentinel in self.sentinels:
            # After a stall of two seconds it would otherwise do nothing for thirty.
            sentinel.client.execute_command("SENTINEL", "DEBUG", "tilt-trigger", _LONG)

    def expect_a_crash(self) -> None:
        """Wait until the Sentinels know the replica and each other, and make them quick to act."""
        for sentinel in self.sentinels:
            eventually(
                lambda s=sentinel: (
                    len(self._tell(s, "SENTINELS")) == 2 and self._tell(s, "REPLICAS")
                ),
                what="the Sentinels to meet",
            )
        self._set_down_after(1500)

    def await_recovery(self, master: Redis) -> None:
        """Wait until every Sentinel names the new master, and make them slow to act again."""
        for sentinel in self.sentinels:
            eventually(
                lambda s=sentinel: int(self._tell(s, "GET-MASTER-ADDR-BY-NAME")[1]) == master.port,
                what="the Sentinels to agree",
            )
        self._set_down_after(_LONG)

    def _set_down_after(self, milliseconds: int) -> None:
        for sentinel in self.sentinels:
            self._tell(sentinel, "SET", "down-after-milliseconds", milliseconds)

    def _tell(self, sentinel: Redis, command: str, *words: object) -> Any:
        return sentinel.client.execute_command("SENTINEL", command, self.name, *words)


class Cluster(Standalone):
    """Three masters. `add_replica` prepares one of them for a failover."""

    scheme = "+cluster"

    @property
    def url(self) -> str:
        return self._url(self.nodes[:2], "", {})

    def owner(self, key: bytes) -> Redis:
        asked = next(node for node in self.nodes if node.running)
        slot = key_slot(key)
        port = next(r[2][1] for r in _tell(asked, "SLOTS") if r[0] <= slot <= r[1])
        return next(node for node in self.nodes if node.port == port)

    def add_replica(self, master: Redis) -> Redis:
        replica = self._join()
        eventually(lambda: _tell(replica, "REPLICATE", _id(master)), ignoring=redis.ResponseError)
        _await_link(replica)
        self._await_agreement(listed=len(self.nodes))
        return replica

    def expect_a_crash(self) -> None:
        self._set_node_timeout(2000)

    def begin_migration(self, key: bytes, target: Redis) -> None:
        """Move a key, and leave its slot half way: the old master answers ASK."""
        source, slot = self.owner(key), key_slot(key)
        _tell(target, "SETSLOT", slot, "IMPORTING", _id(source))
        _tell(source, "SETSLOT", slot, "MIGRATING", _id(target))
        if keys := _tell(source, "GETKEYSINSLOT", slot, 1000):
            source.client.migrate(HOST, target.port, keys, 0, 5000, auth=self._password or None)

    def end_migration(self, key: bytes, target: Redis) -> None:
        for node in [target, *self.masters]:
            _tell(node, "SETSLOT", key_slot(key), "NODE", _id(target))

    def _start(self) -> None:
        for third in range(3):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // 3 for n in (third, third + 1))
            node = self._join(epoch=third + 1)
            _tell(node, "ADDSLOTS", *range(first, end))
        self._await_agreement(listed=3)

    def _join(self, epoch: int = 0) -> Redis:
        # Nodes gossip twice in each timeout, so it is short until they agree.
        settings = {"cluster-enabled": "yes", "cluster-node-timeout": 2000}
        node = self._node(
            {**settings, "cluster-port": free_port(), "cluster-require-full-coverage": "no"}
        )
        if epoch:
            _tell(node, "SET-CONFIG-EPOCH", epoch)
        for other in self.nodes:
            _tell(node, "MEET", HOST, other.port, other.settings["cluster-port"])
        self.nodes.append(node)
        return node

    def _await_agreement(self, listed: int) -> None:
        def agrees(node: Redis) -> bool:
            # CLUSTER SLOTS leaves out a replica that has replicated nothing, so NODES is read.
            lines = _text(_tell(node, "NODES")).splitlines()
            serving = [line for line in lines if "slave" in line or len(line.split()) > 8]
            return len(serving) == listed and "cluster_state:ok" in _text(_tell(node, "INFO"))

        self._set_node_timeout(2000)
        eventually(lambda: all(map(agrees, self.nodes)), what="the Cluster to form")
        self._set_node_timeout(_LONG)

    def _set_node_timeout(self, milliseconds: int) -> None:
        for node in self.nodes:
            if node.running:
                node.client.config_set("cluster-node-timeout", milliseconds)


def _tell(node: Redis, *words: object) -> Any:
    return node.client.execute_command("CLUSTER", *words)


def _text(reply: bytes | str) -> str:
    return reply.decode() if isinstance(reply, bytes) else reply


def _id(node: Redis) -> str:
    return _text(_tell(node, "MYID"))


def _await_link(replica: Redis) -> None:
    eventually(
        lambda: replica.client.info("replication").get("master_link_status") == "up",
        what="the replica to catch up",
    )
