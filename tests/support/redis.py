"""A private Redis server."""

from collections.abc import Mapping
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port
from tests.support.programs import program
from tests.support.waiting import eventually

_DEFAULTS = {"bind": HOST, "save": '""', "repl-diskless-sync-delay": 0}


class Redis(Daemon):
    """Saves nothing unless told to, so a restart empties it.

    Each setting is a line of redis.conf. With `sentinel` the process is a Sentinel.
    """

    def __init__(
        self, settings: Mapping[str, object] | None = None, *, sentinel: bool = False
    ) -> None:
        super().__init__("redis")
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self.settings = {**_DEFAULTS, "port": self.port, **(settings or {})}
        self._mode = ["--sentinel"] if sentinel else []
        password = str(self.settings.get("requirepass", ""))
        self.url = f"redis://{f':{password}@' if password else ''}{self.address}/0"
        self.client = redis.Redis(
            HOST, self.port, password=password, socket_timeout=10, retry=Retry(NoBackoff(), 1)
        )
        # Written once: Sentinel keeps its state by rewriting this file.
        self.config_file = self.directory / "redis.conf"
        self.config_file.write_text("".join(f"{k} {v}\n" for k, v in self.settings.items()))

    def copy_names(self) -> list[bytes]:
        """The keys of a front's copies: all of Semel's but the witness's."""
        return self.client.keys("semel:[^w]*")

    def flush(self) -> None:
        self.client.flushall()

    def replica(self, settings: Mapping[str, object] | None = None) -> "Redis":
        """Start a replica that has caught up, which the caller must close."""
        replica = Redis({"replicaof": f"{HOST} {self.port}", **(settings or {})}).start()
        eventually(
            lambda: replica.client.info("replication")["master_link_status"] == "up",
            what="the replica to catch up",
        )
        return replica

    def promote(self) -> None:
        """Make this replica a master."""
        self.client.replicaof("NO", "ONE")

    def command(self) -> list[str | Path]:
        return [program("redis-server"), self.config_file, *self._mode]

    def ready(self) -> bool:
        try:
            return bool(self.client.ping())
        except redis.RedisError:
            return False

    def close(self) -> None:
        self.client.close()
        super().close()
