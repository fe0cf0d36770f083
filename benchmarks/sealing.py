"""Measures what encryption costs: `python -m benchmarks.sealing`.

Each round runs `semel bench`, with first calls alone, against a fresh server on Postgres and Redis:
once with `encryption_keys` and once without, in alternating order.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

from benchmarks.stacks import PLAIN_POSTGRES
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer


def first_calls_a_second(postgres: Postgres, redis: Redis, seconds: float, *, seal: bool) -> float:
    env = {"SEMEL_ENCRYPTION_KEYS": os.urandom(32).hex()} if seal else {}
    database = postgres.create_database()
    redis.flush()
    with SemelServer(database, redis.url, env=env) as server:
        command = [sys.executable, "-m", "semel_server", "bench", "--address", server.address]
        command += ["--seconds", str(seconds), "--retries", "0", "--json"]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    formats = postgres.sql("SELECT DISTINCT get_byte(body, 0) FROM semel_records", url=database)
    if formats != [(2 if seal else 1,)]:
        raise RuntimeError(f"the rows have the formats {formats}, with seal={seal}")
    postgres.drop_database(database)
    return float(report["calls_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=8)
    options = parser.parse_args()
    shares = []
    with Postgres(PLAIN_POSTGRES) as postgres, Redis() as redis:
        for number in range(options.rounds):
            rates = {
                seal: first_calls_a_second(postgres, redis, options.seconds, seal=seal)
                for seal in ((False, True) if number % 2 else (True, False))
            }
            shares.append(rates[True] / rates[False])
            print(f"unsealed {rates[False]:,.0f}, sealed {rates[True]:,.0f} first calls a second")
    print(
        f"Sealed is {statistics.median(shares):.1%} of unsealed at the median,"
        f" and from {min(shares):.1%} to {max(shares):.1%}."
    )


if __name__ == "__main__":
    main()
