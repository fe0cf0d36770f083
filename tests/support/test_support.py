"""A fault that does not happen would let every test of it pass, so the faults are tested too."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.support.programs import ROOT
from tests.support.waiting import eventually


def test_postgres_keeps_commits_through_a_crash_and_a_failover(make_postgres, closing):
    primary = make_postgres()
    url = primary.create_database()
    primary.sql("CREATE TABLE t AS SELECT 1 AS n", url=url)
    primary.crash()
    primary.start()
    assert "automatic recovery" in primary.log()

    standby = closing(primary.standby())
    before = primary.statement_count(url)
    primary.sql("INSERT INTO t VALUES (2)", url=url)
    assert primary.statement_count(url) == before + 1

    primary.crash()
    standby.promote()
    standby.sql("INSERT INTO t VALUES (3)", url=url)
    assert standby.sql("SELECT sum(n) FROM t", url=url) == [(6,)]


def test_freezing_postgres_freezes_its_open_connections(make_postgres):
    server = make_postgres()
    with psycopg.connect(server.url()) as connection:
        backend = psutil.Process(connection.info.backend_pid)
        server.freeze()
        assert backend.status() == psutil.STATUS_STOPPED
        server.thaw()
        assert connection.execute("SELECT 1").fetchone() == (1,)


def test_a_redis_replica_outlives_its_master(make_redis, closing):
    master = make_redis()
    master.client.set("k", "v")
    replica = closing(master.replica())
    master.stop()
    replica.promote()
    assert master.start().client.get("k") is None
    assert replica.client.get("k") == b"v"
    assert replica.client.set("k", "w")


@pytest.fixture
def link(make_proxy, closing):
    """A proxy, a caller's socket and the target's end of the same connection."""
    listener = closing(socket.create_server(("127.0.0.1", 0)))
    proxy = make_proxy(f"127.0.0.1:{listener.getsockname()[1]}")
    caller = closing(socket.create_connection(("127.0.0.1", proxy.port), timeout=30))
    return proxy, caller, closing(listener.accept()[0])


def test_a_dropped_reply_follows_a_delivered_request(link):
    proxy, caller, target = link
    proxy.drop_replies()
    caller.sendall(b"ask")
    assert target.recv(9) == b"ask"
    target.sendall(b"answer")
    eventually(lambda: proxy.dropped_bytes == 6)
    proxy.heal()
    assert caller.recv(9) == b""


def test_stalled_bytes_arrive_after_healing(link):
    proxy, caller, target = link
    proxy.stall()
    caller.sendall(b"ask")
    target.settimeout(0.2)
    with pytest.raises(TimeoutError):
        target.recv(9)
    proxy.heal()
    target.settimeout(30)
    assert target.recv(9) == b"ask"


def test_a_delay_then_a_cut(link):
    proxy, caller, target = link
    proxy.delay(replies=0.2)
    began = time.monotonic()
    target.sendall(b"late")
    assert caller.recv(9) == b"late"
    assert time.monotonic() - began >= 0.2
    proxy.cut()
    assert caller.recv(9) == b""


def test_a_killed_run_leaves_nothing_behind():
    script = (
        "from tests.support.redis import Redis\n"
        "server = Redis().start(); server.freeze()\n"
        "print(server.pid, server.directory, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, text=True, **pipes) as run:
        pid, directory = run.stdout.readline().rstrip().split(" ", 1)
        server = psutil.Process(int(pid))
        run.kill()
    eventually(lambda: not Path(directory).exists())
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
