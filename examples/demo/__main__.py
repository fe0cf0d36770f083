"""Sends the same burst of retries to a payment provider twice: bare, then through Semel."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

import semel
from semel_server.app.background import BackgroundServer
from semel_server.config import Config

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


async def main(address: str) -> None:
    print(f"Each order is paid {CONCURRENT} times at once, then {LATE} more times.\n")
    bare = Provider()
    await run("Without Semel", bare, bare.charge)

    guarded = Provider()
    async with semel.AsyncClient(address, namespace="default") as client:

        @client.idempotent("charge", key=lambda order: order.id, on_unknown="hold")
        async def charge(order: Order) -> str:
            return await guarded.charge(order)

        await run("With Semel", guarded, charge)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        store = f"sqlite:///{directory}/demo.db"
        config = Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", store=store)
        with BackgroundServer(config) as server:
            asyncio.run(main(server.address))
