"""The timers that a namespace's shards share, on virtual time."""

import asyncio
from collections import defaultdict

import pytest

from semel_server.engine.timers import Timer
from tests.simulation.memory import MemoryStore
from tests.simulation.world import Deployment, World
from tests.support.citus import shared_shard_urls

pytestmark = pytest.mark.fast


def play(world, script):
    try:
        return world.scheduler.run(world.loop.create_task(script()))
    finally:
        world.scheduler.close()


def test_sleepers_wake_together_and_one_that_hangs_delays_no_other():
    world, timer, woken = World(0), Timer(), defaultdict(list)

    async def beat(takes):
        while True:
            await timer.sleep(1)
            woken[takes].append(world.now)
            await asyncio.sleep(takes)

    async def script():
        loops = [asyncio.create_task(beat(takes)) for takes in (0.25, 0.5, 2, 100)]
        await asyncio.wait(loops, timeout=5.5)

    play(world, script)
    every = [1, 2.25, 3.5, 4.75]
    assert woken == {0.25: every, 0.5: every, 2: [1, 3.5], 100: [1]}


@pytest.mark.parametrize(("others", "times"), [(0, [0.5, 1.5]), (1, [0.5, 1, 1])])
def test_an_event_wakes_only_its_own_sleeper(others, times):
    world, timer, suspect, woken = World(0), Timer(), asyncio.Event(), []

    async def sleep(*events):
        for event in events:
            await timer.sleep(1, unless=event)
            woken.append(world.now)

    async def script():
        world.loop.call_later(0.5, suspect.set)
        await asyncio.gather(sleep(suspect, None), *[sleep(None) for _ in range(others)])

    play(world, script)
    assert woken == times


@pytest.mark.parametrize("call", ["notes", "due"])
def test_a_server_checks_and_reaps_its_shards_together(monkeypatch, call):
    world, times, real = World(0, sharded=True), defaultdict(list), getattr(MemoryStore, call)

    def noted(store, *arguments):
        times[store].append(world.now)
        return real(store, *arguments)

    monkeypatch.setattr(MemoryStore, call, noted)
    monkeypatch.setattr("semel_server.app.stores.shard_urls", shared_shard_urls)
    (server,) = Deployment(world, "production", 1).servers

    async def script():
        await asyncio.sleep(20)
        times.clear()
        await asyncio.sleep(30)

    play(world, script)
    second = set(times.pop(server.store))
    with_main, with_first = sorted(len(second.intersection(it)) for it in times.values())
    assert (with_main, with_first > 2) == (0, True)
