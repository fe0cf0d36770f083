"""What the upstream is sent, and what its answers and failures mean."""

import gzip
import socket
import ssl
import threading
from dataclasses import replace

import pytest

from semel import State
from semel._values.keys import downstream_key
from tests.gateway.harness import (
    CHUNKED,
    CLOSE,
    TIMINGS,
    Service,
    chunk,
    hang_up,
    problem,
    read_response,
    replayed,
    response,
)
from tests.support.certificates import Certificates
from tests.support.ports import free_port
from tests.support.waiting import eventually

PATIENT_POOL = replace(TIMINGS, upstream_idle=60)


def state(client, shop):
    return client.lookup(shop.key, operation="shop", scope="ann").state


def test_a_request_arrives_as_it_was_sent(open_shop):
    shop = open_shop()
    target = "//a/../b%2Fc;d%zz?x=%7e+%20&&x=[1]"
    headers = "Host: shop.example\r\nCookie: a=b c\r\nX-Two: 1\r\nX-Two: é\r\nTraceparent: t\r\n"
    shop.raw(f"PURGE {target} HTTP/1.1\r\n{headers}Content-Length: 1\r\n\r\n!".encode())
    [seen] = shop.service.seen
    assert (seen.line, seen.body) == (f"PURGE {target} HTTP/1.1", b"!")
    assert [(name.lower(), value) for name, value in seen.headers.items()] == [
        ("host", "shop.example"),
        ("cookie", "a=b c"),
        ("x-two", "1"),
        ("x-two", "é".encode().decode("latin-1")),
        ("traceparent", "t"),
        ("content-length", "1"),
        ("x-forwarded-for", "127.0.0.1"),
        ("x-forwarded-proto", "http"),
        ("x-forwarded-host", "shop.example"),
    ]


def test_a_response_is_neither_followed_nor_unpacked(open_shop):
    body = gzip.compress(b"moved")
    headers = ["Location: /next", "Content-Encoding: gzip", "X-Name: caf\xe9", "X-Bad: a\x01b"]
    shop = open_shop(response(303, body, [*headers, "Connection: x-hop", "X-Hop: 1"]))
    for _ in range(2):
        with shop.connect(shop.head("Accept-Encoding: gzip", "Connection: close") + b"pay") as it:
            answer = it.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 303") and answer.endswith(b"\r\n\r\n" + body)
        assert b"x-name: caf\xe9\r\n" in answer and answer.count(b"\r\ndate: ") == 1
        assert b"x-hop" not in answer and b"x-bad" not in answer
    assert shop.service.runs == 1


@pytest.mark.parametrize(
    ("answer", "status", "body"),
    [
        (response(304, b"12345")[:-5], 304, b""),
        (b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + response(200, b"ok"), 200, b"ok"),
        ([b"HTTP/1.0 200 OK\r\n\r\nto the end", CLOSE], 200, b"to the end"),
        (response(299, b"ok", ["X-Long: " + "a" * 20_000]), 299, b"ok"),
    ],
    ids=["304 with a length", "early hints", "no length", "a long header"],
)
def test_unusual_responses_pass_and_replay(open_shop, answer, status, body):
    shop = open_shop(answer)
    for got in (shop.get(), shop.post(), again := shop.post()):
        assert (got.status_code, got.content) == (status, body)
    assert replayed(again)


JSON, GZIP = "Content-Type: application/json", "Content-Encoding: gzip"


@pytest.mark.parametrize(
    ("header", "body", "is_whole"),
    [
        (JSON, b'{"id": "ch_1"}', True),
        (JSON, b'\xef\xbb\xbf{"name": "caf\xe9\t", "rate": NaN}\n', True),
        (JSON, b'{"id": "ch_', False),
        (JSON, b"", False),
        (GZIP, gzip.compress(b"paid", mtime=0), True),
        (GZIP, gzip.compress(b"paid", mtime=0)[:-4], False),
    ],
    ids=["JSON", "lax JSON", "cut JSON", "no JSON", "gzip", "cut gzip"],
)
def test_a_body_with_no_length_is_not_replayed_if_it_was_cut(open_shop, header, body, is_whole):
    shop = open_shop([f"HTTP/1.0 201 Created\r\n{header}\r\n\r\n".encode() + body, CLOSE])
    answers = []
    for _ in range(2):
        sent = shop.head("Accept-Encoding: gzip").replace(b"HTTP/1.1", b"HTTP/1.0") + b"pay"
        with shop.connect(sent) as connection:
            answers.append(connection.makefile("rb").read().split(b"\r\n\r\n", 1))
    (_, first), (head, replay) = answers
    assert (first, replay, shop.service.runs) == (body, body if is_whole else b"", 1)
    assert head.split()[1] == b"201"
    assert (b"idempotent-body-omitted" in head.lower()) is not is_whole


@pytest.mark.parametrize(
    "answer",
    [
        response(201, b"{", [JSON]),
        [CHUNKED.replace(b"\r\n", f"\r\n{JSON}\r\n".encode(), 1), chunk(b"{"), chunk(b"")],
    ],
    ids=["a length", "chunks"],
)
def test_a_body_that_is_known_to_be_whole_need_not_parse(open_shop, answer):
    shop = open_shop(answer)
    assert [shop.post().content for _ in range(2)] == [b"{", b"{"]


def test_head_keeps_its_length(open_shop):
    shop = open_shop(response(200, b"12345")[:-5])
    assert shop.post(method="HEAD", content=b"").headers["Content-Length"] == "5"


def test_the_upstream_is_told_of_the_attempt_and_clients_cannot_forge_that(open_shop):
    shop = open_shop(response(500), response(201), on_unknown="retry")
    forged = {"Semel-Attempt": "9", "Semel_Downstream_Key": "x", "semel.previous.unknown": "y"}
    shop.post(headers=forged), shop.post(headers=forged), shop.get(headers=forged)
    shop.post(key=None, headers=forged)
    told = [[v for n, v in it.headers.items() if n.startswith("semel")] for it in shop.service.seen]
    key = downstream_key("default", "shop:ann", shop.key, "upstream")
    assert told == [["1", "false", key], ["2", "true", key], [], []]


def test_a_request_never_inherits_the_attempt_before_it_on_its_connection(open_shop):
    shop = open_shop()
    body = b"x" * 300_000
    with shop.connect(shop.head(length=len(body)) + body + b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"):
        eventually(lambda: shop.service.runs == 2)
    assert [seen.headers["Semel-Attempt"] for seen in shop.service.seen] == ["1", None]


@pytest.mark.parametrize(
    ("status", "outcome", "expected"),
    [
        (503, "retryable", State.FAILED),
        (200, "Unknown", State.UNKNOWN),
        (200, "sotre", State.UNKNOWN),
        (500, "store", None),
    ],
)
def test_semel_outcome_decides_and_no_client_sees_it(open_shop, client, status, outcome, expected):
    shop = open_shop(response(status, b"x", [f"Semel-Outcome: {outcome}"]))
    answers = [shop.post(), shop.get()]
    if expected is None:
        answers.append(shop.post())
        assert replayed(answers[-1])
    else:
        eventually(lambda: state(client, shop) is expected)
    assert {(it.status_code, it.headers.get("Semel-Outcome")) for it in answers} == {(status, None)}


def test_a_connection_that_was_never_made_leaves_the_key_free(open_shop, closing):
    port = free_port()
    shop = open_shop(upstream=f"127.0.0.1:{port}", classify={502: "store"})
    assert problem(shop.post()) == problem(shop.get()) == (502, "upstream-unreachable")
    closing(Service(port=port))
    assert shop.post(content=b"corrected").text == "run 1"


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_a_dropped_connection_is_unknown_and_nothing_is_sent_twice(open_shop, method):
    shop = open_shop(response(), CLOSE, response(), CLOSE, response(), timings=PATIENT_POOL)
    shop.get()  # aiohttp resends only on a connection that it has used before
    assert problem(shop.post(method=method)) == (502, "upstream-failed")
    assert problem(shop.post(method=method)) == (409, "held")
    shop.get()
    assert problem(shop.post(method=method, key=None)) == (502, "upstream-failed")
    assert shop.service.runs == 4


@pytest.mark.parametrize(
    "answer",
    [
        b"nonsense\r\n\r\n",
        response(999),
        b"HTTP/1.1 101 X\r\n\r\n",
        [b"HTTP/1.1 2", CLOSE],
        response(200, b"ok", ["Content-Length: 1"]),
        response(200, b"0\r\n\r\n", ["Transfer-Encoding: chunked"]),
    ],
)
def test_an_answer_that_is_not_http_is_unknown(open_shop, answer):
    shop = open_shop(answer, classify={502: "retryable"})
    assert problem(shop.post()) == (502, "upstream-failed")
    assert problem(shop.post()) == (409, "held")


def test_a_client_that_hangs_up_does_not_cancel_the_call(open_shop, client):
    gate = threading.Event()
    shop = open_shop([gate, CHUNKED, chunk(b"pa"), chunk(b"id"), chunk(b"")])
    connection = shop.connect(shop.head() + b"pay")
    eventually(lambda: shop.service.runs)
    hang_up(connection)
    eventually(lambda: shop.metric("semel_gateway_connections") == 0)
    gate.set()
    eventually(lambda: state(client, shop) is State.COMPLETED)
    assert (shop.post().text, shop.service.runs) == ("paid", 1)


def test_a_short_responses_status_is_seen_only_once_it_is_stored(
    open_shop, client, make_proxy, grpc_addr
):
    proxy = make_proxy(grpc_addr)
    proxy.delay(requests=0.2)
    shop = open_shop(address=proxy.address)
    with shop.connect(shop.head() + b"pay") as connection:
        connection.recv(1)
        assert state(client, shop) is State.COMPLETED


def test_an_idle_connection_is_given_up_before_gunicorn_would_close_it(open_shop):
    closed = threading.Event()
    shop = open_shop([response(), lambda connection: connection.recv(1) or closed.set()])
    assert shop.gateway._timings.upstream_idle < 2
    shop.get()
    assert closed.wait(30)


def test_a_connection_is_reused_but_not_after_a_5xx(open_shop):
    gate = threading.Event()
    in_two_parts = [response(500, b"oops")[:-2], gate, b"ps"]
    shop = open_shop(response(500), in_two_parts, response(200), timings=PATIENT_POOL)
    shop.get()
    with shop.connect(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n") as connection:
        connection.recv(1, socket.MSG_PEEK)
        gate.set()
        assert read_response(connection).text == "oops"
    shop.get(), shop.get()
    assert (shop.service.runs, shop.service.connections) == (4, 3)


def test_an_offer_of_h2c_is_declined_and_the_body_still_arrives(open_shop):
    shop = open_shop()
    for upgrade in ("h2c", "websocket"):
        head = shop.head("Connection: Upgrade, HTTP2-Settings", f"Upgrade: {upgrade}")
        with shop.connect(head + b"pay") as connection:
            assert read_response(connection).text == "run 1"
    [seen] = shop.service.seen
    assert (seen.body, seen.headers["Upgrade"]) == (b"pay", None)


def test_expect_100_continue_is_answered_by_the_gateway(open_shop):
    shop = open_shop()
    with shop.connect(shop.head("Expect: 100-continue")) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"pay")
        assert read_response(connection).text == "run 1"
    assert "Expect" not in shop.service.seen[0].headers


def test_tls_towards_the_upstream(open_shop, certificates, closing):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificates.ca)
    tls.load_cert_chain(certificates.server.cert, certificates.server.key)
    tls.verify_mode = ssl.CERT_REQUIRED
    service = closing(Service(tls=tls))
    pair = {"upstream_cert": certificates.client.cert, "upstream_key": certificates.client.key}
    shop = open_shop(upstream=service.url, upstream_ca=certificates.ca, **pair)
    for authority in (None, Certificates().ca):
        doubtful = open_shop(upstream=service.url, upstream_ca=authority, **pair)
        assert problem(doubtful.post(key=shop.key)) == (502, "upstream-unreachable")
    assert shop.post(headers={"Host": "shop.example"}).text == "run 1"


def test_tls_on_its_own_port_follows_the_files(open_shop):
    authority = Certificates()
    shop = open_shop(listen_cert=authority.server.cert, listen_key=authority.server.key)
    tls = ssl.create_default_context(cafile=authority.ca)

    def pay(host):
        with tls.wrap_socket(shop.connect(), server_hostname=host) as connection:
            connection.sendall(shop.head() + b"pay")
            return read_response(connection).text

    assert pay("localhost") == "run 1"
    assert shop.service.seen[0].headers["X-Forwarded-Proto"] == "https"
    authority.server.key.write_text("half written")
    assert pay("localhost") == "run 1"
    authority.issue("server", ["renewed.example"])
    assert eventually(lambda: pay("renewed.example"), ignoring=ssl.SSLError) == "run 1"
