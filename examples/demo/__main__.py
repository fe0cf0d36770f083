"""Sends the same burst of retries to a payment provider twice: bare, then through Semel.

With --console, it then leaves the web console open on those records and some samples.
"""

import argparse
import asyncio
import signal
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

import semel
from examples.demo import samples
from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from semel_server.config.model import NamespaceConfig

CONCURRENT = 8
LATE = 2


@dataclass(frozen=True)
class Order:
    id: str
    cents: int


ORDERS = [Order("order-1", 19_99), Order("order-2", 250_00), Order("order-3", 4_50)]
Pay = Callable[[Order], Awaitable[str]]


class Provider:
    """Charges the card each time it is asked."""

    def __init__(self) -> None:
        self.charges: list[Order] = []

    async def charge(self, order: Order) -> str:
        await asyncio.sleep(0.1)
        self.charges.append(order)
        return f"ch_{len(self.charges)}"


async def retry_storm(pay: Pay, order: Order) -> set[str]:
    """Pay many times at once, then again after it is over. Return the charge ids seen."""
    concurrent = await asyncio.gather(*(pay(order) for _ in range(CONCURRENT)))
    late = [await pay(order) for _ in range(LATE)]
    return {*concurrent, *late}


async def run(title: str, provider: Provider, pay: Pay) -> None:
    answers = await asyncio.gather(*(retry_storm(pay, order) for order in ORDERS))
    charges = Counter(provider.charges)
    table = Table("Order", title=title, title_justify="left", box=box.SIMPLE)
    for heading in ("Price", "Requests", "Charges", "Charged", "Distinct answers"):
        table.add_column(heading, justify="right")
    for order, seen in zip(ORDERS, answers, strict=True):
        table.add_row(
            order.id,
            dollars(order.cents),
            str(CONCURRENT + LATE),
            str(charges[order]),
            dollars(order.cents * charges[order]),
            str(len(seen)),
            style="green" if charges[order] == 1 else "red",
        )
    Console().print(table)


def dollars(cents: int) -> str:
    return f"${cents / 100:,.2f}"


async def compare(address: str) -> None:
    print(f"Each order is paid {CONCURRENT} times at once, then {LATE} more times.\n")
    bare = Provider()
    await run("Without Semel", bare, bare.charge)

    guarded = Provider()
    async with semel.AsyncClient(address, namespace="default") as client:

        @client.idempotent("charge", key=lambda order: order.id, scope="", on_unknown="hold")
        async def charge(order: Order) -> str:
            return await guarded.charge(order)

        await run("With Semel", guarded, charge)


async def open_console(address: str) -> None:
    from semel_server.console.server import WebConsole
    from semel_server.console.settings import ConsoleSettings, ConsoleTimings

    for namespace, write in samples.BY_NAMESPACE.items():
        with semel.Client(address, namespace=namespace) as client:
            await asyncio.to_thread(write, client)
    settings = ConsoleSettings(listen="127.0.0.1:0", address=address)
    async with WebConsole(settings, ConsoleTimings()) as console:
        print(f"The console is open at {console.url}, until you press Ctrl-C.")
        print("Try the held keys, the key order-48188, and the account cus_7Hq2.", flush=True)
        await asyncio.Event().wait()


async def main(address: str, *, console: bool) -> None:
    await compare(address)
    if console:
        await open_console(address)
    else:
        print("To look at such records in the web console: make demo ARGS=--console")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="demo", description=__doc__)
    parser.add_argument("--console", action="store_true", help="leave the web console open")
    arguments = parser.parse_args()
    # A shell starts a background job with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as directory:
        config = Config(
            listen="127.0.0.1:0",
            ops_listen="127.0.0.1:0",
            store=f"sqlite:///{directory}/demo.db",
            namespaces=dict.fromkeys(samples.BY_NAMESPACE, NamespaceConfig()),
        )
        with BackgroundServer(config) as server, suppress(KeyboardInterrupt):
            asyncio.run(main(server.address, console=arguments.console))
