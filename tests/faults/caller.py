"""The workload in a process of its own, which a fault can pause or kill."""

import asyncio
import signal
import sys
from pathlib import Path

import msgspec
import uvloop

from tests.faults.history import Recorder
from tests.faults.sender import Sender
from tests.faults.workload import Workload
from tests.support.daemon import Daemon

TOGGLE_DUPLICATES = signal.SIGUSR1


class Orders(msgspec.Struct):
    addresses: list[str]
    seed: str
    rate: float
    epoch: float
    # Each start of the process adds a file to this directory.
    histories: str


class Caller(Daemon):
    def __init__(self, orders: Orders, env: dict[str, str]) -> None:
        super().__init__("caller", env)
        self._orders = orders
        self._starts = 0

    @property
    def answered(self) -> int:
        """Operations decided so far, over all its starts. It lags, and never runs ahead."""
        return sum(int(path.read_text()) for path in self.directory.glob("*.count"))

    def command(self) -> list[str]:
        self._starts += 1
        orders = msgspec.structs.replace(self._orders, seed=self._seed)
        return [sys.executable, "-m", __name__, msgspec.json.encode(orders).decode()]

    def ready(self) -> bool:
        return (self.directory / f"{self._seed}.count").exists()

    @property
    def _seed(self) -> str:
        return f"{self._orders.seed}-{self._starts}"


async def _main(orders: Orders) -> None:
    recorder = Recorder(Path(orders.histories, f"{orders.seed}.jsonl"))
    sender = Sender(orders.addresses, recorder)
    workload = Workload(sender, orders.seed, orders.rate, orders.epoch, holds=True)
    stop = asyncio.Event()

    def toggle_duplicates() -> None:
        workload.duplicate_everything = not workload.duplicate_everything

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(TOGGLE_DUPLICATES, toggle_duplicates)
    running = asyncio.create_task(workload.run(stop))
    draft = Path("draft")
    while not running.done():
        draft.write_text(str(recorder.answered))
        draft.replace(f"{orders.seed}.count")
        await asyncio.wait([running], timeout=0.5)
    await running
    await sender.close()


if __name__ == "__main__":
    uvloop.run(_main(msgspec.json.decode(sys.argv[1], type=Orders)))
