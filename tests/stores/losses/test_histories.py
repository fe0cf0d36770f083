"""What the admin calls say of a key, before and after a loss is accepted."""

from semel._transport.endpoint import Endpoint
from tests.ops.helpers import Api, refusal
from tests.stores.losses.deployment import LOST
from tests.support import losses
from tests.support.waiting import eventually


def test_a_key_that_may_be_lost_says_so_and_no_reconciler_frees_one(postgres, deploy, closing):
    store = losses.RestoredDump(postgres)
    deployment = deploy(store.url)
    server = deployment.serve()
    api = Api(closing(Endpoint(server.process.address).open()))
    server.finish("kept")
    api.hold("held")
    assert not api.history(key="lost").HasField("loss")
    go_back = store.save()
    server.finish("lost")
    go_back()
    server.await_stop("lost")

    loss = eventually(lambda: api.history(key="lost"), ignoring=Exception).loss
    assert (loss.HasField("lost_from"), loss.HasField("accepted_at")) == (True, False)
    assert not api.history(key="kept").HasField("loss")
    free = {"key": "held", "attempt": 1, "not_run": True, "reason": "asked", "reconciler": True}
    revision = api.history(key="held").entry.revision
    assert refusal(api.resolve, **free, revision=revision).reason == LOST

    deployment.decide("--accept-loss")
    server.finish("lost")
    accepted = api.history(key="lost").loss
    assert (accepted.lost_from, accepted.HasField("accepted_at")) == (loss.lost_from, True)
    assert not api.history(key="kept").HasField("loss")
