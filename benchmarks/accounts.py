"""Times finding and erasing one account's records: `python -m benchmarks.accounts [RECORDS]`.

It runs `semel list --account` and `semel erase` against a server with Postgres and Redis. Times
include starting the command. The other rows are copies of one record of another account, which
would be reported as corrupt if the server read any.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from typing import Any

import semel
from benchmarks.fill import filled
from tests.support.redis import Redis
from tests.support.server import SemelServer

OWN_RECORDS = 40
ACCOUNT = "o'brien@example.com"
# As a decorator stores it, and as the gateway does.
_SCOPES = (f"charge:{ACCOUNT}", "http:o%27brien@example.com")
_OTHER_ACCOUNT = "mcgrath@example.com"
MOST_SECONDS = {"list": 5, "erase": 10}


def timed(server: SemelServer, *arguments: str) -> tuple[float, Any]:
    command = [sys.executable, "-m", "semel_server", *arguments, "--account", ACCOUNT, "--json"]
    started = time.monotonic()
    output = subprocess.check_output([*command, "--address", server.address])
    return time.monotonic() - started, json.loads(output)


def measure(records: int, env: dict[str, str]) -> dict[str, float]:
    with filled(records - OWN_RECORDS, _OTHER_ACCOUNT, env) as postgres, Redis() as redis:
        postgres.start()
        with SemelServer(postgres.url(), redis.url, env=env) as server:
            with semel.Client(server.address, timeout=60) as client:
                for number in range(OWN_RECORDS):
                    key, scope = f"order-{number}", _SCOPES[number % 2]
                    token = client.claim(key, scope=scope, fingerprint="f").token
                    client.complete(key, token, semel.Result(body=b"paid"), scope=scope)
            listing, listed = timed(server, "list")
            erasing, erased = timed(server, "erase", "--reason", "benchmark")
    found = len(listed["entries"]), erased["erased"], listed["corrupt_ids"], listed["more"]
    if found != (OWN_RECORDS, OWN_RECORDS, [], {}):
        raise RuntimeError(f"listed, erased, corrupt and left over: {found}")
    return {"list": listing, "erase": erasing}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accounts", description=__doc__)
    parser.add_argument("records", type=int, nargs="?", default=5_000_000)
    parser.add_argument("--sealed", action="store_true", help="with encryption_keys")
    given = parser.parse_args()
    env = {"SEMEL_ENCRYPTION_KEYS": os.urandom(32).hex()} if given.sealed else {}
    seconds = measure(given.records, env)
    print(
        f"{OWN_RECORDS} of {given.records:,} records: listed in {seconds['list']:.1f} s,"
        f" erased in {seconds['erase']:.1f} s"
    )
    return int(any(seconds[name] > most for name, most in MOST_SECONDS.items()))


if __name__ == "__main__":
    sys.exit(main())
