"""`semel reconcile` and the gateway's `reconcile_url`, which ask an HTTP endpoint."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import semel
from semel import NOTHING_HAPPENED, Result
from semel._for_server import NotKnown, Unusable
from semel_server.gateway.reconciling.answers import found_in
from tests.gateway.harness import gateway_on_a_thread, settings_with
from tests.ops.helpers import metric
from tests.reconcile.helpers import hold, state
from tests.support.waiting import eventually


@pytest.fixture
def serve():
    """Starts a service whose function gives a status and JSON for each POST. Returns its URL."""
    servers = []

    def serve(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, reply = answer(self.path, self.headers, body)
                self.send_response(status)
                self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_): ...

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        servers.append(server := Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("keys", [30, pytest.param(300, marks=pytest.mark.extended)])
def test_the_gateway_settles_every_key_of_a_bad_deploy(grpc_addr, operation, serve, closing, keys):
    charged = keys * 2 // 3
    charges, mended = [], threading.Event()

    def shop(path, headers, body):
        if path == "/reconcile":
            if headers["Authorization"] != "Bearer s3cret" or not mended.is_set():
                return 503, {}
            order = int(body["labels"]["order"])
            assert (body["labels"]["semel.path"], body["labels"]["team"]) == (
                "/charges",
                "payments",
            )
            if (order, body["downstream_key"]) not in charges:
                return 200, {"outcome": "nothing_happened"}
            return 200, {"outcome": "happened", "status": 201, "body": {"order": order}}
        if body["order"] < charged or mended.is_set():
            charges.append((body["order"], headers["Semel-Downstream-Key"]))
        return (201, body) if mended.is_set() else (500, {})

    url = serve(shop)
    gateway = closing(
        gateway_on_a_thread(
            grpc_addr,
            upstream=url,
            operation=operation,
            labels={"order": "{/order}", "team": "payments"},
            reconcile_url=f"{url}/reconcile",
            reconcile_secret="s3cret",
            reconcile_older_than="0",
            reconcile_interval="1s",
        )
    )
    web = closing(httpx.Client(base_url=f"http://{gateway.address}", trust_env=False, timeout=60))
    pool = closing(ThreadPoolExecutor(8))

    def pay(order):
        headers = {"Idempotency-Key": f"k{order}", "X-User": "alice"}
        return web.post("/charges", json={"order": order}, headers=headers)

    def findings(finding):
        return metric(gateway.ops_address, "semel_reconciler_findings_total", finding=finding)

    assert {answer.status_code for answer in pool.map(pay, range(keys))} == {500}
    assert pay(0).status_code == 409
    mended.set()
    eventually(
        lambda: (findings("happened"), findings("nothing_happened")) == (charged, keys - charged),
        120,
    )
    answers = [(answer.status_code, answer.json()) for answer in pool.map(pay, range(keys))]
    assert answers == [(201, {"order": order}) for order in range(keys)]
    assert sorted(order for order, _ in charges) == list(range(keys))


def test_the_command_asks_an_endpoint_and_says_what_it_left(client, operation, grpc_addr, serve):
    hold(client, operation, ["paid", "lost", "garbled", "moved"], labels={"to": "ada@example.com"})
    asked = {}

    def endpoint(path, headers, body):
        asked[body["key"]] = headers["Authorization"], body
        return {
            "paid": (200, {"outcome": "happened", "body": {"id": "ch_1"}}),
            "lost": (200, {"outcome": "nothing_happened"}),
            "garbled": (200, ["ada@example.com"]),
            "moved": (404, {"outcome": "nothing_happened"}),
        }[body["key"]]

    command = [sys.executable, "-m", "semel_server", "reconcile", "--operation", operation]
    done = subprocess.run(
        [*command, "--url", serve(endpoint), "--older-than", "0", "--once"],
        env=os.environ | {"SEMEL_ADDRESS": grpc_addr, "SEMEL_RECONCILE_SECRET": "s3cret"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("1 happened, 1 did not, 1 not known yet, 1 with an unusable")
    assert done.returncode == 1
    lines = [json.loads(line) for line in done.stderr.splitlines() if '"finding"' in line]
    assert {line["finding"]: line["why"] for line in lines} == {
        "happened": "",
        "nothing_happened": "",
        "not_known": "the endpoint answered with status 404",
        "unusable": 'the answer is not a JSON object with an "outcome"',
    }
    assert "ada@" not in done.stderr
    assert "s3cret" not in done.stderr
    paid = state(client, operation, "paid")
    assert paid.result.json() == {"id": "ch_1"}
    assert [state(client, operation, key).held for key in ("lost", "garbled", "moved")] == [0, 1, 1]
    credential, question = asked["paid"]
    assert credential == "Bearer s3cret"
    assert datetime.fromisoformat(question.pop("since")) <= paid.updated_at
    assert question == {
        "namespace": "default",
        "operation": operation,
        "account": "alice",
        "key": "paid",
        "attempt": 1,
        "labels": {"to": "ada@example.com"},
        "downstream_key": None,
        "checkpoint": None,
    }


def doubt(kind):
    return semel.Doubt(
        **dict.fromkeys(["namespace", "operation", "account", "scope", "key"], "x"),
        attempt=1,
        since=datetime.now(UTC),
        labels={"semel.rpc": "/shop.Shop/Pay"} if kind == "grpc" else {},
        checkpoint=None,
        http=kind == "http",
        has_receipt=False,
    )


def happened(members):
    return b'{"outcome": "happened", %s}' % members.encode()


@pytest.mark.parametrize(
    ("kind", "answer", "found"),
    [
        ("http", happened('"status": 201, "body": [1.10]'), Result(201, [], b"[1.10]")),
        ("http", happened(r'"status": "201", "body": "{\"a\":1}"'), Result(201, [], b'{"a":1}')),
        ("http", happened('"status": 204, "headers": null, "body": null'), Result(204, [], b"")),
        (
            "http",
            happened('"status": 200, "headers": {"Content-Type": ["text/plain"]}, "body": "é"'),
            Result(200, [("Content-Type", "text/plain")], "é".encode()),
        ),
        ("function", happened('"status": 201, "body": "ch_1"'), Result(body=b'"ch_1"')),
        ("function", happened('"status": 402, "body": 1'), Result(402, body=b"1", failed=True)),
        ("function", b"\xef\xbb\xbf" + happened('"body": null'), Result(body=b"null")),
        ("function", b'{"outcome": "nothing_happened", "status": 0}', NOTHING_HAPPENED),
        ("grpc", happened('"status": 201, "body_base64": "CAc="'), Result(body=b"\x08\x07")),
    ],
)
def test_an_answer_gives_its_result(kind, answer, found):
    assert found_in(answer, doubt(kind)) == found


@pytest.mark.parametrize(
    ("kind", "answer", "why"),
    [
        ("http", b"", "not JSON"),
        ("http", happened('"status": 201, "body": [NaN]'), "has NaN"),
        ("http", b'{"result": {"outcome": "nothing_happened"}}', 'with an "outcome"'),
        ("http", b'{"outcome": "pending"}', "neither"),
        ("http", b'{"outcome": "happened", "outcome": "nothing_happened"}', "twice"),
        ("http", b'{"outcome": "nothing_happened", "status": 201}', "also gives a result"),
        ("http", happened('"status": 201, "Body": {}'), "may have only"),
        ("http", happened('"status": 201, "body": {}, "body_base64": "AA=="'), "not both"),
        ("function", b'{"outcome": "happened"}', "or null"),
        ("grpc", happened('"body": {"id": 7}'), "body_base64"),
    ],
)
def test_a_malformed_answer_says_why_it_settles_nothing(kind, answer, why):
    with pytest.raises((Unusable, NotKnown), match=why):
        found_in(answer, doubt(kind))


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"reconcile_url": "http://127.0.0.1:1/r"}, "SEMEL_RECONCILE_SECRET"),
        ({"reconcile_url": "http://me:pw@127.0.0.1:1/r"}, "no password"),
        ({"routes": {"a": {"path": "/a", "reconcile_url": "http://127.0.0.1:1"}}}, "of its own"),
        ({"labels": {"who": "{Authorization}"}}, "credential"),
        ({"labels": {"a b": "1"}}, "name"),
    ],
)
def test_the_gateway_refuses_settings_that_cannot_work(settings, why):
    with pytest.raises(ValueError, match=why):
        settings_with(upstream="http://127.0.0.1:1", **settings)
