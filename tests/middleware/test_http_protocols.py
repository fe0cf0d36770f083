"""HTTP as webhooks, browsers, GraphQL, JSON-RPC and uploads use it, in every framework."""

import gzip
import json
import logging
import re
import uuid
from hashlib import sha256
from typing import Annotated

import jwt
import pytest
import sqlalchemy as sa
from fastapi import Depends, FastAPI, Header
from fastapi.testclient import TestClient
from grpc import StatusCode

import semel
from semel import State
from semel._middleware.http.classify import classifier
from semel._values.keys import key_hash
from semel.fastapi import idempotent
from tests.middleware.apps import PATIENT, Answer, problem, replayed
from tests.middleware.banks import outcome
from tests.support.snippets import blocks

JSON = {"Content-Type": "application/json"}
WEBHOOK = {"key_only": True, "when": lambda _: True}
TOKEN = jwt.encode({"sub": "ann"}, "s" * 32)


def test_a_key_is_read_from_json_and_from_both_kinds_of_form(open_site):
    site = open_site(key="/MessageSid", **WEBHOOK)
    fields = {"Body": "é", "MessageSid": f"é {site.key}"}
    bodies = [{"data": fields}, {"data": fields, "files": {"Media": b"\xff"}}, {"json": fields}]
    bodies.append({"content": json.dumps(fields), "headers": {"Content-Type": "text/plain"}})
    assert [site.post(key=None, **body).text for body in bodies] == ["run 1"] * 4
    assert site.post(key=None, data={"MessageSid": site.key}).text == "run 2"
    twice = site.post(key=None, data={"MessageSid": ["a", "b"]})
    assert problem(twice) == (400, "key-malformed")


def test_a_body_that_cannot_hold_the_key_is_refused_and_one_that_lacks_it_is_noted(
    open_site, caplog
):
    operation = f"hook-{uuid.uuid4()}"
    site = open_site(key="/id", operation=operation)
    for kind, body in [("text/xml", b"<id>1</id>"), ("application/json", b'{"id": "1"')]:
        answer = site.post(content=body, headers={"Content-Type": kind})
        assert problem(answer) == (400, "body-unreadable")
    with caplog.at_level(logging.WARNING, "semel"):
        lacking = [{"json": {"Id": 1}}, {"data": {"Id": 1}}, {"content": b""}]
        assert [site.post(**body).text for body in lacking] == ["run 1", "run 2", "run 3"]
    assert semel.observed()[operation] == {"no_key": 3}
    assert caplog.text.count("runs unprotected: its key needs /id") == 1


def test_a_list_of_pointers_and_headers_is_one_key(open_site):
    site = open_site(key=["X-Shop", "/id", "/status"], required=True)

    def deliver(shop, status, id=site.key):
        return site.post(json={"id": id, "status": status}, headers={"X-Shop": shop})

    events = [("a", "sent"), ("a", "read"), ("b", "sent"), ("a", "x" * 255)]
    for _ in range(2):
        assert [deliver(*event).text for event in events] == [f"run {n}" for n in (1, 2, 3, 4)]
    assert deliver("a", "b:c").text != deliver("a", "c", id=f"{site.key}:b").text
    assert site.runs == 6
    assert site.client.lookup(f"a:{site.key}:sent", operation="http", scope="ann").result
    assert problem(site.post(json={"id": 1, "status": "sent"})) == (400, "key-missing")


def test_middleware_refuses_an_event_at_a_second_path(open_site):
    site = open_site(**WEBHOOK)
    assert site.post("/hooks/red").text == site.post("/hooks/red/", content=b"2").text == "run 1"
    assert problem(site.post("/hooks/blue")) == (422, "mismatch")


def test_a_refusal_has_an_error_and_allows_the_origin_that_sent_the_key(open_site):
    site = open_site(Answer(500), on_unknown="hold")
    page = {"Origin": "https://shop.example"}
    site.post()
    held, other = site.post(headers=page), site.post(headers=page, content=b"other")
    assert key_hash(site.key) in held.json()["error"]["message"]
    for answer, code in [(held, "held"), (other, "mismatch")]:
        assert answer.json()["error"].items() > {("type", "idempotency_error"), ("code", code)}
        assert answer.headers["Access-Control-Allow-Origin"] == page["Origin"]


@pytest.mark.parametrize("framework", ["flask"])
def test_a_request_that_needed_no_preflight_is_allowed_no_origin(open_site):
    for options in [{"key": "/id"}, {"required": True}]:
        site = open_site(**options)
        answer = site.post(key=None, data={"id": ""}, headers={"Origin": "https://other.example"})
        assert answer.status_code == 400
        assert "Access-Control-Allow-Origin" not in answer.headers


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_to_another_path_is_followed_and_runs_once(open_site, status):
    moved = Answer(status, headers={"Location": "/v2/pay"})
    site = open_site(moved, Answer(), on_unknown="hold")
    assert site.post(follow_redirects=True).text == "run 2"
    assert replayed(site.post("/v2/pay"))
    assert site.runs == 2


def test_the_redirect_of_a_handler_that_acted_is_its_answer(open_site, framework):
    def act():
        semel.current().downstream_key("charge")

    if framework == "gateway":  # Its service says so with a header.
        site = open_site(Answer(307, headers={"Location": "/thanks", "Semel-Outcome": "store"}))
    else:
        site = open_site(Answer(307, headers={"Location": "/thanks"}, act=act))
    assert [replayed(site.post()) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("framework", ["fastapi", "flask", "django-wsgi"])
def test_the_redirect_of_a_handler_that_committed_is_its_answer(open_site, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/shop", poolclass=sa.NullPool)

    def order():
        with engine.begin() as connection:
            connection.execute(sa.text("CREATE TABLE IF NOT EXISTS orders (id)"))
            connection.execute(sa.text("INSERT INTO orders VALUES (1)"))

    site = open_site(Answer(307, headers={"Location": "/thanks"}, act=order))
    assert [replayed(site.post()) for _ in range(2)] == [False, True]


def how_to_rules():
    [block] = [each for each in blocks("http-middleware.md") if each.startswith("RULES")]
    names = {}
    exec(block, names)
    return names["RULES"]


def graphql_error(**error):
    body = gzip.compress(json.dumps({"errors": [error]}).encode())
    return Answer(200, body, JSON | {"Content-Encoding": "gzip"})


def test_the_how_tos_rules_free_the_key(open_site):
    site = open_site(
        Answer(302, headers={"Location": "https://shop.example/login?next=/pay"}),
        graphql_error(message="?", extensions={"code": "PERSISTED_QUERY_NOT_FOUND"}),
        graphql_error(message="connect ECONNREFUSED 10.0.0.1:5432"),
        graphql_error(message="the card was declined"),
        classify=how_to_rules(),
        on_unknown="hold",
    )
    query = "mutation { pay }"
    hashed = {"extensions": {"persistedQuery": {"sha256Hash": sha256(query.encode()).hexdigest()}}}
    assert site.post().status_code == 302
    for body in [hashed, hashed | {"query": query}, hashed | {"query": query}]:
        assert not replayed(site.post(json=body))
    assert "declined" in site.post(json=hashed).text
    assert problem(site.post(json=hashed | {"query": "mutation { refund }"})) == (422, "mismatch")
    assert site.runs == 4


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ({"status": [200, 202]}, True),
        ({"status": 201, "header": "x-state"}, False),
        ({"header": "x-state", "equals": "busy"}, True),
        ({"header": "X-State", "equals": "bus"}, False),
        ({"header": "X-Other"}, False),
        ({"pointer": "/ok", "equals": False}, True),
        ({"pointer": "/code", "equals": False}, False),
        ({"pointer": "/code", "equals": "0"}, True),
        ({"pointer": "/data"}, False),
        ({"pointer": "/errors", "contains": "é"}, True),
        ({"pointer": "/errors/1"}, False),
    ],
)
def test_a_rules_conditions(condition, holds):
    body = json.dumps({"ok": False, "code": 0, "data": None, "errors": [{"at": "café"}]}).encode()
    classify = classifier([condition | {"verdict": "unused"}, {"status": 200, "verdict": "store"}])
    assert classify(200, [("X-State", "busy")], body) == ("unused" if holds else "store")


def call(id, **params):
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


ANSWER = b'{"jsonrpc": "2.0", "id": 1, "result": {"id": 1, "sum": 1.10000000000000000001}}'
STREAM = (
    b': ping\r\n\r\ndata: {"jsonrpc": "2.0", "id": 1, "method": "roots/list"}\r\n\r\n'
    b'event: message\r\ndata: {"jsonrpc": "2.0", "id": 1,\r\ndata: "result": {"id":\r\n'
    b'data: 1, "sum": 1.10000000000000000001}}\r\n\r\n'
)


def messages(response):
    if response.headers["Content-Type"].startswith("application/json"):
        return [json.loads(response.text, parse_float=str)]
    events = [re.findall("^data:(.*)", event, re.M) for event in response.text.split("\r\n\r\n")]
    return [json.loads("\n".join(data), parse_float=str) for data in events if data]


@pytest.mark.parametrize(
    "answer",
    [
        Answer(200, gzip.compress(ANSWER), JSON | {"Content-Encoding": "gzip"}),
        Answer(200, [STREAM], {"Content-Type": "text/event-stream"}),
    ],
    ids=["json", "stream"],
)
def test_a_json_rpc_replay_has_the_retrys_id(open_site, answer):
    site = open_site(answer)
    first = site.post(json=call(1, name="pay"))
    assert site.post(json=call(1, name="pay")).content == first.content
    *others, result = messages(first)
    for id in ["é\\1", 2**64]:
        assert messages(site.post(json=call(id, name="pay"))) == [*others, result | {"id": id}]
    notification = {name: value for name, value in call(1, name="pay").items() if name != "id"}
    for other in [call(2, name="refund"), notification]:
        assert problem(site.post(json=other)) == (422, "mismatch")
    assert site.runs == 1


def test_upload_headers_are_compared(open_site):
    site = open_site(ignore_headers=["Upload-Try"])

    def create(name, number):
        headers = {"Upload-Length": "5", "Upload-Metadata": name, "Upload-Try": str(number)}
        return site.post(content=b"", headers=headers)

    assert create("filename YQ==", 1).text == create("filename YQ==", 2).text == "run 1"
    assert problem(create("filename Yg==", 3)) == (422, "mismatch")


def test_a_bearer_token_names_no_account_in_grpc(open_bank):
    bank = open_bank()
    assert outcome(bank.start(user=f"Bearer {TOKEN}"))[0] is StatusCode.UNAUTHENTICATED
    assert bank.runs == 0


def test_one_route_serves_guests_and_members(open_site):
    site = open_site(guests=True)
    for _ in range(2):
        texts = [site.post(user=user).text for user in (None, "ann", "bob")]
        assert texts == ["run 1", "run 2", "run 3"]
    assert site.state() is State.COMPLETED
    assert site.post(key=site.key[:8]).text == "run 4"
    assert problem(site.post(key=site.key[:8], user=None)) == (400, "key-malformed")


def test_a_decorated_route_serves_guests_and_members(grpc_addr, key):
    app, buyers = FastAPI(), []

    def member(user: Annotated[str | None, Header()] = None):
        return user

    options = {"caller": member, "guests": True, "on_unknown": "hold", "timings": PATIENT}

    @app.post("/checkout")
    @idempotent(semel.AsyncClient(grpc_addr), "checkout", **options)
    def checkout(user: Annotated[str | None, Depends(member)]):
        buyers.append(user)

    for headers in [{}, {"User": "ann"}] * 2:
        answer = TestClient(app).post("/checkout", headers=headers | {"Idempotency-Key": key})
        assert answer.status_code == 200
    assert buyers == [None, "ann"]


def test_a_bearer_token_names_no_account(open_site, caplog):
    site = open_site(guests=True)
    for token in [TOKEN, f"Bearer {TOKEN}", f"JWT {TOKEN}", "bearer 2YotnFZFEjr1zCsicMWpAA"]:
        assert problem(site.post(user=token)) == (401, "unauthenticated")
    assert site.runs == 0
    assert "`caller` returned a bearer token" in caplog.text
    assert TOKEN not in caplog.text
    assert site.post(user="eyal.ben.david").status_code == 201
