"""Large replies and large JSON take a bounded share. `tests.faults.memory` has the full loads."""

import asyncio
import os
import sys
import threading

import pytest

import semel
from semel.v1 import idempotency_pb2 as pb
from semel_server.rpc import core_memory
from semel_server.service.jobs import job_for
from semel_server.service.json_worker import JsonWorker
from semel_server.service.reply_budget import MOST_QUEUED, ReplyAccount, ReplyBudget
from tests.faults import memory
from tests.faults.flood import call_headers, connect
from tests.faults.memory import MIB
from tests.support.patient import LAUNCHER
from tests.support.waiting import eventually_async


@pytest.mark.parametrize("case", ["waiters", "unread-calls", "unread-stream"])
async def test_three_hundred_large_replies_are_not_held_at_once(make_server, case):
    server = make_server(config=memory.CONFIG, launcher=LAUNCHER)
    before = memory.peak_memory(server)
    endings = await memory.CASES[case][0](server, 300)
    assert endings.keys() <= {"replay", "unread", "RESOURCE_EXHAUSTED"}
    assert memory.peak_memory(server) - before < 200 * MIB


@pytest.mark.extended
async def test_large_results_that_are_replayed_together_through_redis_stay_in_bounds(
    make_server, database, make_redis
):
    server = make_server(database, make_redis().url, config=memory.CONFIG, launcher=LAUNCHER)
    assert await memory.replays(server, 200, rounds=2) == {"replay": 400}
    assert memory.peak_memory(server) < memory.MOST_MEMORY


async def test_grpc_refuses_calls_before_its_queue_fills_the_memory(make_server):
    """8,000 of these requests are 458 MiB, and gRPC would queue them all."""
    server = make_server(config='memory_limit = "256Mi"', launcher=LAUNCHER)
    async with semel.AsyncClient(server.address, timeout=60) as owner:
        grant = await owner.claim("open", scope="", fingerprint="f", lease=600)
        endings = await memory.queued_requests(server, 8000)
        await owner.complete("open", grant.token, semel.Result(body=b"done"))
    assert endings["RESOURCE_EXHAUSTED"]
    assert memory.peak_memory(server) < 256 * MIB
    async with semel.AsyncClient(server.address, timeout=60) as newcomer:
        assert (await newcomer.claim("open", scope="", fingerprint="f")).result.body == b"done"


async def test_a_server_that_is_short_of_memory_says_so_and_keeps_its_streams(make_server):
    server = make_server(config='memory_limit = "256Mi"', launcher=LAUNCHER)
    async with semel.AsyncClient(server.address, timeout=60) as owner:
        grant = await owner.claim("open", scope="", fingerprint="f", lease=600)
        wait = pb.ClaimRequest(key="open", fingerprint="f", wait={"seconds": 60})
        connection = await connect(server.address)

        def more_waiters_until_short():
            for _ in range(200):
                connection.call(call_headers("Claim", 120), wait.SerializeToString(), len)
            return server.events("memory_short")

        await eventually_async(more_waiters_until_short, 60)
        await owner.complete("open", grant.token, semel.Result(body=b"done"))
    connection.close()


@pytest.mark.parametrize(
    ("setting", "container", "mebibytes"),
    [
        (None, "536870912\n", 288),
        (None, "134217728\n", 64),
        (1024 * MIB, "536870912\n", 800),
        (None, "max\n", 0),
        (None, None, 0),
    ],
)
def test_the_bound_follows_the_containers_limit(
    tmp_path, monkeypatch, setting, container, mebibytes
):
    monkeypatch.setattr(core_memory, "CONTAINER_LIMIT", tmp_path / "memory.max")
    monkeypatch.setattr(os, "environ", {})
    if container:
        core_memory.CONTAINER_LIMIT.write_text(container)
    core_memory.bound_core_memory(setting)
    share = float(os.environ.get(core_memory.THRESHOLD, 0))
    assert round(share * sys.maxsize / MIB) == mebibytes


def fill(account):
    while account.take(1):
        pass


async def test_readers_and_callers_that_stall_leave_room_for_others():
    budget = ReplyBudget(1000)
    fill(ReplyAccount(budget, "stalled", "shop"))
    assert ReplyAccount(budget, "another", "shop").has_room
    for reader in range(100):
        fill(ReplyAccount(budget, reader, "shop"))
    assert budget.held == 750
    assert ReplyAccount(budget, "another", "bank").has_room


async def test_room_goes_to_those_who_still_wait():
    budget, loop = ReplyBudget(1000), asyncio.get_running_loop()
    holder, hurried, patient = (ReplyAccount(budget, "reader", "shop") for _ in range(3))
    fill(holder)
    assert not await hurried.wait_for(5, loop.create_future(), 0)
    waiting = asyncio.create_task(patient.wait_for(7, loop.create_future(), 60))
    await asyncio.sleep(0)
    holder.close()
    assert (await waiting, budget.held) == (True, 7)
    patient.close()
    assert budget.held == 0


async def test_a_stalled_reader_queues_only_so_many():
    budget, loop = ReplyBudget(1000), asyncio.get_running_loop()
    account = ReplyAccount(budget, "reader", "shop")
    fill(account)
    for _ in range(MOST_QUEUED):
        budget.enqueue(account, 1, loop.create_future())
    assert not await account.wait_for(1, loop.create_future(), 3600)


async def test_namespaces_take_turns_at_fingerprinting():
    worker, order, gate = JsonWorker(), [], threading.Event()

    def note(job):
        gate.wait()
        order.append(job.namespace)

    def run(namespace, count):
        job = job_for("claim", pb.ClaimRequest(namespace=namespace, json_payload="1" * MIB))
        return asyncio.create_task(worker.run(namespace, [job] * count, note))

    runs = [*(run("loud", 3) for _ in range(5)), run("quiet", 1)]
    await asyncio.sleep(0)
    gate.set()
    await asyncio.gather(*runs)
    worker.close()
    assert (order.index("quiet"), len(order)) == (1, 16)
