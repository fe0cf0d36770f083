"""Over generated programs: the same call replays across a safe deploy, and no other call does."""

import random
from collections import Counter

import pytest

import semel
from tests.identity.programs import Program, load


def start(client, program):
    """Returns what makes a call, given as source text, in a fresh import of the program."""
    names = load(program.source())
    protect = client.idempotent("generated", key=lambda key: key, scope="", on_unknown="hold")
    names["protected"] = protect(names["function"])

    def run(key, arguments):
        try:
            return eval(f"protected({key!r}, {arguments})", names)
        except semel.MismatchError:
            return "mismatch"

    return run


@pytest.mark.parametrize("seed", range(4))
def test_a_call_replays_exactly_when_its_maker_passed_the_same(client, seed):
    rng, seen = random.Random(seed), Counter()
    for number in range(25):
        old = Program(rng)
        new = old.deployed(rng)
        versions = [(program, start(client, program)) for program in (old, new)]
        for round_ in range(3):
            key, call = f"{seed}-{number}-{round_}", old.call(rng)
            program, run = rng.choice(versions)  # A deploy may roll either way.
            first = run(key, spelled := program.spelled(rng, call))
            for retry in (call, old.varied(rng, call), old.varied(rng, call)):
                for program, run in versions:
                    again = program.spelled(rng, retry)
                    story = "\n\n".join([old.source(), new.source(), spelled, again])
                    assert run(key, again) == (first if retry == call else "mismatch"), story
                    seen[retry == call] += 1
    assert min(seen[True], seen[False]) > 100
