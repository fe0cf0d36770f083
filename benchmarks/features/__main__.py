"""`python -m benchmarks.features` prints one Markdown table."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack

import uvloop

import semel
from benchmarks.features import databases, functions, web
from benchmarks.features.cases import Case, measure
from benchmarks.stacks import PLAIN_POSTGRES
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer


def cases(closing: ExitStack) -> Iterator[Case]:
    start = closing.enter_context
    postgres, redis = start(Postgres(PLAIN_POSTGRES)), start(Redis())
    address = start(SemelServer(postgres.create_database(), redis.url)).address
    keys = {"SEMEL_ENCRYPTION_KEYS": os.urandom(32).hex()}
    sealed = start(SemelServer(postgres.create_database(), start(Redis()).url, env=keys)).address
    url = postgres.create_database()
    databases.configure_django(url)
    loop = uvloop.new_event_loop()
    closing.callback(loop.close)
    client, async_client = start(semel.Client(address)), semel.AsyncClient(address)
    closing.callback(lambda: loop.run_until_complete(async_client.close()))

    yield from functions.decorated(client, "Function")
    yield from functions.decorated(start(semel.Client(sealed)), "Function, sealed")
    yield from functions.awaited(async_client, loop)
    yield from functions.blocks(client)
    yield from web.asgi_middleware(async_client, loop)
    yield from web.fastapi_decorator(async_client, loop)
    yield from web.wsgi_middleware(client)
    yield from web.django_and_drf(client)
    yield from web.interceptor(client)
    yield from databases.receipts(client, url)
    yield from web.drf_receipts(client)
    yield from databases.commit_watch(address, url)
    yield from functions.consumers(client)
    yield from functions.waiters(async_client, loop)
    yield from functions.cold_starts(address)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features")
    parser.add_argument("--seconds", type=float, default=0.4, help="the time for each row")
    parser.add_argument("--turns", type=int, default=3, help="the fewest turns for each row")
    parser.add_argument("--only", default="", help="time only the rows that contain this text")
    options = parser.parse_args()
    print("| Feature | Input | Without Semel, ms | With, ms | Added, ms | Replay, ms |")
    print("|---|---|---:|---:|---:|---:|")
    with ExitStack() as closing:
        for case in cases(closing):
            if options.only.lower() in f"{case.feature} {case.input}".lower():
                bare, first, *replay = measure(case, options.seconds, options.turns)
                cells = [_figure(ms) for ms in (bare, first, first - bare, *replay)]
                row = [case.feature, case.input, *cells, *[""] * (not replay)]
                print(f"| {' | '.join(row)} |", flush=True)


def _figure(ms: float) -> str:
    return f"{ms:,.{2 if abs(ms) < 1 else 1 if abs(ms) < 100 else 0}f}"


if __name__ == "__main__":
    main()
