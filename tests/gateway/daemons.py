"""nginx with the shipped settings, and any other program that listens on a port."""

import contextlib
import socket

from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port
from tests.support.programs import ROOT, program

DEPLOY = ROOT / "deploy/gateway"


def replaced(text, replacements):
    for old, new in replacements.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


class Listener(Daemon):
    """`arguments` is a function of its port."""

    def __init__(self, name, arguments=None):
        super().__init__(name)
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self._arguments = arguments

    def command(self):
        return self._arguments(self.port)

    def ready(self):
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.port), 1):
            return True
        return False


class Nginx(Listener):
    """Runs a file of deploy/gateway, with only its addresses and the `changes` replaced."""

    def __init__(self, name, changes):
        super().__init__("nginx")
        listen = {"nginx-gateway.conf": "listen 80", "nginx-server.conf": "listen 50051"}[name]
        text = replaced((DEPLOY / name).read_text(), {listen: f"listen {self.address}", **changes})
        # Its workers may run as another user.
        self.directory.chmod(0o755)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {self.directory}/{kind};" for kind in kinds)
        (self.directory / "nginx.conf").write_text(
            f"daemon off; pid nginx.pid; error_log stderr; events {{}}\n"
            f"http {{ log_format tries $upstream_status; access_log tries.log tries; {paths}\n"
            f"{text} }}"
        )

    def command(self):
        return [program("nginx"), "-e", "stderr", "-p", self.directory, "-c", "nginx.conf"]

    def resent(self):
        """How many requests it has sent to more than one upstream."""
        return sum("," in line for line in (self.directory / "tries.log").read_text().splitlines())
