"""Each bound gives a quick, clear answer, and costs no key."""

import asyncio
import contextlib
import gc
import os
import threading

import pytest

from semel import State
from semel._attempt.lifecycle import Lifecycle
from semel_server.gateway.budget import Budget, BudgetShare
from tests.gateway.harness import (
    CHUNKED,
    chunk,
    hang_up,
    problem,
    read_response,
    read_to_the_end,
    replayed,
    response,
)
from tests.support.waiting import eventually

MIB = 1024 * 1024
GET = b"GET / HTTP/1.1\r\nHost: a\r\n"


def test_requests_that_cannot_be_passed_on_whole(open_shop):
    shop = open_shop()
    for request, expected in [
        (b"\x16\x03\x01 not HTTP", (400, "malformed")),
        (GET + b"Host: b\r\n\r\n", (400, "malformed")),
        (GET + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", (400, "malformed")),
        (GET + b"Transfer-Encoding: gzip, chunked\r\n\r\n", (400, "malformed")),
        (b"CONNECT shop.example:443 HTTP/1.1\r\n\r\n", (400, "malformed")),
        (shop.head(length=None) + b"zz\r\n", (400, "malformed")),
        (GET + b"A: b\r\n" * 201 + b"\r\n", (431, "headers-too-large")),
        (GET + b"A: " + b"b" * 66_000 + b"\r\n\r\n", (431, "headers-too-large")),
        (GET + b"Endless: " + b"b" * MIB, (431, "headers-too-large")),
        (b"GET /" + b"a" * MIB, (431, "headers-too-large")),
        (shop.head(length=None) + b"0\r\nTrailer: " + b"b" * MIB, (431, "headers-too-large")),
        (shop.head(length=MIB + 1), (413, "body-too-large")),
    ]:
        assert problem(shop.raw(request)) == expected, request[:60]
    assert shop.post().text == "run 1"
    assert shop.get(headers={"Cookie": "c" * 60_000}).text == "run 2"


def test_a_trailer_is_no_header(open_shop):
    shop = open_shop()
    head = shop.head(length=None).replace(b"X-User: ann\r\n", b"")
    answer = shop.raw(head + chunk(b"pay") + b"0\r\nX-User: ann\r\n\r\n")
    assert problem(answer) == (401, "unauthenticated")


def test_slow_clients_get_408(open_shop):
    shop = open_shop(client_timeout="1s")
    upload = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf"
    slow = [shop.connect(start) for start in (GET, shop.head() + b"p", upload)]
    with shop.connect() as silent:
        assert read_to_the_end(silent) == b""
    for connection in slow:
        with connection:
            assert problem(read_response(connection)) == (408, "too-slow")
    assert eventually(lambda: shop.post().status_code == 201)


@pytest.mark.parametrize("part", ["head", "body"])
def test_a_trickle_does_not_earn_more_time(open_shop, part):
    shop = open_shop(client_timeout="1s")
    start = GET + b"Slow: " if part == "head" else shop.head(length=MIB)
    with shop.connect(start) as connection:

        def answered():
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"x")
            return shop.metric('semel_gateway_problems_total{problem="too-slow"')

        eventually(answered)
    eventually(lambda: shop.metric("semel_gateway_buffered_bytes") == 0)


def test_a_client_that_stops_reading_is_dropped_and_its_result_recorded(open_shop, client):
    shop = open_shop(response(201, b"x" * 32 * MIB), client_timeout="2s")
    with shop.connect(shop.head() + b"pay"):
        record = lambda: client.lookup(shop.key, operation="shop", scope="ann")  # noqa: E731
        eventually(lambda: record().state is State.COMPLETED)
    assert shop.metric("semel_gateway_connections") == 0


def test_connections_past_the_limit_get_503(open_shop):
    shop = open_shop(max_connections=2)
    with shop.connect(), shop.connect():
        refused = shop.post()
    assert (problem(refused), refused.headers["Retry-After"]) == ((503, "busy"), "1")
    eventually(lambda: shop.metric("semel_gateway_connections") == 0)
    assert shop.post().text == "run 1"


def test_requests_whose_clients_left_count_too(open_shop):
    gate = threading.Event()
    shop = open_shop([gate, response()], max_connections=2)
    for number in (1, 2):
        connection = shop.connect(GET + b"\r\n")
        eventually(lambda number=number: shop.service.runs == number)
        hang_up(connection)
    eventually(lambda: shop.metric("semel_gateway_connections") == 0)
    assert problem(shop.post()) == (503, "busy")
    gate.set()


def test_a_long_pipeline_is_answered_in_part_and_then_closed(open_shop):
    shop = open_shop()
    with shop.connect((GET + b"\r\n") * 1000) as connection:
        answers = read_to_the_end(connection)
    assert answers.count(b"HTTP/1.1 201") == shop.service.runs == 2
    assert answers.endswith(b"run 2")


def fill_the_budget(shop, closing):
    """Four uploads stall after three quarters of a MiB each."""
    part = b"x" * (3 * MIB // 4)
    held = [closing(shop.connect(shop.head(length=MIB, key=f"held-{n}") + part)) for n in range(4)]
    eventually(lambda: shop.metric("semel_gateway_buffered_bytes") == 3 * MIB)
    return held


def test_one_budget_covers_bodies_and_replays(open_shop, closing):
    large = b"x" * 900_000
    shop = open_shop(response(201, large), response(201, b"small"), max_buffered="4MiB")
    assert shop.post(content=b"").content == large
    held = fill_the_budget(shop, closing)
    assert problem(shop.post(key="other")) == problem(shop.post(content=b"")) == (503, "busy")
    assert shop.post(key=None).text == "small"

    for connection in held:
        hang_up(connection)
    eventually(lambda: shop.metric("semel_gateway_buffered_bytes") == 0)
    again = shop.post(content=b"")
    assert (again.content, replayed(again)) == (large, True)
    assert shop.post(key=f"other-{shop.key}").text == "small"


def test_a_response_is_counted_while_it_is_recorded_and_is_never_refused(open_shop, closing):
    first, rest = threading.Event(), threading.Event()
    steps = [first, CHUNKED, chunk(b"x" * 100_000), rest, chunk(b"")]
    shop = open_shop(steps, max_buffered="4MiB")
    with shop.connect(shop.head(length="0")) as connection:
        eventually(lambda: shop.service.runs)
        fill_the_budget(shop, closing)
        first.set()
        eventually(lambda: shop.metric("semel_gateway_buffered_bytes") == 3 * MIB + 100_000)
        rest.set()
        assert len(read_response(connection).content) == 100_000
    eventually(lambda: shop.metric("semel_gateway_buffered_bytes") == 3 * MIB)


def test_observing_passes_a_request_that_the_budget_cannot_take(open_shop, closing):
    shop = open_shop(observe=True, max_buffered="4MiB")
    fill_the_budget(shop, closing)
    assert (shop.post().text, shop.service.seen[0].body) == ("run 1", b"pay")


def test_observing_passes_a_body_whole_when_the_budget_fills_part_way(open_shop, closing):
    shop = open_shop(observe=True, max_buffered="4MiB")
    for number in range(3):
        closing(shop.connect(shop.head(length=MIB, key=f"held-{number}") + b"x" * 900_000))
    eventually(lambda: shop.metric("semel_gateway_buffered_bytes") == 2_700_000)
    body = os.urandom(MIB)
    assert (shop.post(content=body).text, shop.service.seen[0].body) == ("run 1", body)


def test_stalled_uploads_count_only_for_what_they_sent(open_shop, closing):
    shop = open_shop()
    for number in range(100):
        closing(shop.connect(shop.head(length=MIB, key=f"stalled-{number}") + b"x"))
    eventually(lambda: shop.metric("semel_gateway_buffered_bytes") == 100)
    assert shop.post().text == "run 1"


@pytest.mark.parametrize(("streams", "size", "held"), [(150, 70_000, 70_000), (5, 2 * MIB, 0)])
def test_streams_count_only_for_what_is_kept_of_them(open_shop, closing, streams, size, held):
    gate = threading.Event()
    stream = [CHUNKED, chunk(b"x" * (size - 3) + b"end"), gate, chunk(b"")]
    shop = open_shop(*[stream] * streams, response(201, b"paid"))
    for number in range(streams):
        connection = closing(shop.connect(shop.head(length="0", key=f"{shop.key}-{number}")))
        received = b""
        while not received.endswith(b"end\r\n"):
            received = received[-8:] + connection.recv(1 << 16)
    assert shop.metric("semel_gateway_buffered_bytes") == streams * held
    assert shop.post().text == "paid"
    gate.set()


async def test_responses_wait_for_room_but_never_all_for_each_other():
    budget = Budget(4 * MIB)
    body = BudgetShare(budget)
    assert body.try_take(3 * MIB) and not body.try_take(1)
    used = []

    async def respond():
        share = BudgetShare(budget)
        for _ in range(4):
            await share.take(MIB // 4)
            used.append(budget.used)
            await asyncio.sleep(0)
        share.give_back(share.size)

    await asyncio.wait_for(asyncio.gather(*(respond() for _ in range(5))), 30)
    assert (len(used), max(used), budget.used) == (20, 4 * MIB, 3 * MIB)


def test_a_stored_response_is_freed_at_once_though_its_connection_stays_open(open_shop):
    def attempts():
        return [it for it in gc.get_objects() if type(it) is Lifecycle and it.key == shop.key]

    shop = open_shop()
    gc.disable()  # The gateway collects seldom, and no budget counts what waits for that.
    try:
        with shop.connect(shop.head() + b"pay") as connection:
            read_response(connection)
            assert len(shop.service.seen) == 1
            eventually(lambda: not attempts())
    finally:
        gc.enable()
