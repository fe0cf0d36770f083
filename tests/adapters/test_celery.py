"""`semel.celery.idempotent`, in a real prefork worker with Redis as its broker."""

import os
import signal
import sys
import uuid
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from celery import Celery, chord, group
from celery._state import _task_stack
from celery.exceptions import Reject
from redis import Redis

import semel
import semel.celery
from semel.v1 import admin_pb2, admin_pb2_grpc
from semel.v1 import idempotency_pb2 as pb
from tests.support.celery_results import app_on
from tests.support.daemon import Daemon
from tests.support.programs import ROOT
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


class Worker(Daemon):
    def command(self):
        celery = [sys.executable, "-m", "celery", "-A", "tests.adapters.celery_tasks", "worker"]
        return [*celery, "-l", "info", "--concurrency=2", "--without-mingle", "--without-gossip"]

    def ready(self):
        return " ready." in self.log()


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


@pytest.fixture(scope="module")
def server_settings():
    return {"namespaces": {"default": {"lease": "3s"}}}


@pytest.fixture(scope="module")
def shop(grpc_addr, new_redis):
    url = new_redis().url
    env = {"CELERY_BROKER_URL": url, "CELERY_RESULT_BACKEND": url, "PYTHONPATH": str(ROOT)}
    with (
        Proxy(grpc_addr) as proxy,
        Worker("celery", env | {"SEMEL_ADDRESS": grpc_addr, "PROXY": proxy.address}) as worker,
        app_on(url) as app,
        Redis.from_url(url) as board,
    ):

        def logged(task, event):
            return worker.log().count(f"[{task.id}] {event}")

        def result(task):
            eventually(lambda: logged(task, "succeeded") or logged(task, "raised"), 90)
            meta = app.backend.get_task_meta(task.id, cache=False)
            return meta["result"]

        yield SimpleNamespace(
            send=lambda *args, **options: app.send_task(*args, ignore_result=False, **options),
            runs=lambda name: [int(pid) for pid in board.lrange(f"runs:{name}", 0, -1)],
            let_finish=lambda name: board.rpush(f"go:{name}", 1),
            logged=logged,
            app=app,
            log=worker.log,
            result=result,
            board=board,
            proxy=proxy,
        )


@pytest.fixture
def name():
    return uuid.uuid4().hex


def test_a_message_that_is_delivered_again_runs_once(shop, name):
    task = shop.send("shop.charge", [name, 1050])
    first, runs = shop.result(task), shop.runs(name)
    shop.send("shop.charge", [name, 1050], task_id=task.id)
    eventually(lambda: shop.logged(task, "succeeded") == 2)
    assert (shop.result(task), shop.runs(name)) == (first, runs)
    assert shop.result(shop.send("shop.charge", [name, 1050])) != first


def test_a_task_whose_worker_is_killed_is_taken_over_and_charges_once(shop, name):
    task = shop.send("shop.charge", [name, 1])
    (pid,) = eventually(lambda: shop.runs(name))
    os.kill(pid, signal.SIGKILL)
    assert {shop.result(task).encode()} == shop.board.smembers(f"charges:{name}")
    assert len(shop.runs(name)) > 1


def test_a_final_error_fails_every_delivery_and_runs_once(shop, name):
    task = shop.send("shop.charge", [name, -1])
    eventually(lambda: shop.logged(task, "raised unexpected: CardDeclined"))
    runs = shop.runs(name)
    shop.send("shop.charge", [name, -1], task_id=task.id)
    eventually(lambda: shop.logged(task, "raised unexpected: StoredError"))
    assert (str(shop.result(task)), shop.runs(name)) == ("CardDeclined: no funds", runs)


def test_a_duplicate_in_progress_comes_back_past_max_retries(shop, name):
    first = shop.send("slow", [name])
    eventually(lambda: shop.runs(name))
    duplicate = shop.send("slow", [name])
    eventually(lambda: shop.logged(duplicate, "retry: Retry in 0.2s: InProgressError") >= 3)
    shop.let_finish(name)
    assert (shop.result(duplicate), len(shop.runs(name))) == (shop.result(first), 1)


def test_an_outage_before_the_work_is_a_retry_and_after_it_a_success(shop, name):
    shop.proxy.cut()
    task = shop.send("proxied", [name, True])
    eventually(lambda: shop.logged(task, "retry: Retry in 0.2s: UnavailableError"))
    assert shop.runs(name) == []
    shop.proxy.heal()
    eventually(lambda: shop.runs(name))
    shop.proxy.cut()
    shop.let_finish(name)
    assert (type(shop.result(task)), len(shop.runs(name))) == (str, 1)


def test_a_task_is_not_lost_to_a_wrong_namespace(shop):
    task = shop.send("misconfigured")
    eventually(lambda: shop.logged(task, "retry: Retry in 0.2s: UnknownNamespaceError"))


def test_the_tasks_own_retries_run_again_under_hold(shop, name):
    assert (shop.result(shop.send("flaky", [name])), len(shop.runs(name))) == (2, 3)


def test_a_bare_retry_runs_again_under_hold(shop, name):
    assert (shop.result(shop.send("polling", [name])), len(shop.runs(name))) == ("ready", 2)


def test_a_bare_retry_for_an_error_that_may_have_acted_is_held(shop, name):
    task = shop.send("timing_out", [name])
    eventually(lambda: shop.logged(task, "retry: Retry in 0.2s: OutcomeUnknownError"))
    assert len(shop.runs(name)) == 1


def test_a_task_that_replaces_itself_is_complete(shop, name, local):
    client, _ = local
    task = shop.send("replacing", [name, 2])
    assert shop.result(task) == "last"
    assert client.lookup(task.id, operation="replacing").state is semel.State.COMPLETED
    shop.send("replacing", [name, 2], task_id=task.id)
    eventually(lambda: shop.logged(task, "ignored") == 3)
    assert [len(shop.runs(f"{name}-{left}")) for left in range(3)] == [1, 1, 1]
    assert shop.result(task) == "last"


def step(shop, name):
    return shop.app.signature("step", kwargs={"name": name})


def successes(shop, name):
    """How many deliveries of `step` have returned the result of this name's one run."""
    return shop.log().count(f"s: '{name} ")


def test_a_callback_runs_once_though_its_task_is_delivered_again(shop, name):
    links = [step(shop, f"{name}-a"), group(step(shop, f"{name}-b"), step(shop, f"{name}-c"))]
    for _ in range(2):
        shop.send("step", [None, name], task_id=name, link=links)
    eventually(lambda: [successes(shop, f"{name}-{link}") for link in "abc"] == [2, 2, 2])
    assert [len(shop.runs(f"{name}-{link}")) for link in "abc"] == [1, 1, 1]


def test_what_protected_work_sends_runs_once_for_all_its_attempts(shop, name, local):
    client, _ = local
    names = [f"{name}-{number}" for number in range(7)]

    @client.idempotent("order", key=str, scope="", on_unknown="retry")
    def order(key):
        first, second, *header, body, one, other = (step(shop, each) for each in names)
        (first | second).delay(None)
        chord([each.clone([None]) for each in header], body).delay()
        one.delay(None), other.delay(None)
        raise ConnectionError

    for attempt in (1, 2):
        with pytest.raises(ConnectionError):
            order(name)
        eventually(lambda n=attempt: [successes(shop, each) for each in names] == [n] * 7)
    assert [len(shop.runs(each)) for each in names] == [1] * 7


def test_an_id_that_its_sender_chose_stays_the_key(shop, name, local):
    client, _ = local

    @client.idempotent("order", key=str, scope="", on_unknown="retry")
    def order(key):
        shop.send("step", [None, name], task_id=f"ship-{name}")

    order(f"{name}-1"), order(f"{name}-2")
    eventually(lambda: successes(shop, name) == 2)
    assert len(shop.runs(name)) == 1


def test_a_chain_goes_on_once_its_held_task_is_resolved(shop, name, grpc_channel):
    def send():
        charge = shop.app.signature("failing", [name], task_id=name)
        return (charge | step(shop, f"{name}-ship")).delay().parent

    task = send()
    eventually(lambda: shop.logged(task, "raised unexpected: TimeoutError"))
    send()
    eventually(lambda: shop.logged(task, "retry: Retry in 0.4s: OutcomeUnknownError"))
    admin_pb2_grpc.AdminServiceStub(grpc_channel).Resolve(
        admin_pb2.ResolveRequest(
            scope="failing", key=name, attempt=1, reason="found", result=pb.Result(body=b'"ch_1"')
        )
    )
    eventually(lambda: shop.runs(f"{name}-ship"))
    assert len(shop.runs(name)) == 1


def test_delay_checks_its_arguments_at_once(local):
    client, app = local

    @app.task(shared=False, bind=True)
    @semel.celery.idempotent(client, "checked", on_unknown="hold")
    def checked(self, order_id, *, cents=0): ...

    for args, kwargs in [((), {}), ((1, 2), {}), ((1,), {"cent": 1})]:
        with pytest.raises(TypeError, match="checked"):
            checked.delay(*args, **kwargs)


@pytest.fixture
def local(grpc_addr):
    with semel.Client(grpc_addr, timeout=60) as client, Celery(set_as_current=False) as app:
        yield client, app


def test_a_plain_call_never_borrows_the_id_of_the_task_around_it(local):
    client, app = local

    @app.task(shared=False)
    @semel.celery.idempotent(client, "inner", on_unknown="hold")
    def inner():
        return uuid.uuid4().hex

    @app.task(shared=False)
    def outer():
        return inner.run()

    for call in (inner, lambda: outer.apply(throw=True)):
        with pytest.raises(semel.InvalidArgumentError, match="no task id"):
            call()
    assert inner.apply(task_id="t").get() == inner.apply(task_id="t").get() != inner.apply().get()


def test_a_return_annotation_may_name_a_local_class(local):
    client, app = local

    @dataclass
    class Charge:
        id: str

    @app.task(shared=False)
    @semel.celery.idempotent(client, "typed", on_unknown="hold")
    def charge() -> "Charge":
        return Charge(uuid.uuid4().hex)

    assert charge.apply(task_id="t").get() == charge.apply(task_id="t").get()


def test_a_retry_that_the_broker_refuses_puts_the_message_back(local, name, monkeypatch):
    client, app = local

    @app.task(shared=False)
    @semel.celery.idempotent(client, "busy", on_unknown="hold")
    def busy(): ...

    def refuse(*args, **options):
        raise ConnectionError

    monkeypatch.setattr(app, "send_task", refuse)
    busy.push_request(id=name, args=(), kwargs={}, called_directly=False)
    with client.once(
        "busy", name, scope="", json_payload="{}", on_unknown="hold", lease=600
    ) as held:
        assert held.replay is None
        _task_stack.push(busy)
        try:
            with pytest.raises(Reject) as rejected:
                busy.run()
        finally:
            _task_stack.pop()
    assert rejected.value.requeue


def test_a_wrong_set_up_is_named_at_start(local):
    client, app = local
    protect = semel.celery.idempotent

    @app.task(shared=False)  # A shared task would join every later app.
    def task():
        pass

    for named, start in {
        "countdown": lambda: protect(client, "a", on_unknown="hold", countdown=0),
        "semel.Client": lambda: protect(semel.AsyncClient(), "a", on_unknown="hold"),
        "on_unknown": lambda: protect(client, "a")(lambda: None),
        "leese": lambda: protect(client, "a", on_unknown="hold", leese=5)(lambda: None),
        "below @app.task": lambda: protect(client, "a", on_unknown="hold")(task),
    }.items():
        with pytest.raises((TypeError, ValueError), match=named):
            start()
