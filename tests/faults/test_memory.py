"""Large replies and large JSON take a bounded share. `tests.faults.memory` has the full loads."""

import asyncio
import threading

import pytest

from semel.v1 import idempotency_pb2 as pb
from semel_server.service.jobs import job_for
from semel_server.service.json_worker import JsonWorker
from semel_server.service.reply_budget import MOST_QUEUED, ReplyAccount, ReplyBudget
from tests.faults import memory
from tests.faults.memory import MIB
from tests.support.patient import LAUNCHER


@pytest.mark.parametrize("case", memory.CASES)
async def test_three_hundred_large_replies_are_not_held_at_once(make_server, case):
    server = make_server(config=memory.CONFIG, launcher=LAUNCHER)
    before = memory.peak_memory(server)
    endings = await memory.CASES[case][0](server, 300)
    assert endings.keys() <= {"replay", "unread", "RESOURCE_EXHAUSTED"}
    assert memory.peak_memory(server) - before < 200 * MIB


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
