"""The admin commands, against a server with callers."""

import json
import os
import shlex
import subprocess
import tomllib
from hashlib import sha256

import pytest

from semel import __version__
from semel.v1 import idempotency_pb2 as pb
from semel_server.cli import read
from semel_server.config import Config
from semel_server.service.admin import paging
from tests.ops.helpers import Api, bearer, serve

NASTY = "\x1b[2J\x1b]0;title\x07\x9b31m\r\nforged line\u202e"


@pytest.fixture
def api(tmp_path, closing, connect, monkeypatch):
    caller = {"token_sha256": [sha256(b"t").hexdigest()], "namespaces": ["*"], "role": "admin"}
    store = f"sqlite:///{tmp_path}/semel.db"
    server = closing(serve(store=store, namespaces={"payments": {}}, callers={"oncall": caller}))
    monkeypatch.setenv("SEMEL_ADDRESS", server.address)
    monkeypatch.setenv("SEMEL_TOKEN", "t")
    return connect(server, "payments", bearer("t"))


def test_lookup_needs_only_the_key(api, semel):
    api.finish("k", b'{"charge": "ch_1"}', scope="charge:alice")
    Api(api.channel, "default", api.metadata).hold("k", scope="refund:bob")
    shown = semel("lookup", "k").out
    for text in ("charge:alice", '{"charge": "ch_1"}', "refund:bob", "unknown, held", "oncall"):
        assert text in shown
    assert semel("hash", "k").out.strip() in shown
    for narrowing in (["--scope", "charge:alice"], ["--namespace", "payments"]):
        (history,) = json.loads(semel("lookup", "k", "--json", *narrowing).out)
        assert [event["action"] for event in history["events"]] == [
            "ACTION_GRANTED",
            "ACTION_COMPLETED",
        ]


@pytest.mark.parametrize("pasted", [" k ", "k\r\n", '"k"'])
def test_lookup_forgives_a_pasted_key(api, semel, pasted):
    api.finish("k")
    assert semel("lookup", pasted).out == semel("lookup", "k").out != ""


def test_lookup_of_an_unused_key_fails_with_its_hash(api, semel):
    done = semel("lookup", "k")
    assert (done.status, done.out) == (1, "")
    assert semel("hash", "k").out.strip() in done.err


def test_a_key_in_many_scopes_is_listed(api, semel):
    for number in range(12):
        api.finish("k", scope=f"account-{number}")
    done = semel("lookup", "k")
    assert len(done.out.splitlines()) == 13
    assert "--scope" in done.err


def test_users_text_stays_text(api, semel):
    key, scope = "[bold red]k[/] :smile: " + "x" * 200, "[/nothing] \u202eevil 顧客"
    api.doubt(key, scope=scope, message=NASTY)
    result = pb.Result(body=NASTY.encode() + b"\xff", headers=[{"name": NASTY, "value": NASTY}])
    api.complete(key=key, token=api.start(key=key), result=result)
    for command in (["lookup", key], ["list"], ["lookup", key, "--json"], ["list", "--json"]):
        shown = semel(*command).out
        assert key in shown
        assert all(line.isprintable() for line in shown.split("\n"))
        assert "\nforged" not in shown
    assert "[/nothing] \\u202eevil 顧客" in semel("list").out


@pytest.mark.parametrize("key", ["it's $(a) `key`", "--help", "zero\u200bwidth"])
def test_the_command_that_lookup_offers_works_once_it_has_a_reason(api, semel, key):
    api.hold(key, scope="-a scope;")
    offered = semel("lookup", "--", key).out.splitlines()[-1]
    split = subprocess.run(["bash", "-c", f"printf '%s\\n' {offered}"], capture_output=True)
    _, *arguments = split.stdout.decode().splitlines()
    assert "reason must be" in semel(*arguments).err
    arguments[arguments.index("--reason=")] = "--reason=the provider has nothing"
    assert semel(*arguments).status == 0
    assert api.claim(key=key, scope="-a scope;", fingerprint="f").attempt == 2


def test_resolve_stores_the_bytes_of_a_file_and_redact_erases_them(api, semel, tmp_path):
    api.hold("k")
    (tmp_path / "body").write_bytes(b"\xff\x00body\r\n")
    common = ["k", "--namespace", "payments", "--operator", "alice", "--reason", "ticket 7"]
    result = ["--result-file", tmp_path / "body", "--code", 201, "--header", "Location: /a:b"]
    assert "it is not JSON" in semel("resolve", *common, "--attempt", 1, *result).err
    result.append("--raw")
    assert semel("resolve", *common, "--attempt", 1, *result).status == 0
    assert api.claim(key="k", fingerprint="f").result == pb.Result(
        code=201, body=b"\xff\x00body\r\n", headers=[{"name": "Location", "value": "/a:b"}]
    )
    assert json.loads(semel("redact", *common, "--json").out)["entry"]["record"]["result"][
        "omitted"
    ]
    audited = [(event.who, event.reason) for event in api.history(key="k").events[2:]]
    assert audited == [("oncall (alice)", "ticket 7")] * 2


def test_list_says_how_to_go_on(api, semel, monkeypatch):
    api.finish_many([f"k{number}" for number in range(5)])
    api.hold("held")
    first = semel("list", "--state", "Completed", "--limit", 3)
    rest = semel("list", "--state", "completed", *shlex.split(first.err.partition("with: ")[2]))
    rows = first.out.splitlines()[1:] + rest.out.splitlines()[1:]
    assert sorted(row.split()[1] for row in rows) == [f"k{number}" for number in range(5)]
    assert "held" in semel("list", "--state", "held", "--newer-than", "1 hour").out
    assert semel("list", "--older-than", "1h").err == "No records match.\n"

    api.finish_many([f"more{number}" for number in range(5000)])
    monkeypatch.setattr(paging, "PAGE_ROWS", 1)
    monkeypatch.setattr(read, "_ROWS_PER_LIST", 1)
    assert "There may be more" in semel("list", "--scope", "nobody").err


def test_stats(api, semel):
    api.finish("k")
    api.hold("held")
    assert semel("stats").out.splitlines()[1].split() == ["default", *"0000000"]
    counts = json.loads(semel("stats", "--json").out)["payments"]
    assert (counts["completed"], counts["held"]["count"]) == ("1", "1")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("list --colour", "No such option"),
        ("list --state stuck", "stuck"),
        ("list --older-than 10", "is not a duration"),
        ("list --namespace paymnets", "is not configured"),
        ("list --key-hash ''", "must not be empty"),
        ("lookup ''", "must not be empty"),
        ("lookup \udcff", "UTF-8"),
        ("stats --address http://127.0.0.1", "host:port"),
        ("resolve k --attempt 1 --reason why", "give one of"),
        ("resolve k --attempt 1 --reason why --not-run --result x", "give one of"),
        ("resolve k --attempt 1 --reason why --not-run --failed", "do not go with"),
        ("resolve k --attempt 1 --reason why --result x --header x", "--header"),
        ("resolve k --attempt 1 --reason why --not-run", "there is no record"),
        ("redact k", "--reason"),
        ("token 'two words'", "letters, digits"),
    ],
)
def test_mistakes_get_a_short_plain_error(api, semel, command, cause):
    done = semel(*shlex.split(command))
    assert done.status in (1, 2)
    assert cause in done.err
    assert done.err.isascii()
    assert len(done.err.splitlines()) <= 4


def test_errors_say_what_to_set(api, semel, monkeypatch, make_proxy):
    monkeypatch.delenv("SEMEL_TOKEN")
    assert "SEMEL_TOKEN" in semel("stats").err
    down = make_proxy(os.environ["SEMEL_ADDRESS"])
    down.cut()
    assert f"tried {down.address} without TLS" in semel("stats", "--address", down.address).err


def test_a_store_that_is_down_does_not_hide_the_others(
    postgres, database, make_proxy, tmp_path, closing, connect, semel
):
    proxy = make_proxy(postgres.address)
    namespaces = {"apart": {"store": proxy.reroute(database)}}
    server = closing(serve(store=f"sqlite:///{tmp_path}/semel.db", namespaces=namespaces))
    connect(server).finish("k")
    proxy.cut()
    for command in (["lookup", "k"], ["list"], ["stats"]):
        done = semel(*command, "--address", server.address)
        assert done.status == 1
        assert "default" in done.out
        assert "namespace apart is left out: STORE_UNAVAILABLE" in done.err


def test_token_prints_configuration_that_loads(semel):
    made = semel("token", "checkout.eu", "--namespace", "default", "--role", "READ").out
    token = made.splitlines()[2]
    (caller,) = Config(**tomllib.loads(made[made.index("[callers") :])).callers.values()
    assert (caller.token_sha256, caller.role) == ([sha256(token.encode()).hexdigest()], "read")
    assert token not in semel("token", "checkout.eu").out


def test_the_version_is_the_packages(semel):
    assert semel("--version").out == f"semel {__version__}\n"
