"""Seeded handlers do with Semel what they do without it, and their retries add nothing."""

import pytest

from tests.differential.worker import faults, open_worker
from tests.support.server import SemelServer

UNDONE = ("keep", ("save", "swallow a save"))


@pytest.fixture(scope="module")
def run(postgres):
    with SemelServer() as server, open_worker(server.address, postgres.create_database()) as worker:

        def run(*arguments):
            found = worker.submit(faults, *arguments).result()
            assert found
            return [f"{name}: {fault}" for name in found for fault in found[name]]

        yield run


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 50), marks=pytest.mark.extended)], ids=["few", "more"]
)
def test_seeded_handlers(run, seeds):
    assert run(seeds) == []


@pytest.mark.parametrize(
    "handler",
    [
        (("write", "commit"), 429),
        (("write", "commit"), 403),
        (("save",), 429),
        (("write", "commit", "no rows"), 200),
        (("write", "commit", "write"), 200),
        ((UNDONE,), 201),
        (("write", UNDONE), 201),
        (("write", "swallow a save"), 201),
        (("write", "rollback", "swallow a save"), 201),
    ],
    ids=[
        "429 after a debit",
        "403 after a debit",
        "429 before the debit commits",
        "an update of no rows",
        "no last commit",
        "an error caught inside a block",
        "the same after an audit write",
        "an error caught in no block",
        "an error that costs no write",
    ],
)
def test_handlers_that_once_went_wrong(run, handler):
    assert run([handler]) == []


def _as_given(self, ending):
    return ending


def _doubts_everything(self, ending):
    return ending._replace(failure="unknown", result=None)


@pytest.mark.parametrize(
    ("handler", "part", "target", "stand_in", "fault"),
    [
        ((("write", "commit"), 429), "Flask, ", "allow", _as_given, "a retry adds a row"),
        ((("write", UNDONE), 201), "DRF, ", "allow", _as_given, "whose writes were undone"),
        ((("write",), 201), "DRF, ", "allow", _doubts_everything, "does not replay"),
        ((("write",), 201), "a function on Django", "unseen", OSError(), "the first run differs"),
    ],
)
def test_it_notices_a_broken_watch(run, handler, part, target, stand_in, fault):
    found = run([handler], part, (f"semel._attempt.commits.writes.Writes.{target}", stand_in))
    assert found
    assert all(fault in each for each in found)
