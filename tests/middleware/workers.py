"""A how-to's code in a worker process of its own, which a test can kill in the middle of a call."""

import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.daemon import Daemon
from tests.support.ports import free_port
from tests.support.programs import ROOT
from tests.support.waiting import eventually


def reach(point):
    """In the worker: stop here for good, if the test has asked for that."""
    with suppress(FileNotFoundError):
        os.rename(f"stop {point}", "stopped")
        threading.Event().wait()


def note_charge():
    with Path("charges").open("a") as charges:
        charges.write("x")
    reach("after the charge")


class Worker(Daemon):
    def __init__(self, app, server, **env):
        super().__init__("worker", {"PYTHONPATH": str(ROOT), **env})
        self.port = free_port()
        self._app, self._server = app, server

    def command(self):
        where = {
            "uvicorn": ["--port", str(self.port)],
            "gunicorn": ["--bind", f"127.0.0.1:{self.port}", "--threads", "4", "--preload"],
        }
        self.env["HOME"] = self.env["XDG_RUNTIME_DIR"] = str(self.directory)
        return [sys.executable, "-m", self._server, *where[self._server], self._app]

    def ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def kill(self):
        super().kill()
        # A gunicorn child holds the port a moment longer, and would pass for the next worker.
        eventually(lambda: not self.ready())

    @property
    def charges(self):
        path = self.directory / "charges"
        return len(path.read_text()) if path.exists() else 0

    def post(self, path, headers, method="POST", **request):
        url = f"http://127.0.0.1:{self.port}{path}"
        options = {"timeout": 60, "trust_env": False, "verify": False}
        return httpx.request(method, url, headers=headers, **options, **request)

    def die_at(self, point, send):
        """Kill the worker once `send` has taken it to `point`, and start another."""
        (self.directory / f"stop {point}").touch()

        def send_and_lose():
            with suppress(httpx.TransportError):
                send()

        sender = threading.Thread(target=send_and_lose)
        sender.start()
        eventually((self.directory / "stopped").exists)
        self.kill()
        sender.join()
        (self.directory / "stopped").unlink()
        self.start()


def settled(send):
    """Retry, as a client would, until the dead worker's lease has run out."""

    def answer():
        response = send()
        return response.headers.get("Idempotency-Problem") != "in-progress" and [response]

    return eventually(answer)[0]
