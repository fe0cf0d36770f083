"""A `semel serve` process."""

import json
import sys
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port


class SemelServer(Daemon):
    """Its addresses are known before it starts, and stay the same across restarts.

    `config` is TOML text. With no `store` it uses an SQLite file in its own directory. `launcher`
    is what comes before `serve`, for running under faketime or from another installation.
    The attributes are read again at each start.
    """

    subcommand = "serve"
    ready_event = "serving"

    def __init__(
        self,
        store: str | None = None,
        redis: str | None = None,
        *,
        config: str = "",
        flags: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
        launcher: Sequence[str | Path] = (sys.executable, "-m", "semel_server"),
    ) -> None:
        super().__init__("server", env)
        self.store = store
        self.redis = redis
        self.config = config
        self.flags = list(flags)
        self.launcher = list(launcher)
        self.address = f"{HOST}:{free_port()}"
        self.ops_address = f"{HOST}:{free_port()}"
        self._log_offset = 0

    def events(self, event: str | None = None) -> list[dict[str, Any]]:
        """The JSON log lines so far, or only those of one event."""
        whole_lines = self.log().split("\n")[:-1]
        entries = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return [entry for entry in entries if event in (None, entry.get("event"))]

    def get(self, path: str) -> tuple[int, str]:
        """The status and body of a path on the ops port."""
        return http_get(self.ops_address, path)

    def start(self, *, wait: bool = True) -> Self:
        if not self.running and self.log_file.exists():
            self._log_offset = self.log_file.stat().st_size
        return super().start(wait=wait)

    def command(self) -> list[str | Path]:
        command = [*self.launcher, self.subcommand]
        command += ["--listen", self.address, "--ops-listen", self.ops_address]
        if self.store:
            command += ["--store", self.store]
        if self.redis:
            command += ["--redis", self.redis]
        if self.config:
            config_file = self.directory / "semel.toml"
            config_file.write_text(self.config)
            command += ["--config", config_file]
        return command + self.flags

    def ready(self) -> bool:
        with self.log_file.open("rb") as log:
            log.seek(self._log_offset)
            return f'"{self.ready_event}"'.encode() in log.read()


def http_get(address: str, path: str) -> tuple[int, str]:
    connection = HTTPConnection(address, timeout=10)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()
