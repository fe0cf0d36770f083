import asyncio
import enum
import functools
import threading
import uuid
from dataclasses import dataclass

import pytest

import semel
from semel import State
from semel_server.core.record import key_digest
from tests.client.sides import outlast
from tests.support.waiting import eventually, eventually_async


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"card {card} declined")
        self.code = code
        self.card = card
        self.socket = object()


def protect(side, **options):
    if "reconcile" not in options:
        options.setdefault("on_unknown", "hold")
    return side.idempotent("charge", key=lambda key: key, **{"scope": "", **options})


def test_a_burst_of_duplicates_runs_once(side, key, threads):
    runs = []

    @protect(side)
    def charge(key: str, amount: int) -> uuid.UUID:
        runs.append(uuid.uuid4())
        return runs[-1]

    assert list(threads.map(lambda _: charge(key, 10), range(64))) == runs * 64
    with pytest.raises(semel.MismatchError, match=key_digest(key).hex()) as caught:
        charge(key, 99)
    assert key not in str(caught.value)


def test_work_that_outlasts_three_leases_runs_once(side, key):
    @protect(side, lease=0.3)
    def charge(key: str) -> int:
        outlast(side, key, "charge", seconds=0.9)
        eventually(lambda: not semel.current().lease_lost)
        return semel.current().attempt

    assert charge(key) == charge(key) == 1


async def test_a_lease_is_renewed_before_a_blocked_loop_reads_its_grant(service, client, key):
    async with semel.AsyncClient(service.address) as suspending:

        @protect(suspending, lease=0.3)
        async def charge(key: str) -> str:
            return "charged"

        task = asyncio.ensure_future(charge(key))
        for _ in range(2):  # The task makes its Claim, and the loop sends it.
            await asyncio.sleep(0)
        outlast(client, key, "charge", seconds=0.6)
        assert await task == "charged"


async def test_many_attempts_share_one_renewer(service, key):
    before = set(threading.enumerate())
    async with semel.AsyncClient(service.address) as client:
        barrier = asyncio.Barrier(200)

        @protect(client)
        async def charge(key: str) -> int:
            await barrier.wait()
            return sum(t.name == "semel-renewer" for t in set(threading.enumerate()) - before)

        assert max(await asyncio.gather(*(charge(f"{key}-{n}") for n in range(200)))) == 1


async def test_cancelling_just_after_the_side_effect_still_completes(service, key):
    runs = []
    async with semel.AsyncClient(service.address) as client:

        @protect(client)
        async def charge(key: str) -> str:
            runs.append(key)
            asyncio.current_task().cancel()
            return "charged"

        with pytest.raises(asyncio.CancelledError):
            await asyncio.ensure_future(charge(key))
        assert (await charge(key), runs) == ("charged", [key])


async def test_cancelling_in_the_middle_of_the_work_is_unknown(service, key):
    started = []
    async with semel.AsyncClient(service.address) as client:

        @protect(client)
        async def charge(key: str) -> None:
            started.append(key)
            await asyncio.Event().wait()

        task = asyncio.ensure_future(charge(key))
        await eventually_async(lambda: started)
        task.cancel()
        with pytest.raises(semel.OutcomeUnknownError):
            await charge(key)


def test_complete_is_retried_through_an_outage(make_side, make_proxy, service, key):
    proxy = make_proxy(service.address)
    side = make_side(proxy.address, timeout=6)

    @protect(side)
    def charge(key: str) -> str:
        proxy.cut()
        threading.Timer(6.5, proxy.heal).start()
        return "charged"

    assert charge(key) == "charged"
    assert make_side(service.address).lookup(key, operation="charge").state is State.COMPLETED


def test_unrecorded_success_carries_its_value_and_never_fails(make_side, make_proxy, service, key):
    proxy = make_proxy(service.address)
    side = make_side(proxy.address, record_timeout=0.3)

    @protect(side, retry_on=Exception)
    def charge(key: str) -> str:
        proxy.cut()
        return "charged"

    with pytest.raises(semel.UnavailableError) as caught:
        charge(key)
    assert (caught.value.unrecorded, caught.value.value) == (True, "charged")
    proxy.heal()
    assert eventually(lambda: side.lookup(key, operation="charge").result).json() == "charged"


def test_an_inner_calls_unrecorded_value_is_not_taken_for_the_outers(
    client, make_side, make_proxy, service, key
):
    proxy = make_proxy(service.address)
    inner = protect(make_side(proxy.address, record_timeout=0.3))(lambda key: proxy.cut() or "half")
    outer = protect(client)(lambda key: [inner(key + "-inner"), "the rest"])
    with pytest.raises(semel.UnavailableError) as caught:
        outer(key)
    assert (caught.value.unrecorded, caught.value.value) == (False, None)


def test_an_interrupt_after_the_work_still_finishes_the_key(client, key):
    interrupts = []

    @dataclass
    class Charge:
        def __post_init__(self):  # Runs again when the client checks that it can be rebuilt.
            if interrupts:
                raise interrupts.pop()
            interrupts.append(KeyboardInterrupt)

    @protect(client, on_unknown="retry", wait=2)
    def charge(key: str) -> Charge:
        return Charge()

    with pytest.raises(KeyboardInterrupt):
        charge(key)
    client.close()  # Waits for whatever is still on its way.
    assert client.lookup(key, operation="charge").state is State.COMPLETED


def test_an_owner_that_was_taken_over_is_told(make_side, make_proxy, service, key):
    proxy = make_proxy(service.address)

    @protect(make_side(service.address), on_unknown="retry", wait=30)
    def successor(key: str) -> str:
        return f"second, previous_unknown={semel.current().previous_unknown}"

    @protect(make_side(proxy.address), on_unknown="retry", lease=0.3)
    def owner(key: str) -> str:
        proxy.cut()
        assert successor(key) == "second, previous_unknown=True"
        assert semel.current().lease_lost
        proxy.heal()
        return "first"

    with pytest.raises(semel.LeaseLostError) as caught:
        owner(key)
    assert caught.value.value == "first"
    assert owner(key).startswith("second")


def test_operations_and_tenants_do_not_share_keys(side, key):
    runs = []

    def make(operation):
        @side.idempotent(operation, key=lambda: key, scope=lambda tenant: tenant, on_unknown="hold")
        def run(tenant: str) -> str:
            runs.append((operation, tenant))
            return f"{operation}|{tenant}"

        return run

    pairs = [
        ("a", "b"),
        ("a", "c"),
        ("b", "b"),
        ("a", "b:c"),
        ("a:b", "c"),
        ("a:b", ""),
        ("a%3Ab", ""),
    ]
    for operation, tenant in pairs * 2:
        assert make(operation)(tenant) == f"{operation}|{tenant}"
    assert runs == pairs
    with pytest.raises(semel.InvalidArgumentError, match="scope"):
        make("a")(None)


def test_a_final_error_replays_with_its_data(side, key):
    @protect(side, retry_on=Exception, final_on=Declined, error_data=["code", "card"])
    def charge(key: str) -> None:
        raise Declined(51, card="4242")

    with pytest.raises(Declined):
        charge(key)
    with pytest.raises(semel.StoredError) as caught:
        charge(key)
    stored = caught.value
    assert (stored.type_name, stored.message) == ("Declined", "card 4242 declined")
    assert stored.data == {"code": 51, "card": "4242"}


def test_a_retryable_error_frees_the_key_and_any_other_holds_it(side, key):
    errors = [KeyError("a secret"), ConnectionRefusedError()]

    @protect(side, retry_on=ConnectionError)
    def charge(key: str) -> None:
        raise errors.pop()

    for expected in (ConnectionRefusedError, KeyError, semel.OutcomeUnknownError):
        with pytest.raises(expected):
            charge(key)
    assert side.lookup(key, operation="charge").message == "KeyError"


def test_stop_iteration_propagates_as_itself(service, key):
    with semel.Client(service.address) as client, pytest.raises(StopIteration):
        protect(client)(lambda key: next(iter(())))(key)


def test_an_expired_key_does_not_run(make_side, service, key):
    runs = []
    side = make_side(service.address, namespace="brief")
    charge = protect(side)(lambda key: runs.append(key))
    charge(key)
    eventually(lambda: side.lookup(key, operation="charge").state is State.EXPIRED)
    with pytest.raises(semel.ExpiredError):
        charge(key)
    assert runs == [key]


@pytest.mark.parametrize(
    ("found", "result", "run_count"), [("found", "found", 1), (semel.NOTHING_HAPPENED, "ran", 2)]
)
def test_reconcile_runs_first_after_an_unknown_outcome(side, key, found, result, run_count):
    runs, asked, answers = [], [], [found, None]

    def reconcile(key):
        asked.append(semel.current().downstream_key("charge"))
        return answers.pop()

    @protect(side, reconcile=reconcile)
    def charge(key: str, amount: int) -> str:
        runs.append(semel.current().downstream_key("charge"))
        if len(runs) == 1:
            raise TimeoutError
        return "ran"

    with pytest.raises(TimeoutError):
        charge(key, 5)
    with pytest.raises(TypeError, match="NOTHING_HAPPENED"):
        charge(key, 5)
    assert charge(key, 5) == charge(key, 5) == result
    assert (len(runs), len(asked), len({*runs, *asked})) == (run_count, 2, 1)


def test_an_error_while_reconciling_leaves_the_key_held(side, key):
    def reconcile(key):
        raise Declined(403, card="lookup")

    @protect(side, reconcile=reconcile, final_on=Declined)
    def charge(key: str) -> str:
        raise TimeoutError

    for error in (TimeoutError, Declined, Declined):
        with pytest.raises(error):
            charge(key)
    record = side.lookup(key, operation="charge")
    assert (record.state, record.held, record.result) == (State.UNKNOWN, True, None)


def test_a_receipt_cannot_promise_to_hold(client):
    with pytest.raises(TypeError, match="cannot be kept"):
        client.idempotent("pay", key=lambda key: key, scope="", receipt="db", on_unknown="hold")(
            lambda db, key: None
        )


def test_a_str_enum_and_its_value_name_one_record(side, key):
    tenants = enum.Enum("Tenant", {"ACME": "acme"}, type=str)
    scopes = []

    @protect(side, scope=lambda tenant: tenant)
    def charge(key: str, tenant: str) -> None:
        scopes.append(semel.current().scope)

    charge(key, tenants.ACME)
    charge(key, "acme")
    assert scopes == ["charge:acme"] == [semel.wire_scope("charge", tenants.ACME)]


async def test_a_blocking_checkpoint_does_not_wait_for_the_loop_that_it_blocks(service, key):
    async with semel.AsyncClient(service.address) as client:
        # With a day's lease no renewal comes along to send the checkpoint by chance.
        @client.idempotent("charge", key=lambda key: key, scope="", on_unknown="hold", lease=86400)
        async def charge(key: str) -> int:
            queued = asyncio.create_task(client.lookup("another"))
            await asyncio.sleep(0)
            semel.current().save_checkpoint(7)
            await queued
            return semel.current().load_checkpoint(int)

        assert await charge(key) == 7


def test_the_next_attempt_resumes_from_the_checkpoint(side, key):
    seen = []

    @protect(side, retry_on=ConnectionError)
    def charge(key: str) -> int:
        step = semel.current().load_checkpoint(int) or 0
        seen.append(step)
        side.save_checkpoint(step + 1)
        with pytest.raises(semel.InvalidArgumentError, match="64 KiB"):
            side.save_checkpoint("x" * 70_000)
        if step < 2:
            raise ConnectionError
        return semel.current().load_checkpoint()

    assert eventually(lambda: charge(key), ignoring=ConnectionError) == 3
    assert seen == [0, 1, 2]


def test_current_follows_nesting(service, key):
    with semel.Client(service.address) as client:
        inner = protect(client)(lambda key: semel.current().key)
        outer = protect(client)(lambda key: [inner(key + "-inner"), semel.current().key])
        assert outer(key) == [key + "-inner", key]
    with pytest.raises(LookupError):
        semel.current()


def test_no_helper_takes_a_key_without_a_scope(service, key):
    with semel.Client(service.address) as client:
        for helper in (
            lambda: client.idempotent("pay", key=str, on_unknown="hold")(plain),
            lambda: client.once("pay", key, payload=1, on_unknown="hold"),
            lambda: client.consume("pay", [key], plain, key=str, on_unknown="hold"),
            lambda: client.claim(key, fingerprint="f"),
            lambda: client.batch().claim(key, fingerprint="f"),
        ):
            with pytest.raises(TypeError, match="scope"):
                helper()


def test_a_methods_scope_tells_its_instances_apart(service, key):
    with semel.Client(service.address) as client:

        class Account:
            def __init__(self, name):
                self.name = name

            def charge(self, key: str) -> str:
                return self.name

        Account.charge = protect(client, scope=lambda self: self.name)(Account.charge)
        assert [Account(name).charge(key) for name in "aba"] == list("aba")


def plain(key): ...
async def coroutine(key): ...
def generator(key):
    yield


@pytest.mark.parametrize(
    ("kind", "function", "options", "named"),
    [
        (semel.Client, plain, {"on_unknown": None}, "on_unknown"),
        (semel.Client, plain, {"on_unknown": "reconcile"}, "on_unknown"),
        (semel.Client, plain, {"reconcile": coroutine}, "AsyncClient"),
        (semel.Client, plain, {"key": "key"}, "key="),
        (semel.Client, plain, {"key": lambda a, b: a}, "key="),
        (semel.Client, plain, {"scope": lambda tenant="acme": tenant}, "'tenant'"),
        (semel.Client, plain, {"ignore": ["kye"]}, "kye"),
        (semel.Client, plain, {"receipt": "db", "on_unknown": None}, "db"),
        (semel.Client, plain, {"retry_on": OSError, "final_on": (OSError,)}, "both"),
        (semel.Client, plain, {"retry_on": "OSError"}, "retry_on"),
        (semel.Client, generator, {}, "generator"),
        (semel.Client, functools.wraps(generator)(lambda key: generator(key)), {}, "generator"),
        (semel.Client, coroutine, {}, "AsyncClient"),
        (semel.AsyncClient, plain, {}, "semel.Client"),
    ],
)
def test_mistakes_are_refused_at_decoration(kind, function, options, named):
    with pytest.raises(TypeError, match=named):
        kind().idempotent(
            "charge", **{"key": lambda key: key, "scope": "", "on_unknown": "hold", **options}
        )(function)
