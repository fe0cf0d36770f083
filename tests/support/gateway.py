"""A `semel gateway` process."""

from collections.abc import Mapping
from pathlib import Path

from tests.support.server import SemelServer


class GatewayProcess(SemelServer):
    """`flags` follow its two listen addresses, which stay the same across restarts."""

    subcommand = "gateway"
    ready_event = "gateway_serving"

    def __init__(
        self, *flags: str | Path, config: str = "", env: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(config=config, flags=flags, env=env)
        self.name = "gateway"
