"""How many of a loop's calls leave before the end of its turn."""

import math
import time

import pytest

from semel._transport import wire
from semel._transport.call import Call
from semel._transport.endpoint import Endpoint
from semel._transport.scheduler import Scheduler
from semel.v1 import idempotency_pb2 as pb

GRANT = {"outcome": pb.OUTCOME_ACQUIRED}
REPLAY = {"outcome": pb.OUTCOME_REPLAY, "result": {}}


def send(scheduler, count):
    for number in range(count):
        request = wire.claim_request("default", "", str(number), "retry", None, fingerprint="f")
        scheduler.add(Call("claim", request, wire.read_nothing, 60), time.monotonic())
    scheduler.send(time.monotonic())


@pytest.mark.parametrize(
    ("sent", "answered", "claim", "enough"),
    [
        (1, 1, GRANT, 1),
        (2, 1, GRANT, math.inf),
        (64, 64, GRANT, 32),
        (64, 64, REPLAY, 32),
        (32, 32, REPLAY, math.inf),
        (128, 64, REPLAY, math.inf),
    ],
)
def test_calls_go_ahead_only_to_an_idle_server(sent, answered, claim, enough):
    scheduler = Scheduler(Endpoint("127.0.0.1:1"))  # Nothing connects: it only decides.
    send(scheduler, sent)
    ((stream, _),) = scheduler.to_write
    stream.writing = False
    replies = [
        {"id": number, "reply": {"claim": claim}} for number in list(stream.calls)[:answered]
    ]
    scheduler.received(stream, pb.StreamResponse(replies=replies), time.monotonic())
    assert (len(scheduler.finished), scheduler.enough_to_send) == (answered, enough)

    send(scheduler, 1)
    assert scheduler.enough_to_send == math.inf
