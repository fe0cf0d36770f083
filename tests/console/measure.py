"""Measures page loads in Chromium on a large store: python -m tests.console.measure [ROWS]."""

import statistics
import sys
import time

import psutil

from semel._transport.endpoint import Endpoint
from tests.console.browser import chromium
from tests.console.helpers import ConsoleProcess
from tests.ops.helpers import Api
from tests.ops.measure import fill
from tests.support.postgres import Postgres
from tests.support.server import SemelServer

LOADS = 11
# In seconds, between two loads. A person reads a page before they open the next.
PAUSE = 1.0
OF_THE_ACCOUNT = 20


def load(page, address):
    """Milliseconds from the start of the navigation to the load event, by the browser's clock."""
    assert page.goto(address).status == 200
    took = page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")
    page.goto("about:blank")  # An account's search would go on.
    time.sleep(PAUSE)
    return took


def cpu_of(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(page, processes):
    page.goto("/held")
    assert page.get_by_text("10,000 keys, oldest first").is_visible()
    for name, address in {
        "Overview": "/",
        "Held keys": "/held",
        "Held keys, the next page": page.get_by_text("Next page").get_attribute("href"),
        "Held keys, filtered": "/held?older_than=1d",
        "Search by key, to the record": "/search?q=key-7",
        "Search by key, no match": "/search?q=nothing",
        "A record with its result": "/record?key=key-10001&show=json",
        "Search by account, the first page": "/search?by=account&q=sought",
    }.items():
        before = cpu_of(processes)
        times = [load(page, address) for _ in range(LOADS)]
        cpu = (cpu_of(processes) - before) / LOADS * 1e3
        print(
            f"{name}: {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms,"
            f" {cpu:.0f} ms of the server's and the console's CPU",
            flush=True,
        )
    started = time.monotonic()
    page.goto("/search?by=account&q=sought")
    page.get_by_text("That is the end of the search.").wait_for(timeout=1_200_000)
    assert page.locator("tbody tr").count() == OF_THE_ACCOUNT
    print(f"Search by account, to its end: {time.monotonic() - started:.0f} s")


def main(rows):
    with (
        Postgres({"shared_buffers": "512MB", "max_wal_size": "4GB"}) as postgres,
        SemelServer(postgres.url()) as server,
        ConsoleProcess(server.address) as console,
        Endpoint(server.address).open() as channel,
    ):
        Api(channel).finish_many([f"order-{n}" for n in range(OF_THE_ACCOUNT)], "charge:sought")
        fill(postgres.url(), rows)
        with chromium() as browser:
            page = browser.new_context(base_url=console.url).new_page()
            page.set_default_timeout(300_000)
            measure(page, [psutil.Process(it.pid) for it in (server, console)])


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
