"""Servers, stores and callers on loopback, with a proxy on every connection.

callers -> proxy -> server -> proxy -> the store, as one of `store_setups`
                           -> proxy -> Redis
                           -> proxy -> the other region, if there is one
"""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from email.utils import parsedate_to_datetime
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from tests.faults.caller import Caller, Orders
from tests.faults.checker import Circumstances
from tests.faults.store_setups import SETUPS
from tests.faults.workload import NAMESPACES
from tests.support.daemon import run
from tests.support.faketime import SteppingClock
from tests.support.programs import ROOT
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.server import SemelServer
from tests.support.waiting import eventually

SERVERS = 3
CALLERS = 2


class Node(NamedTuple):
    server: SemelServer
    from_callers: Proxy
    to_redis: Proxy


class Cluster:
    """What faults strike. All that it starts is closed by `cleanup`."""

    def __init__(self, cleanup: ExitStack, setup: str, mutant: str | None) -> None:
        self.cleanup = cleanup
        self.mutant = mutant
        self.known = Circumstances()
        # Whether the fault that is striking has no other beside it.
        self.one_fault = False
        self.store = SETUPS[setup](cleanup)
        self.redis = cleanup.enter_context(Redis())
        self.callers: list[Caller] = []
        self.between_regions: list[Proxy] = []
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
        self._env = {"PYTHONPATH": os.pathsep.join(paths)}
        away = setup == "regions"
        self.nodes = [
            self._node(mutant, self.store.url_for_a_server()) for _ in range(SERVERS - away)
        ]
        if away:
            self.nodes.append(self._node(mutant, None))
            self._divide_into_regions()
        self.addresses = [node.from_callers.address for node in self.nodes]
        self._skewed, self._clock = self.nodes[-1].server, SteppingClock(cached=True)
        self._clock.give_to(self._skewed)
        for node in self.nodes:
            node.server.start(wait=False)
        self.store.mend()
        for node in self.nodes:
            node.server.wait_until_ready()

    def start_callers(self, seed: int, rate: float, histories: Path) -> None:
        epoch = time.monotonic()
        for number in range(CALLERS):
            orders = Orders(self.addresses, f"{seed}-{number}", rate, epoch, str(histories))
            self.callers.append(self.cleanup.enter_context(Caller(orders, self._env)))

    def set_clock(self, offset: int) -> None:
        """Step one running server's time of day, and wait until it shows the new time."""
        self._clock.set(offset)
        eventually(lambda: abs(_clock_error(self._skewed) - offset) < 30, what="the clock to step")

    def stores_with_losses(self) -> list[str]:
        """Those in which `semel recover` finds that writes were lost."""
        shown = subprocess.run(self._recover("--json"), capture_output=True, check=False).stdout
        return [name for name, report in json.loads(shown).items() if report.get("finding")]

    def accept_losses(self) -> None:
        """Shards find their losses one by one, so there it goes on until all of them serve."""

        def accept() -> bool:
            for name in {name.partition("/")[0] for name in self.stores_with_losses()}:
                run(*self._recover("--accept-loss", "--only", name, "--reason", "a drill"))
            return self.store.shards == 1 or not self.one_fault or self.all_stores_serve()

        eventually(accept, 90, what="every shard's loss to be accepted")

    def all_stores_serve(self) -> bool:
        return all(node.server.get("/readyz")[1] == "ready\n" for node in self.nodes)

    def _recover(self, *flags: str) -> list[str | Path]:
        settings: list[str | Path] = ["--store", self.store.url, "--redis", self.redis.url]
        if self.store.shards > 1:
            settings += ["--config", self.nodes[0].server.directory / "semel.toml"]
        return [sys.executable, "-m", "semel_server", "recover", *settings, *flags]

    def last_words(self) -> str:
        """The end of each log, to explain a run that could not go on."""
        daemons = [getattr(self.store, "primary", None), *(n.server for n in self.nodes)]
        return "".join(f"\n--- {d.name}\n{d.log()[-1500:]}" for d in daemons + self.callers if d)

    def _node(self, mutant: str | None, store: str | None) -> Node:
        enter, shards = self.cleanup.enter_context, self.store.shards
        to_redis = enter(Proxy(self.redis.address))
        module = ["tests.faults.mutants", mutant] if mutant else ["semel_server"]
        server = SemelServer(
            store,
            to_redis.reroute(self.redis.url),
            config=_namespaces(f"shards = {shards}\n" if shards > 1 else ""),
            flags=["--log-level", "error"],
            env=self._env,
            launcher=[sys.executable, "-m", *module],
        )
        self.cleanup.callback(server.close)
        return Node(server, enter(Proxy(server.address)), to_redis)

    def _divide_into_regions(self) -> None:
        servers = [node.server for node in self.nodes]
        regions = ""
        for name, server in (("home", servers[0]), ("away", servers[-1])):
            self.between_regions.append(self.cleanup.enter_context(Proxy(server.address)))
            regions += f'regions.{name}.address = "{self.between_regions[-1].address}"\n'
        for server in servers:
            server.config = regions + _namespaces('home = "home"\n')
            server.flags += ["--region", "away" if server is servers[-1] else "home"]


def _namespaces(placement: str) -> str:
    return f"[namespaces.default]\n{placement}" + "".join(
        f"[namespaces.{name}]\n{placement}"
        f'retention = "{"forever" if math.isinf(retention) else f"{retention}s"}"\n'
        f'tombstone = "{"0s" if forgets else "7d"}"\n'
        f'on_unknown = "{"hold" if hold else "retry"}"\n'
        for name, (retention, hold, forgets) in NAMESPACES.items()
    )


def _clock_error(server: SemelServer) -> float:
    connection = HTTPConnection(server.ops_address, timeout=10)
    try:
        connection.request("GET", "/healthz")
        date = connection.getresponse().headers["Date"]
    finally:
        connection.close()
    return parsedate_to_datetime(date).timestamp() - time.time()
