"""The httpx transports and the gRPC client interceptors, calling a real service behind Semel."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import SimpleNamespace

import grpc
import httpx
import pytest
from google.protobuf.wrappers_pb2 import StringValue

import semel
from semel.httpx import (
    AsyncIdempotencyClient,
    AsyncIdempotencyTransport,
    IdempotencyClient,
    IdempotencyTransport,
)
from semel.journal import KeyJournal
from semel.outbound import AsyncIdempotencyClientInterceptor, IdempotencyClientInterceptor
from tests.adapters.callee import Callee
from tests.support.snippets import run_snippet
from tests.support.waiting import eventually

CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 500)]
CODEC = (StringValue.SerializeToString, StringValue.FromString)


@pytest.fixture(scope="module", params=["sqlite"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def client(grpc_addr):
    with semel.Client(grpc_addr, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def callee(grpc_addr):
    with Callee(grpc_addr, "hold", lease=600) as callee:
        yield callee


@pytest.fixture(scope="module")
def mortal(grpc_addr):
    with Callee(grpc_addr, "retry", lease=2) as callee:
        yield callee


@pytest.fixture
def order():
    return {"id": uuid.uuid4().hex}


@pytest.fixture
def in_background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


# Each returns the callee's text, the name of its refusal, or "no answer".
def read_http(response):
    return response.headers.get("Idempotency-Problem", response.text)


def read_error(error):
    if error.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE):
        return "no answer"
    return dict(iter(error.trailing_metadata())).get("idempotency-problem", error.details())


def by_httpx(callee, order, name="charges", headers=(), timeout=60, **options):
    with (
        suppress(httpx.TransportError),
        IdempotencyClient(timeout=timeout, trust_env=False, **options) as http,
    ):
        once = iter([json.dumps(order).encode()])
        return read_http(
            http.post(f"http://{callee.address}/{name}", content=once, headers=headers)
        )
    return "no answer"


async def by_async_httpx(callee, order, name="charges", headers=(), timeout=60, **options):
    async def once():
        yield json.dumps(order).encode()

    with suppress(httpx.TransportError):
        async with AsyncIdempotencyClient(timeout=timeout, trust_env=False, **options) as http:
            url = f"http://{callee.address}/{name}"
            return read_http(await http.post(url, content=once(), headers=headers))
    return "no answer"


def by_grpc(callee, order, name="charges", headers=(), timeout=60, **options):
    with grpc.insecure_channel(callee.grpc_address, CHANNEL) as plain:
        channel = grpc.intercept_channel(plain, IdempotencyClientInterceptor(**options))
        method = channel.unary_unary(f"/shop/{name}", *CODEC)
        try:
            return method(StringValue(value=json.dumps(order)), timeout, headers).value
        except grpc.RpcError as error:
            return read_error(error)


async def by_aio(callee, order, name="charges", headers=(), timeout=60, **options):
    interceptors = [AsyncIdempotencyClientInterceptor(**options)]
    async with grpc.aio.insecure_channel(
        callee.grpc_address, CHANNEL, None, interceptors
    ) as channel:
        method = channel.unary_unary(f"/shop/{name}", *CODEC)
        try:
            request = StringValue(value=json.dumps(order))
            return (await method(request, timeout=timeout, metadata=tuple(headers))).value
        except grpc.RpcError as error:
            return read_error(error)


@pytest.fixture(params=[by_httpx, by_async_httpx, by_grpc, by_aio])
def send(request):
    if asyncio.iscoroutinefunction(request.param):
        return lambda *args, **options: asyncio.run(request.param(*args, **options))
    return request.param


def keyed(key):
    return [("idempotency-key", key)]


def test_each_call_has_a_key_of_its_own(send, callee, order):
    assert send(callee, order) != send(callee, order)
    assert [uuid.UUID(key).version for key in set(callee.runs(order["id"]))] == [4, 4]


def test_timeouts_and_in_progress_are_retried_under_one_key(send, callee, order, in_background):
    call = in_background(send, callee, order | {"wait": True}, timeout=0.5)
    (key,) = eventually(lambda: callee.runs(order["id"]))
    eventually(lambda: callee.arrivals(key) >= 3)
    callee.let_finish(order["id"])
    assert call.result().startswith("paid")
    assert callee.runs(order["id"]) == [key]


@pytest.mark.parametrize("send", [by_httpx, by_aio], indirect=True)
def test_retries_outlast_the_lease_of_a_callee_that_is_killed(send, mortal, order, in_background):
    call = in_background(send, mortal, order | {"wait": True})
    (key,) = eventually(lambda: mortal.runs(order["id"]))
    mortal.kill()
    mortal.start()
    assert call.result().startswith("paid")
    assert set(mortal.runs(order["id"])[1:]) == {key}


def test_it_stops_at_held_at_a_mismatch_and_at_a_stored_failure(send, callee, order):
    held, other = (f"{order['id']}-{n}" for n in range(2))
    assert send(callee, order | {"fail": 503}, headers=keyed(held), retry_for=600) == "held"
    declined = send(callee, order | {"fail": 402}, headers=keyed(other), retry_for=600)
    assert declined.startswith("paid")
    assert send(callee, order, headers=keyed(other), retry_for=600) == "mismatch"
    assert (callee.runs(order["id"]), callee.arrivals(other)) == ([held, other], 2)


def test_it_gives_up_with_the_last_error(send, callee, order, make_proxy):
    proxy = make_proxy(callee.address)
    proxy.cut()
    unreachable = SimpleNamespace(address=proxy.address, grpc_address=proxy.address)
    assert send(unreachable, order, retry_for=0.3) == "no answer"


def test_every_attempt_of_protected_work_sends_the_same_keys(send, callee, client, order):
    answers = []

    @client.idempotent("checkout", key=lambda: order["id"], scope="", on_unknown="retry")
    def checkout():
        if semel.current().attempt == 1:  # A later attempt may skip a step.
            send(callee, order, "refunds")
        answers.append(send(callee, order))
        raise ConnectionError

    for _ in range(2):
        with pytest.raises(ConnectionError):
            checkout()
    assert answers[0] == answers[1]
    assert [uuid.UUID(key).version for key in set(callee.runs(order["id"]))] == [8, 8]


def test_work_needs_a_key_for_a_second_call_to_one_endpoint(send, callee, client, order):
    with client.once("checkout", order["id"], scope="", payload=1, on_unknown="hold") as work:
        assert work.replay is None
        first = send(callee, order)
        with pytest.raises(semel.InvalidArgumentError, match=r"earlier call to .*charges"):
            send(callee, order)
        assert send(callee, order, headers=keyed(work.downstream_key("second"))) != first
    assert len(callee.runs(order["id"])) == 2


def test_work_may_repeat_a_call_that_failed_but_not_pass_its_key_on(send, callee, client, order):
    with client.once("checkout", order["id"], scope="", payload=1, on_unknown="hold") as work:
        assert work.replay is None
        assert send(callee, order | {"fail": 402}) == send(callee, order | {"fail": 402})
        with pytest.raises(semel.InvalidArgumentError, match="of its own"):
            send(callee, order)
    assert len(callee.runs(order["id"])) == 1


def test_a_call_that_is_under_way_keeps_its_key_from_its_twin(callee, client, order, in_background):
    order["wait"] = True
    with client.once("checkout", order["id"], scope="", payload=1, on_unknown="hold") as work:
        assert work.replay is None
        first = in_background(copy_context().run, by_httpx, callee, order)
        eventually(lambda: callee.runs(order["id"]))
        with pytest.raises(semel.InvalidArgumentError, match="of its own"):
            by_httpx(callee, order)
        callee.let_finish(order["id"])
        assert first.result().startswith("paid")


def test_a_journal_keeps_the_key_until_the_call_and_its_block_succeed(
    send, callee, order, tmp_path
):
    journal = KeyJournal(tmp_path / "journal")
    with suppress(OSError), journal.sending("invoice", order) as entry:
        first = send(callee, order)
        for name in ("charges", "refunds"):
            with pytest.raises(semel.InvalidArgumentError, match="of its own"):
                send(callee, order, name)
        raise OSError
    with journal.sending("invoice", order):
        assert send(callee, order) == first
    assert (callee.runs(order["id"]), journal.pending()) == ([entry.key], [])
    with journal.sending("invoice", order) as next_one:  # A success frees the name.
        assert next_one.key != entry.key
    journal.release(next_one)

    with journal.sending("unchecked", order):
        assert send(callee, order | {"fail": 503}) == "held"
    assert [entry.name for entry in journal.pending()] == ["unchecked"]


async def test_a_journal_in_async_code(callee, order, tmp_path):
    journal = KeyJournal(tmp_path / "journal")

    async def pay(name):
        async with journal.asending(name, order) as entry:
            await by_async_httpx(callee, order)
        return entry.key

    keys = await asyncio.gather(pay("one"), pay("other"))
    assert (sorted(callee.runs(order["id"])), journal.pending()) == (sorted(keys), [])


def test_a_journal_is_refused_inside_protected_work(client, order, tmp_path):
    with (
        pytest.raises(RuntimeError, match="downstream key"),
        client.once("checkout", order["id"], scope="", payload=1, on_unknown="hold"),
        KeyJournal(tmp_path / "journal").sending("invoice", order),
    ):
        pass


def test_when_leaves_a_call_without_a_key(send, callee, order):
    assert send(callee, order, when=lambda call: False).startswith("paid")
    assert callee.arrivals(*callee.runs(order["id"])) == 0


async def test_cancelling_an_aio_call_ends_its_retries(callee, order):
    call = asyncio.create_task(by_aio(callee, order | {"wait": True}))
    await asyncio.to_thread(eventually, lambda: callee.runs(order["id"]))
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    callee.let_finish(order["id"])


def test_a_request_id_is_left_to_be_the_key():
    sent = []

    def continuation(details, request):
        sent.append(details.metadata)
        return SimpleNamespace(code=lambda: grpc.StatusCode.OK, trailing_metadata=tuple)

    details = SimpleNamespace(method="/shop/charges", metadata=None)
    for request_id in ("r-1", ""):
        request = SimpleNamespace(request_id=request_id)
        IdempotencyClientInterceptor().intercept_unary_unary(continuation, details, request)
    assert [[name for name, _ in metadata] for metadata in sent] == [[], ["idempotency-key"]]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (partial(IdempotencyTransport, retry_for=-1), "retry_for"),
        (partial(IdempotencyTransport, httpx.AsyncBaseTransport()), "transport"),
        (partial(AsyncIdempotencyTransport, httpx.BaseTransport()), "transport"),
        (partial(IdempotencyClientInterceptor, when="/shop/charges"), "when"),
        (partial(AsyncIdempotencyClientInterceptor, retry_for="90s"), "retry_for"),
    ],
)
def test_a_wrong_option_is_named_at_start(make, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make()


def test_the_how_to_pages(callee, client, order, closing, monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = run_snippet("outbound-calls", 0, client=client, url=f"http://{callee.address}")
    closing(names["payments"])
    assert names["checkout"](order) == names["checkout"](order)

    channel = closing(run_snippet("outbound-calls", 1, address=callee.grpc_address)["channel"])
    call = channel.unary_unary("/shop/charges", *CODEC).future(StringValue(value=json.dumps(order)))
    assert call.result().value.startswith("paid")
    assert [callee.arrivals(key) > 0 for key in callee.runs(order["id"])] == [True, True]

    paid, journal = [], KeyJournal(tmp_path / "journal")
    provider = httpx.MockTransport(lambda sent: httpx.Response(201, json=dict(sent.headers)))
    run_snippet(
        "key-journal",
        1,
        IdempotencyClient=partial(IdempotencyClient, transport=provider),
        journal=journal,
        invoice=SimpleNamespace(id=1),
        payment=order,
        url="http://shop.test/charges",
        mark_paid=lambda _, sent: paid.append((sent["idempotency-key"], journal.pending()[0].key)),
    )
    assert (len(set(*paid)), journal.pending()) == (1, [])
