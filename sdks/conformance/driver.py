"""The runner's end of the line protocol."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sdks.builds import driver_command
from tests.support import janitor
from tests.support.programs import ROOT

CLIENTS = ("python", "typescript", "go", "java")

Message = dict[str, Any]


def command_for(client: str) -> list[str | Path]:
    if client in ("python", "broken"):
        return [sys.executable, "-m", f"sdks.conformance.drivers.{client}"]
    return driver_command(client, "conformance")


class Driver:
    """A process that makes one client do what each line says. The runner and tests talk to it."""

    def __init__(self, command: Sequence[str | Path]) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                name: value for name, value in os.environ.items() if not name.startswith("SEMEL_")
            },
            cwd=ROOT,
            encoding="utf-8",
            start_new_session=True,
        )
        janitor.watch(self._process.pid)
        self._changed = threading.Condition()
        self._events: list[Message] = []
        self._fault = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, message: Message) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `receive` reports it.
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self, call: str, timeout: float) -> Message:
        """The next event of one call."""

        def find() -> Message | None:
            return next((event for event in self._events if event.get("call") == call), None)

        with self._changed:
            self._changed.wait_for(lambda: find() or self._fault, timeout)
            if (event := find()) is None:
                raise AssertionError(self._fault or f"the driver said nothing for {timeout:g} s")
            self._events.remove(event)
            return event

    def unread(self) -> list[Message]:
        with self._changed:
            return list(self._events)

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def stop(self) -> None:
        self._process.kill()
        self._reader.join()
        with suppress(BrokenPipeError), self._process:
            pass

    def _read(self) -> None:
        assert self._process.stdout is not None
        fault = "the driver has exited"
        for line in self._process.stdout:
            try:
                event = dict(json.loads(line))
            except (TypeError, ValueError):
                fault = f"the driver wrote a line that is not a JSON object: {line[:200]!r}"
                break
            with self._changed:
                self._events.append(event)
                self._changed.notify_all()
        with self._changed:
            self._fault = fault
            self._changed.notify_all()
