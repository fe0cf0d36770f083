"""Three replicas are restarted in turn while the Python client keeps them busy."""

import asyncio
import itertools
import re
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import semel
from tests.support.waiting import eventually


def calls_served(server):
    _, metrics = server.get("/metrics")
    return sum(map(float, re.findall(r"^semel_rpcs_total\S* (\S+)$", metrics, re.MULTILINE)))


class Load:
    """Pays each order through a sync and an async client at once, until it is stopped."""

    def __init__(self, target):
        self.stopping = False
        self.charges = []
        self.answers = []
        self.client = semel.Client(target)
        self.async_client = semel.AsyncClient(target)

    def in_a_thread(self, lane):
        @self.client.idempotent("charge", key=lambda order: order, scope="", on_unknown="hold")
        def charge(order: str) -> str:
            self.charges.append(order)
            return uuid.uuid4().hex

        for order in self.orders(lane):
            self.answers.append((order, charge(order)))

    async def in_tasks(self, lanes):
        @self.async_client.idempotent(
            "charge", key=lambda order: order, scope="", on_unknown="hold"
        )
        async def charge(order: str) -> str:
            self.charges.append(order)
            await asyncio.sleep(0.01)
            return uuid.uuid4().hex

        async def pay(lane):
            for order in self.orders(lane):
                self.answers.append((order, await charge(order)))

        async with self.async_client:
            await asyncio.gather(*map(pay, lanes))

    def orders(self, lane):
        numbers = itertools.takewhile(lambda _: not self.stopping, itertools.count())
        return (f"order-{lane}-{number}" for number in numbers)


def test_callers_see_no_error(make_server, database, redis):
    replicas = [make_server(database, redis.url) for _ in range(3)]
    # Several addresses, as a headless Service gives.
    load = Load(",".join(replica.address for replica in replicas))

    with load.client, ThreadPoolExecutor(5) as pool:
        callers = [pool.submit(load.in_a_thread, lane) for lane in range(4)]
        callers.append(pool.submit(asyncio.run, load.in_tasks(range(16))))

        def wait_until_busy(replica):
            eventually(lambda: calls_served(replica) >= 100 or any(c.done() for c in callers), 60)

        try:
            for replica in replicas:
                wait_until_busy(replica)
                assert replica.stop() == 0
                replica.start()
                wait_until_busy(replica)
        finally:
            load.stopping = True
        for caller in callers:
            caller.result()

    assert set(Counter(load.charges).values()) == {1}
    assert sorted(order for order, _ in set(load.answers)) == sorted(load.charges)
    assert len(load.answers) > len(load.charges) > 100
