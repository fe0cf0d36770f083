"""Real server processes on one store, and what a caller and an operator see of them."""

import os
import sys
from subprocess import run

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.service.core.harness import Operations, batch, connect
from tests.support import patient
from tests.support.waiting import eventually

# Quick enough to keep the tests short. None of them counts on another server being this quick.
TIMINGS = {"heartbeat": 0.2, "heartbeat_while_down": 0.1, "settling": 1, "clock_step": 60}
LOST, UNAVAILABLE = "STORE_LOST_WRITES", "STORE_UNAVAILABLE"


class Deployment:
    def __init__(self, store, redis, make_server, closing):
        self.store, self.redis = store, redis
        self._make_server, self._closing = make_server, closing

    def serve(self, config="", launcher=None, **timings):
        launcher = launcher or patient.launcher(**TIMINGS | timings)
        process = self._make_server(self.store, self.redis, config=config, launcher=launcher)
        return Server(process, IdempotencyServiceStub(self._closing(connect(process.address))))

    def semel(self, command, *arguments):
        env = {name: value for name, value in os.environ.items() if not name.startswith("SEMEL_")}
        env |= {"SEMEL_STORE": self.store, "SEMEL_REDIS": self.redis or ""}
        words = [sys.executable, "-m", "semel_server", command, *arguments]
        return run(words, env=env, capture_output=True, text=True, timeout=120, check=False)

    def decide(self, choice):
        done = self.semel("recover", choice, "--reason", "checked by hand", "--operator", "ops")
        assert done.returncode == 0, done.stderr


class Server:
    def __init__(self, process, stub):
        self.process, self.stub = process, stub

    def send(self, operation):
        return batch(self.stub, operation)[0]

    def claim(self, key, namespace="", **fields):
        """What a Claim comes to: a replay's body, the outcome's name, or the error's reason."""
        reply = self.send(Operations(namespace, key=key).claim(**fields))
        if reply.HasField("error"):
            return reply.error.reason
        if reply.claim.outcome == pb.OUTCOME_REPLAY:
            return reply.claim.result.body
        return pb.Outcome.Name(reply.claim.outcome).removeprefix("OUTCOME_")

    def start(self, key, namespace="", **fields):
        """The token of a grant, once there is one."""
        claim = Operations(namespace, key=key).claim(attempt_id=f"attempt at {key:16}", **fields)
        return eventually(lambda: self.send(claim).claim.token, what=f"a grant of {key}")

    def complete(self, key, token, body=b"done", namespace=""):
        complete = Operations(namespace, key=key).complete(token, body)
        eventually(lambda: self.send(complete).HasField("complete"), what=f"{key} to complete")

    def finish(self, key, body=b"done", namespace=""):
        self.complete(key, self.start(key, namespace), body, namespace)

    def await_stop(self, *keys):
        """Claims the keys until each is refused for the loss. None may be granted meanwhile."""

        def stopped():
            answers = {self.claim(key) for key in keys}
            assert answers <= {LOST, UNAVAILABLE}
            return answers == {LOST}

        eventually(stopped, what="the server to stop granting")

    def gauge(self, name):
        lines = self.process.get("/metrics")[1].splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))

    def assert_no_alarm(self):
        assert not self.process.events("store_lost_writes")


def await_witness(redis):
    """Wait until the witness has been told twice more, and so knows all that came before."""
    seen = set()

    def moved_on():
        keys = sorted(redis.client.keys("semel:witness:{*"))
        seen.add(tuple(redis.client.mget(keys)))
        return len(seen) > 2

    eventually(moved_on)
