"""Work without a receipt is not done until the transaction that it wrote through commits."""

from contextlib import suppress

import pytest

import semel
from semel import State
from tests.client.ledgers import (
    AlchemyConnection,
    AlchemySession,
    Django,
    Psycopg,
    insert,
)
from tests.client.shops import Abort, settled
from tests.support.waiting import eventually

ON_POSTGRES = [Django, AlchemySession, AlchemyConnection, Psycopg]
# On Postgres psycopg is watched too, so these show that the two libraries' own watchers work.
ON_SQLITE = [(kind, "sqlite_books") for kind in (Django, AlchemySession, AlchemyConnection)]


@pytest.fixture(
    params=[(kind, "books") for kind in ON_POSTGRES] + ON_SQLITE,
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def shop(request, open_shop):
    return open_shop(*request.param)


def test_complete_waits_for_the_commit_and_a_repeat_gets_the_pending_result(shop, key, threads):
    with shop.block():
        first = shop.pay(key)
        assert shop.pay(key) == first
        with pytest.raises(semel.MismatchError):
            shop.pay(key, 2)
        assert isinstance(threads.submit(shop.pay, key).exception(), semel.InProgressError)
        assert shop.state(key) is State.STARTED
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [first])
    assert (shop.pay(key), shop.runs) == (first, 1)


def test_a_later_step_raises_and_the_retry_leaves_one_row(shop, key):
    with shop.aborted_block():
        shop.pay(key)
    assert (settled(shop, key), shop.rows(key)) == (State.UNKNOWN, [])
    with shop.block():
        second = shop.pay(key)
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [second])


def test_a_rollback_to_an_earlier_savepoint_is_a_rollback(shop, key):
    with shop.block():
        with shop.aborted_block():
            shop.pay(key)
        assert settled(shop, key) is State.UNKNOWN
        second = shop.pay(key)
    assert (settled(shop, key), shop.rows(key), shop.runs) == (State.COMPLETED, [second], 2)


def test_savepoints_that_do_not_undo_the_work_change_nothing(shop, key):
    def work():
        row = shop.execute(insert(key))
        with shop.aborted_block():
            shop.execute(insert(key))
        return row

    with shop.block():
        with shop.block():
            first = shop.pay(key, work=work)
        with shop.aborted_block():
            shop.execute(insert(key))
        assert shop.state(key) is State.STARTED
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [first])


def test_work_that_leaves_no_write_completes_at_once(shop, key):
    def work():
        with shop.aborted_block():
            shop.execute(insert(key))
        return shop.execute(
            "/* insert */ SELECT abs(count(*)) AS id FROM ledger WHERE 'update' = ''"
        )

    with shop.aborted_block():
        shop.pay(key, work=work)
        assert shop.state(key) is State.COMPLETED


def test_the_callers_own_writes_do_not_hold_back_work_that_only_reads(shop, key):
    with shop.aborted_block():
        shop.execute(insert(key))
        shop.pay(key, work=lambda: shop.execute("SELECT count(*) AS id FROM ledger"))
        assert shop.state(key) is State.COMPLETED


def test_work_that_commits_for_itself_completes_at_once(shop, key):
    def work():
        with shop.block():
            return shop.execute(insert(key))

    assert [shop.pay(key, work=work)] == shop.rows(key)
    assert shop.state(key) is State.COMPLETED


def test_an_outer_call_stands_on_its_inner_calls_writes(shop, key):
    outer = shop.client.idempotent("outer", key=str, scope="", on_unknown="retry")(
        lambda _: shop.pay(key)
    )
    with shop.aborted_block():
        outer(key)
        outer(key + "-repeat")  # Its inner call writes nothing, and gets the pending result.
    assert shop.runs == 1
    assert settled(shop, key, "outer") is settled(shop, key + "-repeat", "outer") is State.UNKNOWN


@pytest.mark.parametrize("kind", [Django, AlchemySession])
def test_an_outer_call_stands_on_a_receipt_that_is_uncommitted(open_shop, key, kind):
    shop = open_shop(kind)
    inner = shop.client.idempotent("inner", key=lambda: key, scope="", receipt="db")(lambda db: 1)
    outer = shop.client.idempotent("pay", key=str, scope="", on_unknown="retry")(
        lambda _: inner(shop.handle)
    )
    with shop.aborted_block():
        outer(key)
        outer(key + "-repeat")
    assert settled(shop, key) is settled(shop, key + "-repeat") is State.UNKNOWN


def test_a_block_waits_for_the_commit(shop, key):
    def once(key):
        with shop.client.once("pay", key, scope="", payload=1, on_unknown="retry") as attempt:
            if attempt.replay is None:
                attempt.complete(semel.Result.from_json(shop.execute(insert(key))))
            return attempt.replay

    with shop.aborted_block():
        assert once(key) is None
        assert once(key).json() > 0
    assert settled(shop, key) is State.UNKNOWN
    with shop.block():
        assert once(key) is None
    assert settled(shop, key) is State.COMPLETED


@pytest.mark.parametrize("ordered", [False, True])
def test_a_message_is_not_acknowledged_before_its_commit(open_shop, key, ordered):
    shop = open_shop(Django)

    def consume(*messages):
        return shop.client.consume(
            "pay",
            messages,
            lambda message: message == key and shop.execute(insert(key)),
            key=str,
            scope="",
            on_unknown="retry",
            ordered=ordered,
        )

    def statuses(deliveries):
        return [delivery.status for delivery in deliveries]

    with shop.aborted_block():
        lost = consume(key, key)
    assert [delivery.action for delivery in lost] == ["redeliver"] * 2
    assert settled(shop, key) is State.UNKNOWN
    with shop.block():
        first, again = consume(key, key + "-reads"), consume(key)
        assert statuses(first) == ["uncommitted", "not_started" if ordered else "done"]
        assert statuses(again) == ["uncommitted"]
    assert statuses(first + again) == ["done", "done", "duplicate"]
    assert len(shop.rows(key)) == 1


def test_a_final_error_stands_though_it_rolls_the_transaction_back(shop, key):
    @shop.client.idempotent("pay", key=str, scope="", on_unknown="hold", final_on=Abort)
    def pay(key):
        shop.execute(insert(key))
        raise Abort

    with suppress(Abort), shop.block():
        pay(key)
    with pytest.raises(semel.StoredError):
        pay(key)


def test_observing_stores_no_result_that_was_rolled_back(shop, key):
    options = {"scope": "", "key": str, "on_unknown": "retry", "enforce": False}
    pay = shop.client.idempotent("pay", **options)(lambda key: shop.execute(insert(key)))
    with shop.aborted_block():
        pay(key)
    eventually(lambda: shop.state(key) is State.UNKNOWN)


def test_what_a_block_writes_after_its_result_is_not_part_of_it(shop, key):
    with (
        shop.block(),
        shop.client.once("pay", key, scope="", payload=1, on_unknown="hold") as attempt,
    ):
        assert attempt.replay is None
        attempt.complete(semel.Result.from_json(shop.execute(insert(key))))
        with shop.aborted_block():
            shop.execute(insert(key))
    assert settled(shop, key) is State.COMPLETED
