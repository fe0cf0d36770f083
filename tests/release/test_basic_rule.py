"""The first fingerprint is the release's, for generated programs and calls."""

import json
import random
import sys

import pytest

from tests.identity.programs import Program
from tests.support import release
from tests.support.daemon import run
from tests.support.programs import ROOT

pytestmark = pytest.mark.extended

SCRIPT = """
import json, sys, uuid
from tests.identity.programs import load
{imports}
uuid.uuid4 = lambda: uuid.UUID(int=7)  # The basic rule counts what a default makes.
for source, calls, ignore in json.load(sys.stdin):
    names = load(source)
    arguments = names["arguments"] = Arguments(names["function"])
    for call in calls:
        values = eval(f"(lambda *a, **k: arguments.bind(a, k))('key', {{call}})", names)
        print({fingerprint})
"""
RELEASED = SCRIPT.format(
    imports="from semel.arguments import Arguments",
    fingerprint="arguments.fingerprinter(ignore)(values)",
)
CURRENT = SCRIPT.format(
    imports="from semel._api.arguments import Arguments",
    fingerprint="arguments.identifier(ignore)(values).basic",
)


def test_both_give_every_call_the_same_fingerprint():
    rng, cases = random.Random(0), []
    for _ in range(150):
        program = Program(rng)
        calls = [program.spelled(rng, program.call(rng)) for _ in range(10)]
        cases.append([program.source(), calls, rng.sample(["p0.f0", "p0.0", "p0.a.f1"], 1)])
    options = {"input": json.dumps(cases), "cwd": ROOT}
    released = run(*release.FIRST.python(), "-c", RELEASED, **options).splitlines()
    assert run(sys.executable, "-c", CURRENT, **options).splitlines() == released
    assert len(set(released)) > 500
