"""Under gevent the client's threads are greenlets, which a blocking gRPC call would stop."""

import subprocess
import sys

PROGRAM = """
from gevent import monkey
monkey.patch_all()

import sys, time, gevent, semel

client, runs = semel.Client(sys.argv[1]), []

@client.idempotent("charge", key=str, scope="", on_unknown="retry", wait=30)
def charge(key):
    runs.append(key)
    for _ in range(500):
        time.sleep(0.001)
    return len(runs)

print([call.get() for call in [gevent.spawn(charge, sys.argv[2]) for _ in range(30)]] == [1] * 30)
"""


def test_duplicates_that_wait_do_not_stop_the_owner(service, key):
    command = [sys.executable, "-c", PROGRAM, service.address, key]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr, done.returncode) == ("True\n", "", 0)
