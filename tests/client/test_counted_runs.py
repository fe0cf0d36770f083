"""The client tells a record what it needs to count the runs of its work."""

import contextlib

import pytest

import semel
from semel._transport.endpoint import Endpoint
from semel.v1 import idempotency_pb2 as pb
from tests.ops.helpers import Api
from tests.support.waiting import eventually


@pytest.fixture
def runs(service, key, closing):
    api = Api(closing(Endpoint(service.address).open()))
    return lambda: api.history(scope="charge", key=key).entry.runs


def protect(client, key, work, **options):
    if "reconcile" not in options:
        options["on_unknown"] = "hold"
    return client.idempotent("charge", key=lambda: key, scope="", **options)(work)


def test_a_key_that_ran_three_times_unenforced_does_not_read_as_run_once(client, key, runs):
    charge = protect(client, key, lambda: "charged", enforce=False)
    charge()
    eventually(lambda: runs().at_least)
    charge(), charge()
    eventually(lambda: runs().unprotected == 2)
    assert (runs().observed, runs().at_least, runs().at_most) == (True, 1, 3)


@pytest.mark.parametrize(
    ("option", "found", "source"),
    [
        ("reconcile", "charged", pb.SOURCE_RECONCILED),
        ("reconcile", semel.NOTHING_HAPPENED, pb.SOURCE_WORK),
        ("adopt", "charged", pb.SOURCE_ADOPTED),
    ],
)
def test_a_result_says_where_it_came_from(client, key, runs, option, found, source):
    timeouts = [TimeoutError()]

    def work():
        if timeouts:
            raise timeouts.pop()
        return "charged"

    charge = protect(client, key, work, **{option: lambda: found})
    with contextlib.suppress(TimeoutError):
        charge()
    assert charge() == "charged"
    assert (runs().source, runs().at_least, runs().at_most) == (source, 1, 1)
