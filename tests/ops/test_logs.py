"""The log never holds the server up."""

import json
import logging
import os
import shlex
import sys

import pytest

from semel_server.telemetry import logs
from tests.ops.helpers import metric
from tests.support.server import SemelServer
from tests.support.waiting import eventually


@pytest.mark.parametrize("blocking", [True, False])
def test_a_full_pipe_costs_counted_lines_and_no_broken_ones(monkeypatch, blocking):
    monkeypatch.setattr(logs, "MAX_LINES", 100)
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    writer = logs.LogWriter(writing, logging.INFO)
    for number in range(1000):
        writer.put({"number": number, "padding": "x" * 10_000})
    # Kept are a full queue, one batch that the writer has taken, and what fits in the pipe.
    assert writer.dropped > 600
    with open(reading) as pipe:
        numbers = [json.loads(pipe.readline())["number"] for _ in range(1000 - writer.dropped)]
        writer.close()
        os.close(writing)
        assert pipe.read() == ""
    assert numbers == sorted(numbers)


def test_lines_for_a_closed_pipe_are_counted():
    reading, writing = os.pipe()
    os.close(reading)
    writer = logs.LogWriter(writing, logging.INFO)
    writer.put({"event": "lost"})
    writer.close()
    os.close(writing)
    assert writer.dropped == 1


class Unheard(SemelServer):
    def ready(self):
        try:
            return self.get("/readyz")[0] == 200
        except OSError:
            return False


def test_a_server_whose_log_nobody_reads_serves_and_stops(tmp_path, closing, connect):
    fifo = tmp_path / "log"
    os.mkfifo(fifo)
    small = "import semel_server.telemetry.logs as l, semel_server.__main__ as m;"
    small += "l.MAX_LINES = 500; m.main()"
    shell = ["sh", "-c", f'exec "$@" 2<>{shlex.quote(str(fifo))}', "sh"]
    server = closing(Unheard(launcher=[*shell, sys.executable, "-c", small]))
    api = connect(server)
    api.finish_many([f"k{number}" for number in range(3000)])
    eventually(lambda: metric(server.ops_address, "semel_log_lines_dropped_total"))
    api.finish("one more")
    assert server.stop() == 0
