"""Outages of a real Postgres, as a client and a server live through them.

Run as a script, it takes each at full size, with default settings, and prints what it counted.
`test_outages.py` runs small versions.
"""

import argparse
import logging
import re
import resource
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import semel
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.service import kept_endings
from tests.faults.memory import CONFIG, MIB, peak_memory
from tests.service.core.harness import connect
from tests.support.postgres import Postgres
from tests.support.server import SemelServer
from tests.support.waiting import eventually


def protect(client: semel.Client, work: Callable[[str], object], **options) -> Callable:
    return client.idempotent("pay", key=str, scope="", **options)(work)


def new_keys(count: int) -> list[str]:
    return [uuid.uuid4().hex for _ in range(count)]


def until_granting(client: semel.Client) -> None:
    first = protect(client, lambda key: None, on_unknown="retry")
    eventually(lambda: first(uuid.uuid4().hex) or True, 60, ignoring=semel.SemelError)


def postgres_away(seconds: float, *, client_exits: bool = False, lease=None, **settings) -> Counter:
    """54 payments finish while Postgres is down. Their customers retry through another server."""
    keys, runs = new_keys(54), Counter()
    running = threading.Barrier(len(keys) + 1)

    def pay(key):
        runs[key] += 1
        if runs[key] == 1:
            running.wait()
            running.wait()
        return "paid"

    with Postgres() as postgres, ThreadPoolExecutor(len(keys)) as threads:
        url = postgres.create_database()
        with (
            SemelServer(url) as server,
            SemelServer(url) as other,
            semel.Client(server.address, **settings) as client,
            semel.Client(other.address) as customer,
        ):
            until_granting(client)
            for key in keys:
                threads.submit(protect(client, pay, on_unknown="retry", lease=lease), key)
            running.wait()
            postgres.crash()
            running.wait()
            time.sleep(seconds)
            # Only one process is left that knows the results.
            if client_exits:
                client.close()
            else:
                server.kill()
                server.start()
            postgres.start()
            retry = protect(customer, pay, on_unknown="retry")
            for answer in threads.map(
                lambda key: eventually(lambda: retry(key), 90, ignoring=semel.SemelError), keys
            ):
                assert answer == "paid"
    return Counter("one run" if count == 1 else "second run" for count in runs.values())


def standby_away(seconds: float, **settings) -> Counter:
    """25 calls a second under `hold`, while commits wait for a synchronous standby."""
    keys, ran = new_keys(int(25 * seconds)), set()

    def pay(key):
        ran.add(key)

    with (
        Postgres() as postgres,
        postgres.standby() as standby,
        SemelServer(postgres.create_database()) as server,
        semel.Client(server.address, **settings) as client,
        semel.Client(server.address) as operator,
        ThreadPoolExecutor(len(keys)) as threads,
    ):
        until_granting(operator)
        standby.freeze()
        calls = []
        for key in keys:
            calls.append(threads.submit(protect(client, pay, on_unknown="hold"), key))
            time.sleep(1 / 25)
        standby.thaw()
        assert {type(call.exception()) for call in calls} <= {
            semel.UnavailableError,
            type(None),
        }
        eventually(lambda: not client.unrecorded().size, 90)
        records = {key: operator.lookup(key, operation="pay") for key in keys}
    return Counter(_fate(record, key in ran) for key, record in records.items())


def _fate(record: semel.Record, ran: bool) -> str:
    if ran:
        return "completed" if record.result else "result lost"
    if record.state not in (semel.State.ABSENT, semel.State.FAILED) or record.previous_unknown:
        return "in doubt"
    return "grant withdrawn" if record.attempt else "never granted"


def large_results() -> dict[str, object]:
    """Results of 1 MiB, ten times as many as a server keeps, finish while Postgres is down."""
    dropped = Counter()
    log = logging.getLogger("semel")
    log.addFilter(lambda line: dropped.update(["is dropped" in line.getMessage()]) and False)
    with (
        Postgres() as postgres,
        SemelServer(postgres.create_database(), config=CONFIG) as server,
        semel.Client(server.address, record_timeout=0.5) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        until_granting(client)
        keys = new_keys(10 * kept_endings.MAX_BYTES // MIB)
        blocks = [client.once("pay", key, scope="", payload=1, on_unknown="hold") for key in keys]
        assert not any(block.__enter__().replay for block in blocks)
        postgres.crash()

        def finish():
            with suppress(IndexError):
                while block := blocks.pop():
                    with suppress(semel.UnavailableError):
                        block.complete(semel.Result(body=b"x" * (MIB - 1024)))

        for finished in [threads.submit(finish) for _ in range(16)]:
            finished.result()
        report = {"client": client.unrecorded(), "client's lines": dropped[True], **_kept(server)}
        report["client's peak MiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        postgres.start()
        eventually(lambda: not (client.unrecorded().size or _kept(server)["kept"]), 90)
        states = Counter(client.lookup(key, operation="pay").state.name for key in keys)
        return report | {"server's peak MiB, with recovery": peak_memory(server) // MIB, **states}


def small_results() -> dict[str, object]:
    """The same for the server alone, with results of 100 bytes."""
    with (
        Postgres() as postgres,
        SemelServer(postgres.create_database(), config=CONFIG) as server,
        connect(server.address) as channel,
    ):
        postgres.crash()
        for _ in range(320):
            request = pb.BatchRequest()
            for key in new_keys(1000):
                complete = pb.CompleteRequest(key=key, token=key, result={"body": bytes(100)})
                request.operations.add(complete=complete)
            IdempotencyServiceStub(channel).Batch(request, timeout=60)
        report = _kept(server)
        server.kill()
        return report


def _kept(server: SemelServer) -> dict[str, object]:
    metrics = dict(re.findall(r"^semel_(kept_\w+) (\S+)$", server.get("/metrics")[1], re.MULTILINE))
    return {
        "kept": int(float(metrics["kept_endings"])),
        "not kept": int(float(metrics["kept_endings_dropped_total"])),
        "server's lines": server.log().count('"ending_not_kept"'),
        "server's peak MiB": peak_memory(server) // MIB,
    }


RUNS = {
    "postgres": lambda: postgres_away(120),
    "deploy": lambda: postgres_away(30, client_exits=True),
    "standby": lambda: standby_away(15),
    "large": large_results,
    "small": small_results,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=RUNS)
    print(dict(RUNS[parser.parse_args().run]()))
