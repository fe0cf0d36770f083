"""One namespace's store is down, and the others are not."""

from semel._transport.endpoint import Endpoint
from tests.console.helpers import ConsoleProcess, Visitor
from tests.ops.helpers import Api
from tests.support.server import SemelServer
from tests.support.waiting import eventually


def test_it_is_named_wherever_its_records_would_be(make_postgres, closing):
    postgres = make_postgres()
    server = closing(SemelServer(config=f'[namespaces.payments]\nstore = "{postgres.url()}"'))
    visitor = closing(Visitor(closing(ConsoleProcess(server.address)).url))
    channel = closing(Endpoint(server.address).open())
    Api(channel).finish("key")
    Api(channel, "payments").hold("key")
    form = visitor.follow(visitor.record("key"), "Resolve")
    typed = {"finding": "not-run", "reason": "checked", "step": "review"}
    # This server has no callers, so only a typed name says who decided.
    assert "Give your name" in visitor.send(form, "/resolve", **typed).text
    erase = {"namespace": "default", "account": "a", "reason": "asked", "operator": " "}
    assert "Give your name" in visitor.send(visitor.get("/erase"), "/erase", **erase).text
    review = visitor.send(form, "/resolve", operator="Ana", **typed)

    postgres.kill()
    eventually(lambda: "payments Store is down" in visitor.get("/").text)
    overview = visitor.get("/").text
    assert "default Store is up 1 completed" in overview and "No key is waiting" not in overview
    found = visitor.get("/search", q="key")
    assert "The namespace payments was not searched" in found.text and "key" in found.links
    unsure = visitor.get("/search", q="another")
    assert unsure.status == 503 and "Semel cannot say" in unsure.text
    assert "No record found" not in unsure.text
    assert visitor.get("/held").status == visitor.record("key").status == 503
    unsure = visitor.send(review, "/resolve", step="apply")
    assert "may or may not have been applied" in unsure.text

    postgres.start()
    eventually(lambda: visitor.record("key").status == 200)
    assert "Resolved." in visitor.send(unsure, "/resolve", step="apply").text
