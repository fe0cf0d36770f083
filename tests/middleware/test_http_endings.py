"""Answers that must not be replayed as they stand, in every framework."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import brotli
import pytest

import semel
from semel import State
from semel._middleware.http.codings import zstd
from semel._middleware.http.response import problem_response
from semel._middleware.options import MiddlewareTimings
from semel._middleware.refusals import Problem, Refusal
from semel._transport.call import Call
from tests.middleware.apps import Answer, problem, replayed
from tests.support.waiting import eventually

IN_PROGRESS = problem_response(Refusal(Problem.IN_PROGRESS, "Send it again shortly."))


def test_try_again_is_never_the_final_answer(open_site):
    answers = [
        *(Answer(status) for status in (408, 421, 423, 425)),
        Answer(409, headers={"Retry-After": "1"}),
        Answer(409, gzip.compress(IN_PROGRESS.body), {"Content-Encoding": "gzip"}),
        Answer(424, headers={"Idempotency-Problem": "held"}),
    ]
    site = open_site(*answers, Answer(202, b"queued", {"Retry-After": "5"}))
    for answer in answers:
        assert (site.post().status_code, site.state()) == (answer.status, State.UNKNOWN)
    assert site.post().text == "queued"
    assert site.post().headers["Retry-After"] == "5"
    assert site.runs == len(answers) + 1


def test_a_replay_leaves_out_what_described_the_first_exchange(open_site):
    stale = ["X-Request-ID", "traceparent", "X-RateLimit-Remaining", "RateLimit", "Server-Timing"]
    kept = {"X-Refund-Request-Id": "rr_1", "ETag": '"1"'}
    old = "Mon, 01 Jan 2001 00:00:00 GMT"
    site = open_site(Answer(headers=dict.fromkeys(stale, "1") | kept | {"Date": old}))
    first, again = site.post(), site.post()
    assert all(name in first.headers and name not in again.headers for name in stale)
    assert old not in again.headers.get("Date", "")
    assert {name: again.headers[name] for name in kept} == kept


@pytest.mark.parametrize("body", [b"paid", bytes(2**20 + 1)], ids=["stored", "omitted"])
def test_only_the_same_origin_gets_the_first_cors_answer(open_site, body):
    cors = {
        "Access-Control-Allow-Origin": "https://a.example",
        "Access-Control-Allow-Credentials": "true",
    }
    site = open_site(Answer(body=body, headers=cors))
    site.post(headers={"Origin": "https://a.example"})
    same = site.post(headers={"Origin": "https://a.example"})
    other = site.post(headers={"Origin": "https://b.example"})
    assert replayed(same) and replayed(other)
    assert {name: same.headers[name] for name in cors} == cors
    assert not any(name in other.headers for name in cors)


@pytest.mark.parametrize(("coding", "compress"), [("br", brotli.compress), ("zstd", zstd.compress)])
def test_a_replay_is_in_an_encoding_that_the_retry_accepts(open_site, coding, compress):
    site = open_site(Answer(200, compress(b"paid"), {"Content-Encoding": coding}))
    site.post(headers={"Accept-Encoding": coding})
    for accepts in ["gzip", "", f"*, {coding};q=0.0"]:
        again = site.post(headers={"Accept-Encoding": accepts})
        assert (again.content, again.headers.get("Content-Encoding")) == (b"paid", None)
    for accepts in [f"gzip, {coding.upper()};q=0.5", "*"]:
        assert site.post(headers={"Accept-Encoding": accepts}).headers["Content-Encoding"] == coding


@pytest.mark.parametrize("bomb", [True, False], ids=["50 MiB", "not gzip"])
def test_a_stored_body_that_cannot_be_decoded_replays_without_it(open_site, bomb):
    body = gzip.compress(bytes(1 << 20)) * 50 if bomb else b"plain"
    site = open_site(Answer(201, body, {"Content-Encoding": "gzip", "Location": "/charges/1"}))
    with site.connect():
        eventually(lambda: site.state() is State.COMPLETED)
    again = site.post(headers={"Accept-Encoding": "identity"})
    assert (again.status_code, again.content, site.runs) == (201, b"", 1)
    assert again.headers["Idempotent-Body-Omitted"] == "true"
    assert again.headers["Location"] == "/charges/1"


def test_a_finished_response_does_not_wait_out_an_outage(open_site, make_proxy, grpc_addr):
    proxy, gate = make_proxy(grpc_addr), threading.Event()
    site = open_site(
        Answer(gate=gate),
        address=proxy.address,
        client_options={"record_timeout": 600},
        timings=MiddlewareTimings(recording=0.1),
    )
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.post)
        assert site.entered.wait(30)
        proxy.cut()
        gate.set()
    assert (first.result().text, site.state()) == ("run 1", State.STARTED)
    proxy.heal()
    eventually(lambda: site.state() is State.COMPLETED)


def test_a_first_call_takes_two_operations_and_a_replay_one(open_site, monkeypatch):
    sent, init = [], Call.__init__

    def counted(call, method, request, *arguments, **options):
        if request.key == site.key:  # Another test's client may still be sending its result.
            sent.append(method)
        init(call, method, request, *arguments, **options)

    site = open_site(lease=3600)
    monkeypatch.setattr(Call, "__init__", counted)
    assert site.post().text == site.post().text
    assert sent == ["claim", "complete", "claim"]


def test_observing_always_runs_the_app_and_counts(open_site, key):
    site = open_site(enforce=False, operation=key, required=True, max_body=10)
    assert site.post().text == "run 1"
    eventually(lambda: site.client.lookup(key, operation=key, scope="ann").result)
    others = [{}, {"content": b"other"}, {"key": None}, {"key": '"'}, {"user": None}]
    others += [{"content": b"x" * 11}]
    assert [site.post(**request).status_code for request in others] == [201] * 6
    assert site.bodies == [b"pay", b"pay", b"other", b"pay", b"pay", b"pay", b"x" * 11]
    expected = {"first": 1, "replay": 1, "mismatch": 1, "invalid": 4}
    eventually(lambda: semel.observed()[key] == expected)
    assert open_site(operation=key).post().text == "run 1"


@pytest.mark.parametrize("framework", ["fastapi", "flask"])
def test_observing_passes_on_a_body_that_it_read_in_part(open_site):
    site = open_site(enforce=False, max_body=10)
    assert site.post(content=iter([b"x" * 8] * 3)).status_code == 201
    assert site.bodies == [b"x" * 24]


@pytest.mark.parametrize("callback", ["caller", "classify"])
def test_observing_survives_a_broken_callback(open_site, callback):
    assert open_site(enforce=False, **{callback: lambda _: 1 / 0}).post().text == "run 1"


@pytest.mark.parametrize("framework", ["flask"])
def test_retention(open_site):
    site = open_site(client_options={"namespace": "brief"}, retention=timedelta(days=30))
    site.post()
    with semel.Client(site.address, namespace="brief") as client:
        record = client.lookup(site.key, operation="http", scope="ann")
    assert record.expires_at - record.created_at > timedelta(days=29)


IN_PYTHON = ["fastapi", "flask", "django-wsgi", "django-asgi"]


@pytest.mark.parametrize("framework", IN_PYTHON)
def test_a_handler_that_may_have_acted_never_counts_as_nothing_happened(open_site, client, key):
    @client.idempotent("inner", key=lambda key: key, scope="", on_unknown="hold")
    def inner(key):
        pass

    for number, act in enumerate(
        [
            lambda: semel.current().downstream_key("charge"),
            lambda: semel.current().save_checkpoint("charged"),
            lambda: inner(key),
        ]
    ):
        site = open_site(Answer(429, act=act), Answer(), on_unknown="hold")
        site.key += str(number)
        assert site.post().status_code == 429
        assert (problem(site.post()), site.runs) == ((409, "held"), 1)


@pytest.mark.parametrize("framework", ["flask"])
def test_classify_stands_even_after_acting(open_site):
    acted = Answer(429, act=lambda: semel.current().downstream_key("charge"))
    site = open_site(acted, Answer(), on_unknown="hold", classify={429: "retryable"}.get)
    assert site.post().status_code == 429
    assert problem(site.post(content=b"other")) == (422, "mismatch")
    assert site.post().text == "run 2"


@pytest.mark.parametrize("framework", IN_PYTHON)
def test_a_handler_can_call_current_for_a_request_with_no_key(open_site):
    keys = []

    def charge():
        work = semel.current()
        assert (work.protected, work.attempt, work.previous_unknown) == (False, 1, False)
        keys.append(work.downstream_key("charge"))

    def stream():
        charge()
        yield b"paid"

    site = open_site(Answer(body=stream(), act=charge), Answer(act=charge))
    assert [site.post(key=None).text for _ in range(2)] == ["paid", "run 2"]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("framework", IN_PYTHON)
def test_a_stream_that_fails_after_its_last_byte_is_not_stored(open_site):
    chunks = [b"paid", OSError("the commit failed")]
    site = open_site(Answer(200, chunks, {"Content-Length": "4"}), Answer())
    with site.connect():
        eventually(lambda: site.state() not in (State.ABSENT, State.STARTED))
    assert site.state() is State.UNKNOWN
