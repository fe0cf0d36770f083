"""A service that is slower than `upstream_timeout` still runs once, and its answer is kept."""

import threading

import httpx
import pytest

from semel import State
from tests.gateway.harness import (
    CHUNKED,
    CLOSE,
    chunk,
    problem,
    read_response,
    replayed,
    response,
)
from tests.support.waiting import eventually

TIMED_OUT = (504, "upstream-timeout")
PAID = response(201, b"paid")


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def state(client, shop):
    return client.lookup(shop.key, operation="shop", scope="ann").state


@pytest.mark.parametrize("silent_after", [0, len(PAID) - 4], ids=["at first", "after its head"])
def test_the_retry_of_a_504_gets_the_late_answer(open_shop, client, gate, silent_after):
    answer = [PAID[:silent_after], gate, PAID[silent_after:]]
    shop = open_shop(answer, upstream_timeout="1s", on_unknown="retry")
    assert problem(shop.post()) == TIMED_OUT
    assert problem(shop.post()) == (409, "in-progress")
    assert shop.metric("semel_gateway_late_answers_due") == 1
    assert shop.metric('semel_gateway_problems_total{problem="upstream-timeout"') == 1
    gate.set()
    eventually(lambda: shop.metric('semel_gateway_late_requests_total{outcome="answered"') == 1)
    again = shop.post()
    assert (again.text, replayed(again), shop.service.runs) == ("paid", True, 1)
    assert shop.metric("semel_gateway_late_answers_due") == 0
    assert shop.metric('semel_gateway_requests_total{decision="ran"') == 1


def test_a_stream_that_stalls_is_cut_and_still_stored_whole(open_shop, client, gate):
    shop = open_shop([CHUNKED, chunk(b"pa"), gate, chunk(b"id"), chunk(b"")], upstream_timeout="1s")
    with pytest.raises(httpx.TransportError):
        shop.post()
    gate.set()
    eventually(lambda: state(client, shop) is State.COMPLETED)
    assert shop.post().text == "paid"


@pytest.mark.parametrize(
    ("start", "deadline"),
    [(b"", "1500ms"), (PAID[:-4], "1500ms"), (b"", "1s")],
    ids=["no answer", "no body", "no time beyond the timeout"],
)
def test_only_the_deadline_makes_a_silent_service_unknown(open_shop, client, gate, start, deadline):
    shop = open_shop([start, gate], upstream_timeout="1s", upstream_deadline=deadline)
    assert problem(shop.post()) == TIMED_OUT
    eventually(lambda: state(client, shop) is State.UNKNOWN)
    assert (problem(shop.post()), shop.service.runs) == ((409, "held"), 1)


@pytest.mark.parametrize("late", [PAID, PAID[:-2], b""], ids=["whole", "half", "nothing"])
def test_a_late_ending_leaves_the_clients_connection_alone(open_shop, client, gate, late):
    shop = open_shop([gate, late, CLOSE], response(200, b"page"), upstream_timeout="1s")
    with shop.connect(shop.head() + b"pay") as connection:
        assert problem(read_response(connection)) == TIMED_OUT
        gate.set()
        eventually(lambda: shop.metric("semel_gateway_late_requests_total"))
        connection.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert read_response(connection).text == "page"
    assert state(client, shop) is (State.COMPLETED if late == PAID else State.UNKNOWN)


def test_late_requests_are_bounded_and_keep_out_only_new_work(open_shop, gate):
    shop = open_shop(
        PAID, [gate, PAID], [gate, PAID], PAID, upstream_timeout="1s", max_connections=2
    )
    with shop.connect() as connection:

        def send(request):
            connection.sendall(request)
            return read_response(connection)

        def pay(key):
            return send(shop.head(key=f"{shop.key}-{key}") + b"pay")

        assert pay("done").text == "paid"
        assert [problem(pay(key)) for key in "abc"] == [TIMED_OUT, TIMED_OUT, (503, "busy")]
        assert replayed(pay("done"))
        assert send(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").text == "paid"
        gate.set()
        eventually(lambda: shop.metric("semel_gateway_late_answers_due") == 0)
        assert (pay("c").text, shop.service.runs) == ("paid", 5)


@pytest.mark.extended
def test_the_lease_is_renewed_while_an_answer_is_late(open_shop, client, gate):
    shop = open_shop([gate, PAID], upstream_timeout="1s", lease="3s", on_unknown="retry", wait="7s")
    assert problem(shop.post()) == TIMED_OUT
    assert problem(shop.post()) == (409, "in-progress")  # It has waited for over two leases.
    gate.set()
    assert (shop.post().text, shop.service.runs) == ("paid", 1)
