"""What is stored of a response, and what a retry then gets, in every framework."""

import contextlib
import gzip
import itertools
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from semel import State
from semel._middleware.http.response import problem_response
from semel._middleware.options import MiddlewareTimings
from semel._middleware.refusals import Problem, Refusal
from tests.middleware.apps import Answer
from tests.support.waiting import eventually

MIB = 1024 * 1024


def own_headers(response):
    return [h for h in response.headers.multi_items() if h[0] not in {"date", "transfer-encoding"}]


def hang_up(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


@pytest.mark.parametrize("status", [201, 204, 303, 406])
def test_status_headers_and_bytes_replay(open_site, status):
    body = b"" if status == 204 else b"\x00\xff"
    site = open_site(Answer(status, body, {"X-Charge": "ch_1"}))
    first, again = site.post(), site.post()
    assert (again.status_code, again.content, site.runs) == (status, body, 1)
    marker = ("idempotent-replayed", "true")
    assert sorted(own_headers(again)) == sorted([*own_headers(first), marker])


def test_a_stream_replays(open_site):
    site = open_site(Answer(200, [b"\x00\xff", b"", b"\x80", b"\r\n"]))
    assert site.post().content == site.post().content == b"\x00\xff\x80\r\n"
    assert site.runs == 1


def test_a_stream_is_not_held_back(open_site):
    gate = threading.Event()
    site = open_site(Answer(200, [b"first", gate, b"second"]))
    with site.connect() as connection, connection.makefile("rb") as lines:
        assert b"first\r\n" in lines
        assert site.state() is State.STARTED
        gate.set()
        assert b"0\r\n" in lines
    assert site.state() is State.COMPLETED


@pytest.mark.parametrize(
    "broken",
    [Answer(200, [b"half", OSError("broke")]), Answer(200, [b"half"], {"Content-Length": "8"})],
    ids=["raises", "stops short"],
)
def test_a_broken_stream_is_never_stored(open_site, broken):
    site = open_site(broken, Answer())
    with pytest.raises(httpx.TransportError):
        site.post()
    eventually(lambda: site.state() is State.UNKNOWN)
    assert site.post().text == "run 2"


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
def test_a_file_replays_after_it_is_gone(open_site, tmp_path):
    receipt = tmp_path / "receipt.pdf"
    receipt.write_bytes(content := bytes(range(256)) * 1000)
    site = open_site(Answer(200, receipt))
    assert site.post().content == content
    receipt.unlink()
    assert (site.post().content, site.runs) == (content, 1)


def test_cookies_are_never_stored(open_site):
    site = open_site(Answer(headers={"Location": "/charges/1"}, cookie=True))
    first, again = site.post(), site.post()
    assert first.cookies["session"] == "secret"
    assert first.headers["Location"] == again.headers["Location"] == "/charges/1"
    assert "Set-Cookie" not in again.headers
    assert "secret" not in repr(site.client.lookup(site.key, scope="http:ann").result.headers)


def test_a_response_over_the_limit_is_sent_whole_and_replays_without_its_body(open_site):
    body = b"x" * (MIB + 1)
    site = open_site(Answer(201, body, {"Location": "/charges/1"}))
    assert site.post().content == body
    again = site.post()
    assert (again.status_code, again.content, site.runs) == (201, b"", 1)
    assert again.headers["Location"] == "/charges/1"
    assert again.headers["Idempotent-Body-Omitted"] == "true"


def test_a_compressed_response_is_readable_by_any_retry(open_site):
    headers = {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"}
    site = open_site(Answer(200, gzip.compress(b"paid"), headers))
    site.post()
    for accepts, encoding in [("br, gzip", "gzip"), ("identity", None), ("gzip;q=0", None)]:
        again = site.post(headers={"Accept-Encoding": accepts})
        assert (again.text, again.headers.get("Content-Encoding")) == ("paid", encoding)


@pytest.mark.parametrize(
    ("first", "state"),
    [
        (Answer(401), State.FAILED),
        (Answer(403), State.FAILED),
        (Answer(429), State.FAILED),
        (Answer(503), State.UNKNOWN),
        (Answer(500, RuntimeError("the view raises")), State.UNKNOWN),
    ],
    ids=["401", "403", "429", "503", "raises"],
)
def test_answers_that_are_passed_on_and_not_stored(open_site, first, state):
    site = open_site(first, Answer())
    assert site.post().status_code == first.status
    assert site.state() is state
    assert site.post().text == site.post().text == "run 2"


@pytest.mark.parametrize(
    ("status", "path", "location"), [(307, "/pé", "/p%C3%A9/?a=1"), (308, "/pé/", "/p%C3%A9?a=1")]
)
def test_a_redirect_to_the_same_request_can_be_followed(open_site, status, path, location):
    site = open_site(Answer(status, headers={"Location": location}), Answer(), on_unknown="hold")
    for _ in range(2):
        assert site.post(f"{path}?a=1", follow_redirects=True).text == "run 2"


def test_another_services_in_progress_is_not_the_answer(open_site):
    refusal = problem_response(Refusal(Problem.IN_PROGRESS, "Send it again shortly.", 1))
    site = open_site(Answer(409, refusal.body), Answer(409, b"sold out"), Answer())
    assert (site.post().status_code, site.state()) == (409, State.UNKNOWN)
    assert site.post().text == site.post().text == "sold out"


def test_classify(open_site):
    verdicts = {409: "retryable", 500: "retryable", 503: "store"}
    answers = Answer(409), Answer(body=RuntimeError()), Answer(503)
    site = open_site(*answers, classify=verdicts.get, on_unknown="hold")
    assert [site.post().status_code for _ in range(4)] == [409, 500, 503, 503]
    assert site.runs == 3


def test_a_broken_classify_leaves_the_outcome_unknown(open_site):
    site = open_site(classify=lambda _: "keep")
    with contextlib.suppress(httpx.TransportError):  # An ASGI server has sent the status by then.
        assert site.post().status_code == 500
    assert site.state() is State.UNKNOWN


@pytest.mark.parametrize(
    "answer",
    [Answer(), Answer(204, b""), Answer(200, [b"a", b"b"], {"Content-Length": "2"})],
    ids=["plain", "no body", "stream with a length"],
)
def test_the_response_is_stored_before_the_client_has_it_all(
    open_site, make_proxy, grpc_addr, answer
):
    proxy = make_proxy(grpc_addr)
    proxy.delay(requests=0.1)
    site = open_site(answer, address=proxy.address)
    site.post()
    assert site.state() is State.COMPLETED


def test_a_response_that_cannot_be_recorded_is_still_sent(open_site, make_proxy, grpc_addr, caplog):
    proxy, gate = make_proxy(grpc_addr), threading.Event()
    options = {"record_timeout": 0.3}
    site = open_site(Answer(gate=gate), address=proxy.address, client_options=options)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.post)
        assert site.entered.wait(30)
        proxy.cut()
        gate.set()
    assert (first.result().status_code, first.result().text) == (201, "run 1")
    eventually(lambda: "not recorded" in caplog.text)
    assert site.state() is State.STARTED
    proxy.heal()
    eventually(lambda: site.state() is State.COMPLETED)


@pytest.mark.parametrize("moment", ["in the view", "before a stream", "in a stream"])
def test_the_result_is_stored_after_a_disconnect(open_site, moment):
    gate = threading.Event()
    rest = [b"x" * 10_000] * 20
    answer = {
        "in the view": Answer(200, b"first" + b"".join(rest), gate=gate),
        "before a stream": Answer(200, [b"first", *rest], gate=gate),
        "in a stream": Answer(200, [b"first", gate, *rest]),
    }[moment]
    site = open_site(answer)
    connection = site.connect()
    assert site.entered.wait(30)
    if moment == "in a stream":
        connection.recv(1)
    hang_up(connection)
    assert site.post().status_code == 409  # By now the server has seen the disconnect.
    gate.set()
    eventually(lambda: site.state() is not State.STARTED)
    assert (site.post().content, site.runs) == (b"first" + b"".join(rest), 1)


def test_an_endless_stream_gives_up_its_key_after_its_client_leaves(open_site):
    ticks = (time.sleep(0.01) or b"tick" for _ in itertools.count())
    site = open_site(Answer(200, ticks), timings=MiddlewareTimings(grace=0.5))
    connection = site.connect()
    connection.recv(1)
    hang_up(connection)
    eventually(lambda: site.state() is State.UNKNOWN)


def replace_the_response(get_response):
    from django.http import HttpResponse

    return lambda request: get_response(request) and HttpResponse(b"replaced")


@pytest.mark.parametrize("framework", ["django-wsgi", "django-asgi"])
def test_a_stream_that_another_middleware_drops_does_not_keep_its_key(open_site):
    outer = [f"{__name__}.replace_the_response"]
    site = open_site(
        Answer(200, [b"a", b"b", b"c"]), outer=outer, timings=MiddlewareTimings(grace=2)
    )
    assert site.post().text == "replaced"
    eventually(lambda: site.state() is State.COMPLETED)


def sync_only(get_response):
    return lambda request: get_response(request)


@pytest.mark.parametrize("framework", ["django-asgi"])
@pytest.mark.parametrize("place", ["outer", "inner"])
def test_sync_middleware_does_not_let_a_disconnect_cancel_an_async_view(open_site, place):
    gate = threading.Event()
    site = open_site(Answer(gate=gate), Answer(), **{place: [f"{__name__}.sync_only"]})
    connection = site.connect()
    assert site.entered.wait(30)
    hang_up(connection)
    during = site.post().status_code
    gate.set()
    eventually(lambda: site.state() is not State.STARTED)
    assert (during, site.post().text) == (409, "run 1")


@pytest.mark.parametrize("framework", ["django-asgi"])
def test_sync_middleware_does_not_hold_an_async_stream_back(open_site):
    gate = threading.Event()
    site = open_site(Answer(200, [b"first", gate, b"second"]), inner=[f"{__name__}.sync_only"])
    with site.connect() as connection, connection.makefile("rb") as lines:
        assert b"first\r\n" in lines
        gate.set()
        assert b"0\r\n" in lines
    assert site.post().text == "firstsecond"
