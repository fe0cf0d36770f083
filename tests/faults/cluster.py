"""Servers, stores and callers on loopback, with a proxy on every link.

callers -> proxy -> server -> proxy -> Postgres -> synchronous standby
                           -> proxy -> Redis
"""

import math
import os
import sys
import time
from contextlib import ExitStack
from email.utils import parsedate_to_datetime
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from tests.faults.caller import Caller, Orders
from tests.faults.workload import NAMESPACES
from tests.support import faketime
from tests.support.postgres import Postgres
from tests.support.programs import ROOT
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.server import SemelServer
from tests.support.waiting import eventually

SERVERS = 3
CALLERS = 2

_POSTGRES = {
    "max_connections": 50,
    # These two only shorten the faults: recovery from a crash, and the standby's return.
    "checkpoint_timeout": "30s",
    "wal_retrieve_retry_interval": "100ms",
    "wal_keep_size": "512MB",
}


class Node(NamedTuple):
    server: SemelServer
    from_callers: Proxy
    to_postgres: Proxy
    to_redis: Proxy


class Cluster:
    """All that it starts is closed by `cleanup`."""

    def __init__(self, cleanup: ExitStack, mutant: str | None) -> None:
        self.cleanup = cleanup
        self.postgres = cleanup.enter_context(Postgres(_POSTGRES))
        self.standby: Postgres | None = None
        self.redis = cleanup.enter_context(Redis())
        self.callers: list[Caller] = []
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
        self._env = {"PYTHONPATH": os.pathsep.join(paths)}
        self.nodes = [self._node(mutant) for _ in range(SERVERS)]
        self.addresses = [node.from_callers.address for node in self.nodes]
        self._skewed = self.nodes[-1].server
        self._clock_file = self._skewed.directory / "clock"
        self._clock_file.write_text("+0")
        self._skewed.env |= _faketime(self._clock_file)
        for node in self.nodes:
            node.server.start(wait=False)
        self.replace_standby()
        for node in self.nodes:
            node.server.wait_until_ready()

    def start_callers(self, seed: int, rate: float, histories: Path) -> None:
        epoch = time.monotonic()
        for number in range(CALLERS):
            orders = Orders(self.addresses, f"{seed}-{number}", rate, epoch, str(histories))
            self.callers.append(self.cleanup.enter_context(Caller(orders, self._env)))

    def replace_standby(self) -> None:
        """Start a synchronous standby, if a failover has used the last one up."""
        if self.standby is None:
            self.standby = self.cleanup.enter_context(self.postgres.standby())

    def set_clock(self, offset: int) -> None:
        """Step one running server's time of day, and wait until it shows the new time."""
        draft = self._clock_file.with_suffix(".new")
        draft.write_text(f"{offset:+}")
        draft.replace(self._clock_file)
        eventually(lambda: abs(_clock_error(self._skewed) - offset) < 30, what="the clock to step")

    def last_words(self) -> str:
        """The end of each log, to explain a run that could not go on."""
        daemons = [self.postgres, self.standby, *(n.server for n in self.nodes), *self.callers]
        return "".join(f"\n--- {d.name}\n{d.log()[-1500:]}" for d in daemons if d is not None)

    def _node(self, mutant: str | None) -> Node:
        enter = self.cleanup.enter_context
        to_postgres = enter(Proxy(self.postgres.address))
        to_redis = enter(Proxy(self.redis.address))
        module = ["tests.faults.mutants", mutant] if mutant else ["semel_server"]
        server = SemelServer(
            # Without a handshake for TLS, a copy of the connection's bytes is a valid session.
            to_postgres.reroute(self.postgres.url()) + "?sslmode=disable",
            to_redis.reroute(self.redis.url),
            config=_config(),
            flags=["--log-level", "error"],
            env=self._env,
            launcher=[sys.executable, "-m", *module],
        )
        self.cleanup.callback(server.close)
        return Node(server, enter(Proxy(server.address)), to_postgres, to_redis)


def _config() -> str:
    return "".join(
        f"[namespaces.{name}]\n"
        f'retention = "{"forever" if math.isinf(retention) else f"{retention}s"}"\n'
        f'on_unknown = "{"hold" if hold else "retry"}"\n'
        for name, (retention, hold) in NAMESPACES.items()
    )


def _faketime(clock_file: Path) -> dict[str, str]:
    """The `faketime` command sets one offset for good. Its library can follow a file."""
    return {
        "LD_PRELOAD": faketime.library(),
        "FAKETIME_TIMESTAMP_FILE": str(clock_file),
        "FAKETIME_CACHE_DURATION": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }


def _clock_error(server: SemelServer) -> float:
    connection = HTTPConnection(server.ops_address, timeout=10)
    try:
        connection.request("GET", "/healthz")
        date = connection.getresponse().headers["Date"]
    finally:
        connection.close()
    return parsedate_to_datetime(date).timestamp() - time.time()
