"""The real servers pass fixed seeds, a seed repeats exactly, and no mutant passes."""

import asyncio
import itertools
import os
import re
import sys

import pytest

from semel_server.app.recovery import OperatorDecision, decide
from semel_server.trust.recovery import Choice
from tests.faults.history import Key, Kind, Request, Status
from tests.simulation.callers import Sender
from tests.simulation.mutants import MUTANTS, mutated
from tests.simulation.oracle import Excuse
from tests.simulation.run import simulate
from tests.simulation.world import Deployment, Server, World
from tests.support.daemon import run
from tests.support.programs import ROOT

# For each mutant, the rules of which it must break one.
BREAKS = {
    "no_token_check": {"one_valid_token"},
    "no_version_guard": {"one_grant_per_attempt", "no_grant_after_a_finish"},
    "reply_before_commit": {"no_result_lost"},
    "no_check_for_lost_writes": {"no_grant_from_a_store_that_went_back"},
    "kept_result_always_wins": {"one_result"},
    "takes_up_any_skew": {"time_is_steady"},
    "remembers_a_jumped_start": {"every_server_serves_again"},
    "no_write_back": {"no_copied_key_runs_again"},
    "believes_every_testimony": {"no_false_alarm"},
    "believes_every_copy": {"one_result", "no_replay_across_deployments"},
    "no_wait_for_the_witness": {"no_grant_after_a_loss"},
    "always_alone": {"no_grant_after_a_loss"},
}
# Tried first, where few seeds catch the mutant.
RARE_SEEDS = {"always_alone": [3525]}


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(40), marks=pytest.mark.fast),
        *[pytest.param(range(n, n + 200), marks=pytest.mark.extended) for n in (40, 240, 440)],
    ],
    ids=str,
)
def test_fixed_seeds_break_no_rule(seeds):
    assert {seed: found for seed in seeds if (found := simulate(seed).problems)} == {}


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(10), marks=pytest.mark.fast),
        pytest.param(range(10, 110), marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_fixed_seeds_break_no_rule_on_shards(seeds):
    assert {n: found for n in seeds if (found := simulate(n, sharded=True).problems)} == {}


@pytest.mark.extended
def test_a_shards_unnoticed_loss_is_caught():
    with mutated("no_check_for_lost_writes"):
        found = (rule for seed in range(200) for rule, _ in simulate(seed, sharded=True).problems)
        assert "no_grant_from_a_store_that_went_back" in found


@pytest.mark.fast
def test_a_server_may_start_at_any_moment_of_a_clones_renaming():
    world = World(0)
    deployment = Deployment(world, "clone", 1)

    async def play():
        await asyncio.sleep(10)
        lookout = deployment.lookout()
        put_note = lookout.store.put_note

        async def start_a_server_after(*note):
            written = await put_note(*note)
            deployment.servers.append(Server(deployment, "latecomer"))
            await asyncio.sleep(8)
            return written

        lookout.store.put_note = start_a_server_after
        await decide(lookout, OperatorDecision(Choice.AS_NEW_STORE, "ops", "staging"))
        await asyncio.sleep(10)

    world.scheduler.run(world.loop.create_task(play()))
    troubles = [it.routing.troubles() for it in deployment.servers if it.ready]
    world.scheduler.close()
    assert troubles == [[]] * len(deployment.servers)
    assert len(troubles) > 5


@pytest.mark.extended
@pytest.mark.parametrize("mutant", MUTANTS)
def test_some_seed_catches_each_mutant(mutant):
    def broken(seed):
        with mutated(mutant):
            return {rule for rule, _ in simulate(seed).problems}

    seeds = itertools.chain(RARE_SEEDS.get(mutant, ()), range(2000))
    seed = next(seed for seed in seeds if broken(seed) & BREAKS[mutant])
    assert not simulate(seed).problems


@pytest.mark.extended
def test_a_seed_repeats_exactly_in_another_process():
    script = (
        "from tests.simulation.run import simulate\n"
        "for seed in range(8): print(*simulate(seed, tracing=True).trace, sep='\\n')"
    )
    first, second = (
        run(sys.executable, "-c", script, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": salt})
        for salt in "12"
    )
    assert "begins" in first
    assert first == second


@pytest.mark.fast
def test_the_excuses_are_exactly_the_rows_of_the_docs():
    page = (ROOT / "docs/explanation/lost-writes.md").read_text()
    table = page.partition("## What can go unnoticed")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)[1:]
    assert [row[: len(excuse)] for row, excuse in zip(rows, Excuse, strict=True)] == list(Excuse)


@pytest.mark.fast
@pytest.mark.parametrize(("servers", "granted"), [(1, 10), (2, 0)])
def test_only_a_lone_server_grants_while_its_store_restarts_every_three_seconds(servers, granted):
    world = World(0)
    deployment = Deployment(world, "production", servers)
    sender = Sender(deployment)

    async def play():
        await asyncio.sleep(10)
        for number in range(10):
            deployment.disturb("down")
            deployment.database.restart()
            await asyncio.sleep(1)
            deployment.mend("down")
            await asyncio.sleep(1)
            key = Key("retried", "", str(number))
            await sender.alone(0, Request(Kind.CLAIM, key, fingerprint="f"), 1)
            await asyncio.sleep(1)

    world.scheduler.run(world.loop.create_task(play()))
    world.scheduler.close()
    assert sum(op.answer.status is Status.ACQUIRED for op in sender.operations) == granted
