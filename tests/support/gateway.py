"""A `semel gateway` process."""

import sys
from collections.abc import Mapping
from pathlib import Path

from tests.support.server import SemelServer


class GatewayProcess(SemelServer):
    """`flags` follow its two listen addresses, which stay the same across restarts."""

    def __init__(
        self, *flags: str | Path, config: str = "", env: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(config=config, flags=flags, env=env)
        self.name = "gateway"

    def command(self) -> list[str | Path]:
        command: list[str | Path] = [sys.executable, "-m", "semel_server", "gateway"]
        command += ["--listen", self.address, "--ops-listen", self.ops_address]
        if self.config:
            config_file = self.directory / "gateway.toml"
            config_file.write_text(self.config)
            command += ["--config", config_file]
        return command + self.flags

    def ready(self) -> bool:
        with self.log_file.open("rb") as log:
            log.seek(self._log_offset)
            return b'"gateway_serving"' in log.read()
