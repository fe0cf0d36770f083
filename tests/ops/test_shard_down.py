"""Operators' commands and the reconciler, while one of three shards is down."""

import json

import pytest

from semel import NOTHING_HAPPENED, Client, UnavailableError
from semel_server.cli.remote import AdminConnection
from semel_server.service.admin import paging
from tests.ops.helpers import metric, refusal, serve
from tests.ops.test_shards import KEYS, shard
from tests.support.waiting import eventually

SCOPE = "pay:ana"
# One of each in every shard.
DONE, HELD = ([[key for key in KEYS if shard(key, 3) == n][at] for n in range(3)] for at in (0, 1))
ERASE = ("erase", "--account", "ana", "--reason", "asked")
NOTED = "shard events/1 cannot be reached"


class Outage:
    """A server whose shard events/1 is down."""

    def __init__(self, server, api, sql):
        self.server, self.api, self.sql = server, api, sql
        for done, held in zip(DONE, HELD, strict=True):
            api.finish(done, scope=SCOPE)
            api.hold(held, scope=SCOPE, message="private")
        self.begin()

    def begin(self):
        self.sql("ALTER SCHEMA semel_events_1_of_3 RENAME TO away")
        eventually(lambda: self.missing() == ["events/1"])

    def missing(self):
        return self.api.namespaces().namespaces[1].missing_shards

    def end(self):
        self.sql("ALTER SCHEMA away RENAME TO semel_events_1_of_3")
        eventually(lambda: not self.missing())

    def bodies(self):
        return [self.api.history(key=key, scope=SCOPE).entry.record.result.body for key in DONE]


@pytest.fixture
def outage(postgres, database, connect, closing, monkeypatch):
    server = closing(serve(store=database, namespaces={"events": {"shards": 3}}))
    monkeypatch.setenv("SEMEL_ADDRESS", server.address)
    monkeypatch.setenv("SEMEL_NAMESPACE", "events")
    return Outage(server, connect(server, "events"), lambda sql: postgres.sql(sql, url=database))


def test_reading_gives_what_the_other_shards_have_and_names_the_missing_one(outage, semel):
    counted = semel("stats")
    assert (counted.status, counted.err.count(NOTED)) == (1, 1)
    assert counted.out.split()[-4:] == ["2+", "0+", "0+", "0+"]
    for filters, keys in (
        ((), DONE[::2] + HELD[::2]),
        (("--account", "ana"), DONE[::2] + HELD[::2]),
        (("--state", "held"), HELD[::2]),
        (("--state", "held", "--oldest-first"), HELD[::2]),
    ):
        listed = semel("list", "--json", *filters)
        found = json.loads(listed.out)
        assert sorted(entry["key"] for entry in found["entries"]) == sorted(keys)
        assert (listed.status, found["missing_shards"]) == (1, ["events/1"])

    assert semel("lookup", DONE[2]).status == 0
    for scope in ((), ("--scope", SCOPE)):
        looked = semel("lookup", DONE[1], *scope)
        assert (looked.status, "the key is in shard events/1" in looked.err) == (1, True)
    ops = outage.server.server.ops_address
    eventually(lambda: metric(ops, "idempotency_open_records_partial", namespace="events") == 1)
    assert metric(ops, "idempotency_open_records", namespace="events", state="held") == 2
    assert metric(ops, "idempotency_stored_bytes", namespace="events") is None


def test_erase_does_what_it_can_and_never_passes_for_whole(outage, semel, monkeypatch):
    # The shard is then passed over on a page that is neither the first nor the last.
    monkeypatch.setattr(paging, "PAGE_ROWS", 1)
    counted, erased = semel(*ERASE, "--dry-run"), semel(*ERASE)
    assert (counted.status, "Would erase the data in 4 of 4" in counted.out) == (1, True)
    assert (erased.status, "Erased the data in 4 of 4" in erased.out) == (1, True)
    assert f"not finished: {NOTED}" in erased.err

    def erase_without_reading_missing_shards():
        token = None
        while token != "":
            token = outage.api.erase(account="ana", reason="r", page_token=token).next_page_token

    assert refusal(erase_without_reading_missing_shards).reason == "STORE_UNAVAILABLE"
    outage.end()
    assert outage.bodies() == [b"", b"done", b""]
    assert semel(*ERASE).status == 0
    assert outage.bodies() == [b""] * 3


@pytest.mark.extended
def test_erase_goes_on_past_a_shard_that_answers_but_takes_no_writes(outage, semel):
    outage.end()
    outage.sql("ALTER TABLE semel_events_0_of_3.semel_records ADD CHECK (false) NOT VALID")
    erased = semel(*ERASE, "--json")
    report = json.loads(erased.out)
    assert (erased.status, report["erased"], report["missing_shards"]) == (1, 4, ["events/0"])
    assert outage.bodies() == [b"done", b"", b""]


def test_the_keys_of_the_other_shards_are_resolved_and_reconciled(outage, semel):
    named = ("--scope", SCOPE, "--attempt", 1, "--not-run", "--reason", "checked")
    resolved = semel("resolve", *HELD[:2], *named)
    assert (resolved.status, "1 of 2 resolved" in resolved.out) == (1, True)
    filtered = semel("resolve", "--operation", "pay", *named[4:], "--dry-run")
    assert (filtered.status, "1 of 1 would" in filtered.out, NOTED in filtered.err) == (1, 1, 1)

    with Client(outage.server.address, namespace="events", timeout=60) as client:
        reconciler = client.reconciler("pay", lambda _: NOTHING_HAPPENED, older_than=0)
        with pytest.raises(UnavailableError, match="every shard but events/1"):
            reconciler.run_once()
    assert reconciler.findings.nothing_happened == 1
    outage.end()
    assert [entry.key for entry in outage.api.list(held=True).entries] == [HELD[1]]


@pytest.mark.parametrize("form", [(), ("--format", "csv")])
def test_a_result_that_could_not_be_checked_is_not_stored(outage, semel, monkeypatch, form):
    call = AdminConnection.call

    def come_back_after_the_check(admin, method, request):
        reply = call(admin, method, request)
        if outage.missing():
            outage.end()
        return reply

    monkeypatch.setattr(AdminConnection, "call", come_back_after_the_check)
    named = ("--scope", SCOPE, "--attempt", 1, "--reason", "checked")
    resolved = semel("resolve", HELD[1], *named, "--result", "not JSON", *form)
    assert (resolved.status, "events/1" in resolved.out + resolved.err) == (1, True)
    assert len(outage.api.list(held=True).entries) == 3


@pytest.mark.parametrize("on_unknown", ["hold", "retry"])
def test_a_consumer_handles_the_messages_of_the_other_shards(outage, on_unknown):
    keys = sorted(KEYS[:30], key=lambda key: shard(key, 3) != 1)
    away, ran = [key for key in keys if shard(key, 3) == 1], []
    assert len(away) > 1
    with Client(outage.server.address, namespace="events", timeout=3) as client:
        batch = client.consume("ship", keys, ran.append, key=str, scope="", on_unknown=on_unknown)
        outage.end()
    assert [each.message for each in batch if each.status == "unavailable"] == away
    assert ran == keys[len(away) :]


def test_a_round_goes_on_past_a_shard_that_answers_but_takes_no_writes(outage):
    outage.end()
    more = [key for key in KEYS if key not in DONE + HELD][:30]
    for key in more:
        outage.api.hold(key, scope=SCOPE)
    stuck = sorted(key for key in HELD + more if shard(key, 3) == 0)
    outage.sql("ALTER TABLE semel_events_0_of_3.semel_records ADD CHECK (false) NOT VALID")
    with Client(outage.server.address, namespace="events", timeout=60) as client:
        reconciler = client.reconciler("pay", lambda _: True, older_than=0, concurrency=3)
        with pytest.raises(UnavailableError):
            reconciler.run_once()
    assert reconciler.findings.happened == len(HELD + more) - len(stuck)
    assert sorted(entry.key for entry in outage.api.list(held=True).entries) == stuck


@pytest.mark.extended
def test_commands_that_go_to_the_stores_name_it_too(outage, database, semel, tmp_path):
    path = tmp_path / "semel.toml"
    path.write_text(f'store = "{database}"\n[namespaces.events]\nshards = 3\n')
    exported = semel("export", "--namespace", "events", "--config", path)
    assert (exported.status, exported.out, "semel_events_1_of_3" in exported.err) == (1, "", True)
    report = json.loads(semel("recover", "--json", "--config", path).out)
    assert [name for name, it in report.items() if "error" in it] == ["events/1"]
