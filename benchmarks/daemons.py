"""The processes that tests/support does not already know."""

import json
import socket
import sys
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from benchmarks import peers
from benchmarks.rows import PEERS
from tests.support import release
from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port
from tests.support.programs import ROOT
from tests.support.waiting import eventually

_ALONE = ["env", "-i", *(f"{name}={value}" for name, value in peers.ENVIRONMENT.items())]


def python(module: str, system: str) -> list[str | Path]:
    """The command that runs a module for a system, with no settings from the environment."""
    path = [f"PYTHONPATH={release.SECOND.import_path()}:{ROOT}"] if system == "release" else []
    return [*_ALONE, *path, peers.PYTHON if system in PEERS else sys.executable, "-m", module]


class Script(Daemon):
    """A module of benchmarks.servers."""

    def __init__(self, name: str, *arguments: str, system: str = "semel") -> None:
        super().__init__(name)
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self._command = [
            *python(f"benchmarks.servers.{name}", system),
            str(self.port),
            *arguments,
        ]

    def command(self) -> list[str | Path]:
        return self._command

    def ready(self) -> bool:
        with suppress(OSError), socket.create_connection((HOST, self.port), 1):
            return True
        return False


class Restate(Daemon):
    """One node with its default storage settings, on loopback and without telemetry."""

    def __init__(self) -> None:
        super().__init__("restate")
        self.address, self._admin, node = (f"{HOST}:{free_port()}" for _ in range(3))
        self._config = self.directory / "restate.toml"
        self._config.write_text(
            f"""
            disable-telemetry = true
            listen-mode = "tcp"
            bind-ip = "{HOST}"
            bind-address = "{node}"
            advertised-host = "{HOST}"
            advertised-address = "http://{node}/"
            log-filter = "warn"

            [admin]
            bind-address = "{self._admin}"
            advertised-address = "http://{self._admin}/"
            disable-web-ui = true

            [ingress]
            bind-address = "{self.address}"
            advertised-address = "http://{self.address}/"
            """
        )

    def command(self) -> list[str | Path]:
        return [*_ALONE, peers.RESTATE, "--no-logo", "--config-file", self._config]

    def ready(self) -> bool:
        return _answers(self._admin, "GET", "/health")

    def register(self, service: str) -> None:
        """Make a service known, and wait until calls to it get through on every partition."""
        deployment = json.dumps({"uri": f"http://{service}"})
        eventually(
            lambda: _answers(self._admin, "POST", "/deployments", deployment),
            what="Restate to accept the service",
        )
        eventually(
            lambda: all(_answers(self.address, "POST", "/Payments/runs") for _ in range(200)),
            what="Restate to reach the service",
        )


def _answers(address: str, method: str, path: str, body: str | None = None) -> bool:
    connection = HTTPConnection(address, timeout=10)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"} if body else {})
        return connection.getresponse().status < 300
    except OSError:
        return False
    finally:
        connection.close()
