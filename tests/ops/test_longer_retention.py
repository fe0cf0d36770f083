"""A Claim may ask for more retention than its namespace's, up to `max_retention`."""

from datetime import timedelta

import pytest
from pydantic import ValidationError

from semel.v1 import idempotency_pb2 as pb
from semel_server.config import Config
from tests.ops.helpers import refusal, serve

pytestmark = pytest.mark.fast

NAMESPACES = {"pay": {"retention": "1d", "max_retention": "30d"}}


@pytest.fixture
def api(tmp_path, closing, connect):
    store = f"sqlite:///{tmp_path}/semel.db"
    return connect(closing(serve(store=store, namespaces=NAMESPACES)), "pay")


def days_kept(api, key):
    record = api.lookup(key=key)
    return (record.expires_at.ToDatetime() - record.updated_at.ToDatetime()) / timedelta(days=1)


@pytest.mark.parametrize(("asked", "kept"), [(30, 30), (7, 7), (0.5, 1)])
def test_the_longer_retention_applies(api, asked, kept):
    api.complete(key="k", token=api.start(key="k", retention=timedelta(days=asked)))
    assert days_kept(api, "k") == kept


def test_a_later_attempt_does_not_take_it_back(api):
    token = api.start(key="k", retention=timedelta(days=7))
    api.fail(key="k", token=token, kind=pb.FAILURE_KIND_UNKNOWN)
    assert days_kept(api, "k") == 7
    api.finish("k")
    assert days_kept(api, "k") == 7


@pytest.mark.parametrize(("namespace", "days"), [("pay", 31), ("pay", -1), ("default", 2)])
def test_more_than_the_most_is_refused(api, namespace, days):
    named = {"namespace": namespace, "key": "k"}
    error = refusal(api.claim, **named, fingerprint="f", retention=timedelta(days=days))
    assert (error.reason, "max_retention" in str(error)) == ("INVALID_ARGUMENT", True)
    assert api.lookup(**named).state == pb.STATE_ABSENT


def test_the_most_cannot_be_less_than_the_usual():
    with pytest.raises(ValidationError, match="max_retention"):
        Config(namespaces={"pay": {"retention": "2d", "max_retention": "1d"}})
