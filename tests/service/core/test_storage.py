"""Damaged rows, locked rows, and processes that die."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psycopg

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.limits import FOREVER
from semel_server.stores.base import Write
from tests.service.core.harness import HOUR, Key, Operations, batch, begin, refused
from tests.support.waiting import eventually


def test_a_corrupt_record_is_an_error_for_its_key_alone(grpc_server, grpc_stub, new_key):
    damaged, sound = new_key("uncached"), new_key("uncached")
    damaged.finish()
    sound.finish()
    version, body = grpc_server.row(damaged)
    body = body.replace(b"charged", b"changed")
    overdue = Write(damaged.id, version, body, 1, False)
    store = grpc_server.engine_of(damaged).link.store
    grpc_server.call(store.write([overdue], version + 1, FOREVER))

    # The reaper must set the row aside: deleting it would free a used key.
    eventually(lambda: (row := grpc_server.row(damaged)) is None or row.version > version + 1)
    with refused("CORRUPT_RECORD") as caught:
        damaged.claim()
    assert caught.value.code == grpc.StatusCode.DATA_LOSS
    replies = batch(grpc_stub, damaged.op.lookup(), sound.op.claim(), Operations().claim())
    assert replies[0].error.reason == "CORRUPT_RECORD"
    assert [r.claim.outcome for r in replies[1:]] == [pb.OUTCOME_REPLAY, pb.OUTCOME_ACQUIRED]
    assert grpc_server.row(damaged).body == body


def test_a_locked_row_holds_up_no_other_key(database, start):
    server = start(database)
    locked, beside = Key(server.stub), Key(server.stub)
    completes = [key.op.complete(key.acquire()) for key in (locked, beside)]
    with psycopg.connect(database) as rival:
        rival.execute("SELECT FROM semel_records WHERE id = %s FOR UPDATE", [locked.id])
        server.store.writes.clear()
        stalled = begin(server.stub, completes[0])
        eventually(lambda: server.store.writes)
        for _ in range(5):
            Key(server.stub).finish()
        stuck, free = batch(server.stub, *completes)
        assert (stuck.error.reason, free.HasField("complete")) == ("STORE_UNAVAILABLE", True)
        assert stalled.code() == grpc.StatusCode.UNAVAILABLE
    assert batch(server.stub, completes[0])[0].HasField("complete")
    assert locked.replay() == beside.replay() == b"charged"


def test_a_store_that_refuses_writes_still_replays(database, start, postgres):
    server = start(database)
    finished, new = Key(server.stub), Key(server.stub)
    finished.finish()
    postgres.sql(
        "ALTER TABLE semel_records ADD CONSTRAINT full_disk CHECK (false) NOT VALID", url=database
    )
    with refused("STORE_UNAVAILABLE"):
        new.claim()
    assert finished.replay() == b"charged"

    postgres.sql("ALTER TABLE semel_records DROP CONSTRAINT full_disk", url=database)
    assert new.claim().attempt == 1


def test_sqlite_keeps_all_that_it_acknowledged_through_sigkill(make_server, stub_for):
    server = make_server()
    stub = stub_for(server)
    running = Key(stub)
    token = running.acquire(lease=HOUR)
    acknowledged = []
    killed = threading.Event()

    def work():
        try:
            while True:
                key = Key(stub)
                key.finish(key.id)
                acknowledged.append(key)
        except grpc.RpcError:
            assert killed.is_set()

    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(work) for _ in range(8)]
        try:
            eventually(lambda: len(acknowledged) >= 200)
        finally:
            killed.set()
            server.kill()
    for worker in workers:
        worker.result()

    stub = stub_for(server.start())
    assert all(key.via(stub).replay() == key.id for key in acknowledged)
    assert running.via(stub).claim().outcome == pb.OUTCOME_IN_PROGRESS
    running.via(stub).complete(token)
