"""Functions, `once`, consumers, waiters and cold processes."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Literal

import semel
from benchmarks.features.cases import SIZES, Case, Runs, orders

Lines = list[dict[str, Any]]

_FIRST_CALL = """
import semel, sys
address, key = sys.argv[1:]
semel.Client(address).idempotent("cold", key=str, scope="", on_unknown="retry")(lambda key: 1)(key)
"""


def _echo(key: str, lines: Lines) -> Lines:
    Runs.count += 1
    return lines


async def _async_echo(key: str, lines: Lines) -> Lines:
    return _echo(key, lines)


def _options() -> dict[str, Any]:
    return {"key": lambda key: key, "scope": "", "on_unknown": "retry"}


def decorated(client: semel.Client, feature: str) -> Iterator[Case]:
    protected = client.idempotent("function", **_options())(_echo)
    for name, size in SIZES.items():
        lines = orders(size)
        yield Case(feature, name, partial(_echo, lines=lines), partial(protected, lines=lines))


def awaited(client: semel.AsyncClient, loop: asyncio.AbstractEventLoop) -> Iterator[Case]:
    def run(function: Callable[..., Awaitable[Lines]], lines: Lines, key: str) -> None:
        loop.run_until_complete(function(key, lines))

    protected = client.idempotent("awaited", **_options())(_async_echo)
    for name, size in SIZES.items():
        lines = orders(size)
        steps = partial(run, _async_echo, lines), partial(run, protected, lines)
        yield Case("Async function", name, *steps)


def blocks(client: semel.Client) -> Iterator[Case]:
    def block(body: bytes, key: str) -> None:
        with client.once("block", key, scope="", on_unknown="retry", json_payload=body) as attempt:
            if attempt.replay is None:
                _echo(key, [])
                attempt.complete(semel.Result(body=body))

    for name, size in SIZES.items():
        body = json.dumps(orders(size)).encode()
        yield Case("`once`", name, partial(_echo, lines=[]), partial(block, body))


def consumers(client: semel.Client) -> Iterator[Case]:
    [line] = orders(100)

    def handle(message: dict[str, Any]) -> None:
        Runs.count += 1

    def batch(count: int, key: str) -> Lines:
        return [{"id": f"{key}-{number}", **line} for number in range(count)]

    def bare(count: int, key: str) -> None:
        for message in batch(count, key):
            handle(message)

    def consume(policy: Literal["retry", "hold"], count: int, key: str) -> None:
        messages = batch(count, key)
        client.consume("ship", messages, handle, key=lambda m: m["id"], scope="", on_unknown=policy)

    for policy in ("retry", "hold"):
        for count in (1, 100):
            steps = partial(bare, count), partial(consume, policy, count)
            yield Case(f"Consumer under `{policy}`", f"a batch of {count}", *steps, runs=count)


def waiters(client: semel.AsyncClient, loop: asyncio.AbstractEventLoop) -> Iterator[Case]:
    """Duplicates that come together, timed until the last has the first one's result."""

    async def slow(key: str) -> int:
        Runs.count += 1
        await asyncio.sleep(0.05)
        return 1

    async def together(function: Callable[[str], Awaitable[int]], count: int, key: str) -> None:
        await asyncio.gather(*(function(key) for _ in range(count)))

    def run(function: Callable[[str], Awaitable[int]], count: int, key: str) -> None:
        loop.run_until_complete(together(function, count, key))

    protected = client.idempotent("slow", **_options())(slow)
    for count in (1, 200):
        steps = partial(run, slow, 1), partial(run, protected, 1 + count)
        yield Case("Waiters, behind 50 ms of work", f"{count} at once", *steps, replays=False)


def cold_starts(address: str) -> Iterator[Case]:
    def python(code: str, key: str) -> None:
        subprocess.run([sys.executable, "-c", code, address, key], check=True)

    for name, code in (("`import semel`", "import semel"), ("one call, then exit", _FIRST_CALL)):
        steps = partial(python, "pass"), partial(python, code)
        yield Case("A new process", name, *steps, replays=False, runs=0)
