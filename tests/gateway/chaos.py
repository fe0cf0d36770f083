"""Payments through nginx, two gateways and a Node or Go service, while all but nginx are killed.

python -m tests.gateway.chaos [PAYMENTS]
"""

import asyncio
import itertools
import random
import sys
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from tests.gateway.daemons import Listener, Nginx
from tests.support.daemon import run
from tests.support.gateway import GatewayProcess
from tests.support.janitor import scratch_directory
from tests.support.postgres import Postgres
from tests.support.programs import program
from tests.support.redis import Redis
from tests.support.server import SemelServer

SERVICES = Path(__file__).with_name("services")
CALLERS = 32
# One process is killed each time so many payments have ended, if the last one is back by then.
PAYMENTS_PER_KILL = 80
# The header is nginx's to set, and here the test's clients stand in for its authentication.
RETRYING = {
    'X-User-Id ""': "X-User-Id $http_x_user_id",
    "proxy_next_upstream error timeout;": (
        "proxy_next_upstream error timeout non_idempotent http_502 http_503 http_504;"
    ),
}


@dataclass
class Report:
    acknowledged: dict = field(default_factory=dict)
    held: set = field(default_factory=set)
    changed: set = field(default_factory=set)
    """Keys whose acknowledged answer did not replay byte for byte."""
    runs: Counter = field(default_factory=Counter)
    events: Counter = field(default_factory=Counter)

    @property
    def second_runs(self):
        return [key for key, runs in self.runs.items() if runs > 1]

    def __str__(self):
        return (
            f"{len(self.acknowledged):,} acknowledged, {len(self.held):,} held,"
            f" {len(self.second_runs)} run twice, {len(self.changed)} replayed differently;"
            f" {dict(self.events)}"
        )


def pay_under_faults(payments, gateway_flags=()):
    directory = scratch_directory("chaos")
    ledger = directory / "ledger"
    run(program("go"), "build", "-o", directory / "payments", SERVICES / "payments.go")
    node = [program("node"), SERVICES / "payments.js"]
    services = [
        Listener("node", lambda port: [*node, str(port), ledger]),
        Listener("go", lambda port: [directory / "payments", str(port), ledger]),
    ]
    with ExitStack() as stack:
        start = stack.enter_context
        database = start(Postgres({"fsync": "off"})).create_database()
        server = start(SemelServer(database, start(Redis()).url))
        flags = ["--address", server.address, "--operation", "shop", "--on-unknown", "hold"]
        flags += ["--caller-header", "X-User-Id", "--required", "--lease", "3s", *gateway_flags]
        gateways = [
            start(GatewayProcess("--upstream", start(service).address, *flags))
            for service in services
        ]
        addresses = {
            f"gateway-{number}:8080": f"{gateway.address} max_fails=0"
            for number, gateway in enumerate(gateways, 1)
        }
        nginx = start(Nginx("nginx-gateway.conf", addresses | RETRYING))
        report = asyncio.run(_Load(nginx.address, payments).run([*gateways, *services]))
        report.events["resent by nginx"] = nginx.resent()
    report.runs.update(ledger.read_text().split())
    return report


class _Load:
    def __init__(self, address, payments):
        self._url = f"http://{address}/charges"
        self._keys = [str(uuid.uuid4()) for _ in range(payments)]
        self._report = Report()
        self._random = random.Random(1)

    async def run(self, victims):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._session:
            paying = asyncio.ensure_future(self._each(self._keys, self._pay))
            await self._kill(victims, paying)
            await paying
            await self._each(list(self._report.acknowledged), self._check)
        return self._report

    async def _each(self, keys, step):
        shared = iter(keys)

        async def caller():
            for key in shared:
                await step(key)

        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    async def _kill(self, victims, paying):
        report = self._report
        for victim in itertools.cycle(victims):
            due = len(report.acknowledged) + len(report.held) + PAYMENTS_PER_KILL
            while len(report.acknowledged) + len(report.held) < due:
                if paying.done():
                    return
                await asyncio.sleep(0.01)
            await asyncio.to_thread(victim.kill)
            report.events[f"kills of {victim.name}"] += 1
            await asyncio.to_thread(victim.start)

    async def _pay(self, key):
        if self._random.random() < 0.2:
            with suppress(aiohttp.ClientError):
                try:
                    async with asyncio.timeout(self._random.uniform(0.001, 0.04)):
                        answer = await self._send(key)
                    if answer[0] == 201:
                        self._report.acknowledged[key] = answer
                        return
                except TimeoutError:
                    self._report.events["hang-ups"] += 1
        answer = await self._settle(key)
        if answer[0] == 201:
            self._report.acknowledged[key] = answer
        else:
            self._report.held.add(key)

    async def _check(self, key):
        if await self._settle(key) != self._report.acknowledged[key]:
            self._report.changed.add(key)

    async def _settle(self, key):
        """Retry, as a client would, until the payment is made or held."""
        async with asyncio.timeout(120):
            while True:
                with suppress(aiohttp.ClientError):
                    status, _, body = answer = await self._send(key)
                    if status == 201 or b"problem:held" in body:
                        return answer
                    assert status in (409, 502, 503, 504), answer
                await asyncio.sleep(0.1)

    async def _send(self, key):
        headers = {"Idempotency-Key": key, "X-User-Id": key[0]}
        async with self._session.post(self._url, data=key, headers=headers) as response:
            return response.status, response.headers.get("X-Charge"), await response.read()


if __name__ == "__main__":
    result = pay_under_faults(int((sys.argv[1:] or [10_000])[0]))
    print(result)
    sys.exit(bool(result.second_runs or result.changed))
