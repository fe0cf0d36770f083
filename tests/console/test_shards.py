"""The console on a sharded namespace, before, while and after one shard is down."""

from semel._transport.endpoint import Endpoint
from tests.console.helpers import ConsoleProcess, Visitor, filled_in
from tests.ops.helpers import Api, serve
from tests.ops.test_shard_down import DONE, HELD, SCOPE, Outage
from tests.support.waiting import eventually

NOTED = "Shard events/1 cannot be reached."


def test_every_page_shows_what_the_other_shards_have(postgres, database, closing):
    server = closing(serve(store=database, namespaces={"events": {"shards": 3}}))
    visitor = closing(Visitor(closing(ConsoleProcess(server.address)).url))
    api = Api(closing(Endpoint(server.address).open()), "events")
    outage = Outage(server, api, lambda sql: postgres.sql(sql, url=database))

    def settled(page):
        return eventually(lambda: "% done" not in (now := visitor.get(page.url)).text and now)

    overview = visitor.get("/").text
    assert "events 1 shard down 2 completed" in overview and NOTED in overview
    assert "At least 2 keys wait" in overview
    queue = visitor.get("/held")
    assert (len(queue.checkboxes), NOTED in queue.text) == (2, True)
    assert "Nothing is waiting" not in visitor.get("/held", namespace="events", account="x").text
    found = visitor.get("/search", q="ana", by="account")
    assert DONE[2] in found.links and f"not searched in full. {NOTED}" in found.text
    assert visitor.get("/search", q=DONE[2]).url.path == "/record"
    unsure = visitor.get("/search", q=DONE[1])
    assert (unsure.status, "Semel cannot say" in unsure.text) == (503, True)

    form = visitor.follow(visitor.get("/search", q=HELD[0]), "Resolve")
    typed = {"finding": "not-run", "reason": "checked", "operator": "Bo"}
    review = visitor.send(form, "/resolve", step="review", **typed)
    assert "Resolved." in visitor.send(review, "/resolve", step="apply").text

    asked = {"namespace": "events", "account": "ana", "reason": "asked", "operator": "Bo"}
    counted = settled(visitor.send(visitor.get("/erase"), "/erase", **asked))
    assert NOTED in counted.text
    stopped = settled(visitor.send(counted, "/erasure"))
    assert "The erasure did not finish" in stopped.text and NOTED in stopped.text
    assert not api.history(key=DONE[2], scope=SCOPE).entry.record.result.body

    outage.end()
    assert "data in events is erased" in settled(visitor.send(stopped, "/erasure")).text
    assert outage.bodies() == [b""] * 3
    assert "events Store is up 3 completed" in visitor.get("/").text


def test_a_file_covers_the_other_shards_and_says_so(postgres, database, closing):
    server = closing(serve(store=database, namespaces={"events": {"shards": 3}}))
    visitor = closing(Visitor(closing(ConsoleProcess(server.address)).url))
    api = Api(closing(Endpoint(server.address).open()), "events")
    outage = Outage(server, api, lambda sql: postgres.sql(sql, url=database))

    part = visitor.http.get("/held/download", params={"namespace": "events"})
    assert 'filename="held-keys-incomplete.csv"' in part.headers["content-disposition"]
    outage.end()
    whole = visitor.http.get("/held/download", params={"namespace": "events"})
    assert 'filename="held-keys.csv"' in whole.headers["content-disposition"]
    assert [key in part.text for key in HELD] == [True, False, True]
    assert all(key in whole.text for key in HELD)

    outage.begin()
    checked = filled_in(whole.content, lambda _: {"outcome": "nothing_happened"})
    preview = visitor.upload(checked, operator="Bo")
    assert "Resolve 2 keys?" in preview.text and "1 key will be left out" in preview.text
    assert "events/1" in preview.text
    assert "Resolved 2 keys" in visitor.send(preview, "/upload/apply").text
    outage.end()
    assert [entry.key for entry in api.list(held=True).entries] == [HELD[1]]
