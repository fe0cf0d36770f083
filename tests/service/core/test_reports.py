"""Each decision is counted once, whether or not its caller stays to hear it."""

from collections import Counter

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import Key, batch
from tests.support.waiting import eventually


def test_a_cancelled_batch_counts_what_was_decided_before_and_after(start, database, make_redis):
    server = start(database, make_redis().url)
    finished, running = Key(server.stub), Key(server.stub)
    finished.finish()
    token = running.acquire()
    counts = server.server.recorder.namespaces["default"].decisions
    before = Counter(counts)

    with server.writes_paused():
        server.store.writes.clear()
        request = pb.BatchRequest(operations=[finished.op.claim(), running.op.complete(token)])
        call = server.stub.Batch.future(request)
        eventually(lambda: server.store.writes)
        with server.caller_leaving():
            call.cancel()

    eventually(lambda: counts["COMPLETED"] > before["COMPLETED"])
    batch(server.stub, running.op.lookup())
    assert Counter(counts) - before == {"HIT": 1, "COMPLETED": 1, "LOOKUP": 1}
