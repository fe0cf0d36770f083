"""How fast the recorder sends what an outage has left with it."""

from types import SimpleNamespace

from semel import UnavailableError
from semel._transport import wire
from semel._transport.call import Call
from semel._transport.recorder import Recorder
from semel.v1 import idempotency_pb2 as pb


def test_a_line_goes_out_slowly_in_an_outage_and_whole_once_semel_answers():
    out = []
    recorder = Recorder(SimpleNamespace(start=out.extend), 1, None)

    def end(call, error=None):
        out.remove(call)
        call.error = error
        for then in call.then:
            then()

    for number in range(500):
        claim = Call("claim", pb.ClaimRequest(key=str(number)), wire.read_nothing, 1)
        claim.error = UnavailableError("no answer")
        recorder.withdraw(claim)
        end(out[-1], claim.error)
    assert len(out) == 64
    end(out[0])
    assert len(out) == 499
