"""Measures what shards cost: `python -m benchmarks.shards [--citus]`.

Servers with and without shards take turns. It prints each one's first calls a second, the CPU time
of a call in the server and in the database, and the connections that the database has.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.callers import callers
from benchmarks.rows import BATCHERS, Load, Setup
from benchmarks.stacks import PLAIN_POSTGRES, cpu_seconds
from tests.support.citus import Citus
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer

_LOADS = {
    "tasks": Load(Setup("semel"), "tasks", callers=256),
    "batches": Load(Setup("semel"), "batches", callers=BATCHERS),
}
_CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"


def measure(counts: list[int], load: Load, turns: int, seconds: float, *, citus: bool) -> None:
    with ExitStack() as stack:
        if citus:
            cluster = stack.enter_context(Citus(2, {"fsync": "on"}))
            postgres, workers = cluster.coordinator, cluster.workers
        else:
            postgres, workers = stack.enter_context(Postgres(PLAIN_POSTGRES)), []
        servers = {}
        for count in counts:
            # Each has a main store of its own, which on Citus stays on the coordinator.
            name, redis = f"?application_name=of{count}", stack.enter_context(Redis())
            main = postgres.create_database() + name
            config = f'[namespaces.default]\nshards = {count}\nstore = "{postgres.url()}{name}"'
            server = SemelServer(main, redis.url, config=config if count > 1 else "")
            servers[count] = stack.enter_context(server)
        loaders = {
            count: stack.enter_context(callers("semel", load.driver, server.address))
            for count, server in servers.items()
        }

        def cpu(count: int) -> list[float]:
            on_workers = sum(cpu_seconds(worker.pid) for worker in workers)
            return [cpu_seconds(servers[count].pid), cpu_seconds(postgres.pid), on_workers]

        rates, calls = defaultdict(list), dict.fromkeys(counts, 0.0)
        used = {count: [0.0] * 3 for count in counts}
        for loader in loaders.values():
            loader.warm(load, seconds)
        for turn in range(turns):
            for count in counts[:: -1 if turn % 2 else 1]:
                before, measured = cpu(count), loaders[count].measure(load, seconds)
                spent = zip(used[count], before, cpu(count), strict=True)
                used[count] = [total + end - start for total, start, end in spent]
                rates[count].append(measured["rate"])
                calls[count] += measured["calls"]
        idle = {count: cpu(count) for count in counts}
        time.sleep(2 * seconds)
        print(
            "| Shards | Calls a second | Server µs | Postgres µs | Workers µs | Connections |",
            end="",
        )
        print(" Idle server, % of a core |\n" + "|---:" * 7 + "|")
        for count in counts:
            at_rest = 100 * (cpu(count)[0] - idle[count][0]) / (2 * seconds)
            ((connections,),) = postgres.sql(_CONNECTIONS, [f"of{count}"])
            costs = [1e6 * total / calls[count] for total in used[count]]
            cells = count, statistics.geometric_mean(rates[count]), *costs, connections, at_rest
            print("|", " | ".join(f"{cell:,.0f}" for cell in cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shards", description=__doc__)
    option = parser.add_argument
    option("--shards", type=int, nargs="+", default=[1, 4], help="the counts to compare")
    option("--load", choices=_LOADS, default="tasks", help="256 callers, or batches of 500")
    option("--citus", action="store_true", help="on a coordinator and two workers")
    option("--turns", type=int, default=6)
    option("--seconds", type=float, default=0.5, help="the length of a turn")
    given = parser.parse_args()
    measure(given.shards, _LOADS[given.load], given.turns, given.seconds, citus=given.citus)


if __name__ == "__main__":
    main()
