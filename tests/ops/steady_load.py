"""First calls and retries from a thread, while a test changes the deployment under them."""

import threading
import time
from collections import Counter

import grpc

from semel.v1 import idempotency_pb2 as pb
from tests.ops.helpers import new_key
from tests.support.waiting import eventually


class SteadyLoad:
    """Calls each of `apis` in turn, which a test may replace. An unavailable one is tried again."""

    def __init__(self, *apis):
        self.apis = apis
        self.finished = []
        self.failures = Counter()
        self._calls = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._error = None

    def __enter__(self):
        self._thread.start()
        self.go_on()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()
        assert self._error is None

    def go_on(self):
        """Wait until some more keys have finished, and so no call to an earlier API is left."""
        target = len(self.finished) + 10
        eventually(lambda: self._error or len(self.finished) >= target, timeout=60)
        assert self._error is None

    def _run(self):
        try:
            while not self._stop.wait(0.01):
                key = new_key()
                grant = self._send("claim", key=key, fingerprint="f", attempt_id=key)
                assert (grant.outcome, grant.attempt) == (pb.OUTCOME_ACQUIRED, 1)
                self._send("complete", key=key, token=grant.token, result={"body": key.encode()})
                self.finished.append(key)
                earlier = self.finished[len(self.finished) // 2]
                replay = self._send("claim", key=earlier, fingerprint="f")
                assert replay.result.body == earlier.encode()
        except Exception as error:
            self._error = error

    def _send(self, method, **fields):
        deadline = time.monotonic() + 100
        while True:
            self._calls += 1
            apis = self.apis
            try:
                return getattr(apis[self._calls % len(apis)], method)(**fields)
            except grpc.RpcError as error:
                self.failures[error.details()] += 1
                if error.code() is not grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
