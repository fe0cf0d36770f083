"""The plain HTTP port for probes and metrics. It has threads of its own, and answers under load."""

import logging
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

log = logging.getLogger(__name__)

# Gives a status, a content type and a body.
OpsPage = Callable[[], tuple[int, str, bytes]]

PLAIN = "text/plain; charset=utf-8"


def ok() -> tuple[int, str, bytes]:
    """The page of a probe that passes whenever the process runs."""
    return 200, PLAIN, b"ok\n"


class _OpsHttpServer(ThreadingHTTPServer):
    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            log.exception("ops_page_failed")


class OpsServer:
    """Serves `pages` by path on a socket that is already listening, until it is closed."""

    def __init__(self, listener: socket.socket, pages: Mapping[str, OpsPage]) -> None:
        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                self.wfile.write(self._send_head())

            def do_HEAD(self) -> None:
                self._send_head()

            def _send_head(self) -> bytes:
                page = pages.get(self.path.partition("?")[0])
                status, content_type, body = page() if page else (404, PLAIN, b"not found\n")
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                return body

            def log_message(self, format: str, *args: object) -> None:
                """Probes are not worth a line each."""

        host, port = listener.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._http = _OpsHttpServer((host, port), Handler, bind_and_activate=False)
        self._http.socket.close()
        self._http.socket = listener
        threading.Thread(
            target=self._http.serve_forever, args=(0.1,), name="semel-ops", daemon=True
        ).start()

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()
