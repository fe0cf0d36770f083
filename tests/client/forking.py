"""Forks a process whose client is idle, busy or waiting. Run by test_fork.py."""

import asyncio
import itertools
import os
import signal
import sys
import threading
import time

import semel

address, scope, state = sys.argv[1:]
blocking, suspending = semel.Client(address), semel.AsyncClient(address)
options = {"key": lambda name: name, "scope": scope, "on_unknown": "hold", "lease": 3}
stop = threading.Event()


@blocking.idempotent("fork", **options)
def work(name: str, pause: float = 0) -> tuple[int, bool]:
    time.sleep(pause)
    return os.getpid(), semel.current().lease_lost


@suspending.idempotent("fork", **options)
async def async_work(name: str) -> tuple[int, bool]:
    return os.getpid(), False


def both(name):
    assert work(name)[0] == asyncio.run(async_work(f"{name} async"))[0] == os.getpid()


def keep_busy(name):
    for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        both(f"{name} {number}")


def keep_waiting():
    blocking.claim("busy", scope=scope, fingerprint="f")
    while not stop.is_set():
        blocking.claim("busy", scope=scope, fingerprint="f", wait=0.2)


def fail(hook):
    threading.__excepthook__(hook)
    os._exit(1)


threading.excepthook = fail
threads = []
if state != "unused":
    both("parent")
if state == "busy":
    threads = [threading.Thread(target=keep_busy, args=[f"thread {n}"]) for n in range(4)]
    threads.append(threading.Thread(target=keep_waiting))
for thread in threads:
    thread.start()

for child in range(20):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        both(f"child {child}")
        if child == 0:
            assert work("renewed", 3.5) == (os.getpid(), False)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0, f"child {child} failed"
    time.sleep(0.01)

stop.set()
for thread in threads:
    thread.join()
assert work("child 19")[0] == pid
both("parent again")
