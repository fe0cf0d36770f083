"""Starts the applications' processes, and writes down each signal that a fault sends."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from tests.ledger.journal import Journal
from tests.ledger.timings import RECORD_TIMEOUT
from tests.support.daemon import Daemon
from tests.support.waiting import eventually

SEMEL_COMMAND = [sys.executable, "-m", "tests.ledger.programs.semel_command"]


class Worker(Daemon):
    """A program with no port, which prints `ready`."""

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        super().__init__(name, env)
        self._command = command
        self._log_offset = 0

    def command(self) -> Sequence[str]:
        self._log_offset = self.log_file.stat().st_size
        return self._command

    def ready(self) -> bool:
        with self.log_file.open("rb") as log:
            log.seek(self._log_offset)
            return b"ready\n" in log.read()


class Signals:
    """The checker excuses no death that did not go through here, or through a worker's own note."""

    def __init__(self, journal: Journal) -> None:
        self._note = journal.note
        self._stopping: set[int] = set()

    def kill(self, daemon: Daemon) -> None:
        daemon.freeze()
        pids = _family(daemon)
        self._each("killed", pids)
        daemon.kill()
        self._each("exited", pids)

    def stop(self, daemon: Daemon) -> None:
        self._each("stopping", _family(daemon), RECORD_TIMEOUT)
        daemon.stop()

    def kill_worker(self, pid: int) -> None:
        self._each("killed", [pid])
        self._end(pid, psutil.Process.kill)

    def stop_worker(self, pid: int) -> None:
        self._each("stopping", [pid], RECORD_TIMEOUT)
        self._end(pid, psutil.Process.terminate)

    def expect_exit(self, pid: int) -> None:
        self._stopping.add(pid)

    def note_exits(self) -> None:
        gone = [pid for pid in self._stopping if _is_gone(pid)]
        self._stopping.difference_update(gone)
        self._each("exited", gone)

    def _end(self, pid: int, send: Callable[[psutil.Process], None]) -> None:
        with suppress(psutil.NoSuchProcess):
            send(psutil.Process(pid))
        eventually(lambda: _is_gone(pid), 60, what=f"worker {pid} to end")
        self._each("exited", [pid])

    def _each(self, kind: str, pids: Sequence[int], detail: object = "-") -> None:
        for pid in pids:
            self._note(kind, detail=detail, pid=pid)


def workers_of(daemon: Daemon) -> list[int]:
    """Waits for one, since a master may be replacing its last."""
    return eventually(lambda: _family(daemon)[1:], what=f"a worker of {daemon.name}")


def python_path(root: os.PathLike[str]) -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(root)]))


def _family(daemon: Daemon) -> list[int]:
    children = psutil.Process(daemon.pid).children()
    return [daemon.pid, *(child.pid for child in children if not _is_gone(child.pid))]


def _is_gone(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
