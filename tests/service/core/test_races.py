"""Many callers on one key."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import HOUR, Key, Operations, Refused, attempt_id, begin, send
from tests.support.waiting import eventually


def answer(stub, operation, call):
    """A call's answer. A machine too busy to commit in time says UNAVAILABLE, so resend."""
    if call.code() == grpc.StatusCode.UNAVAILABLE:
        return eventually(lambda: send(stub, operation), ignoring=Refused)
    return call.result()


def crowd(stubs, key, size):
    claims = [
        (stubs[n % len(stubs)], key.claim(lease=HOUR, attempt_id=attempt_id())) for n in range(size)
    ]
    calls = [begin(*claim) for claim in claims]
    return [answer(*claim, call) for claim, call in zip(claims, calls, strict=True)]


def outcomes(answers):
    return Counter(answer.outcome for answer in answers)


def test_fifty_claims_on_two_servers_give_one_grant_and_no_error(grpc_stub, storage, start):
    stubs, key = [grpc_stub, start(**storage).stub], Operations()
    calls = [begin(stubs[n % 2], key.claim()) for n in range(50)]
    answers = [call.result() for call in calls]
    assert outcomes(answers) == {pb.OUTCOME_ACQUIRED: 1, pb.OUTCOME_IN_PROGRESS: 49}


def test_a_crowd_on_a_lapsed_lease_gives_one_takeover(key, grpc_server, storage, start):
    other = start(**storage)
    other.advance(grpc_server.store.ahead / 1e6)
    key.acquire()
    for server in (grpc_server, other):
        server.advance(31)
    answers = crowd([grpc_server.stub, other.stub], key.op, 50)
    assert outcomes(answers) == {pb.OUTCOME_ACQUIRED: 1, pb.OUTCOME_IN_PROGRESS: 49}
    assert key.lookup().attempt == 2


def test_replays_never_get_in_each_others_way(key):
    key.finish()
    with ThreadPoolExecutor(8) as pool:
        assert Counter(pool.map(lambda _: key.replay(), range(400))) == {b"charged": 400}


@pytest.mark.parametrize("slower", ["complete", "takeover"])
def test_a_complete_and_a_takeover_are_never_both_accepted(own_storage, start, slower):
    """Both are decided on the same version of the record, and then commit in a set order."""
    owners, rivals = start(**own_storage), start(**own_storage)
    key = Key(owners.stub)
    token = key.acquire()
    for server in (owners, rivals):
        server.advance(31)
    sides = {"complete": (owners, key.op.complete(token)), "takeover": (rivals, key.op.claim())}
    server, operation = sides.pop(slower)
    ((quick_server, quick_operation),) = sides.values()

    server.store.writes.clear()
    with server.writes_paused():
        slow = begin(server.stub, operation)
        eventually(lambda: server.store.writes)
        if slower == "takeover":
            # Its first write only guessed that the key was new. Let that one through.
            server.run(lambda: (server.store.gate.set(), server.store.gate.clear()))
            eventually(lambda: len(server.store.writes) == 2)
        quick = send(quick_server.stub, quick_operation)

    if slower == "takeover":
        assert slow.result().result.body == b"charged"
    else:
        assert Refused.of_rpc(slow.exception()).reason == "LEASE_LOST"
        key.complete(quick.token, b"second")
        assert key.replay() == b"second"


def test_two_hundred_claims_over_two_processes_give_one_grant_each_round(
    database, make_redis, make_server, stub_for
):
    redis = make_redis()
    stubs = [stub_for(make_server(database, redis.url)) for _ in range(2)]
    over = threading.Event()

    def flush_at_random():
        pauses = random.Random(1)
        while not over.is_set():
            time.sleep(pauses.uniform(0, 0.05))
            redis.flush()

    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(flush_at_random)
        try:
            for number in range(50):
                key, body = Operations(), b"%d" % number
                answers = crowd(stubs, key, 200)
                assert outcomes(answers) == {pb.OUTCOME_ACQUIRED: 1, pb.OUTCOME_IN_PROGRESS: 199}
                complete = key.complete(max(grant.token for grant in answers), body)
                answer(stubs[0], complete, begin(stubs[0], complete))
                assert {late.result.body for late in crowd(stubs, key, 20)} == {body}
        finally:
            over.set()
    flushing.result()
