"""A client's settings and threads, made on first use."""

import copy
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Self

from semel._transport import exits, fork, wire
from semel._transport.endpoint import Endpoint, StrPath, setting
from semel._transport.recorder import Recorder
from semel._transport.renewer import Renewer
from semel._transport.sender import Transport
from semel.errors import InvalidArgumentError, SemelError
from semel.model import Span, Unrecorded


class Session:
    """What a client has once it is first used: its settings, and what sends its calls."""

    def __init__(
        self, transport: Transport, namespace: str, timeout: float, record_timeout: float
    ) -> None:
        self.transport = transport
        self.renewer = Renewer(transport)
        self.recorder = Recorder(transport, timeout, self)
        self.namespace = namespace
        self.timeout = timeout
        self.record_timeout = record_timeout
        fork.register(self)
        exits.watch()

    def pause(self) -> None:
        self.transport.pause(self.timeout)

    def resume(self) -> None:
        self.transport.resume()

    def forked(self) -> None:
        self.transport.forked()
        self.renewer.forked()
        self.recorder.forked()

    def close(self) -> None:
        self.drain()
        self.finish(time.monotonic())

    def drain(self) -> None:
        self.transport.drain(self.timeout)

    def finish(self, since: float) -> None:
        self.recorder.close(since + self.record_timeout)
        with fork.lock:
            self.transport.close(self.timeout)
        self.renewer.close()


class BaseClient:
    """What Client and AsyncClient share."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        namespace: str | None = None,
        token: str | None = None,
        tls: bool | None = None,
        tls_ca: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
        timeout: Span = 10.0,
        record_timeout: Span = 60.0,
    ) -> None:
        """Nothing is read or opened yet. Settings left out come from SEMEL_* on first use.

        `timeout` bounds a call with all its retries, apart from its `wait`. `record_timeout`
        is how long a caller, or an exit, waits for a result to be stored. Storing goes on behind
        for as long as the process lives.
        """
        _refuse_eventlet()
        joined = address if address is None or isinstance(address, str) else ",".join(address)
        self._endpoint: Callable[[], Endpoint] = partial(
            Endpoint.from_environment, joined, token, tls, tls_ca, tls_cert, tls_key
        )
        self._namespace = namespace
        self._timeout = wire.seconds("timeout", timeout)
        self._record_timeout = wire.seconds("record_timeout", record_timeout)
        if not (self._timeout and self._record_timeout):
            raise InvalidArgumentError("timeout and record_timeout must be more than 0")
        self._opened: Session | None = None

    @property
    def namespace(self) -> str:
        return self._session().namespace

    def unrecorded(self) -> Unrecorded:
        """What this process still has to tell Semel, and what it has given up."""
        return Unrecorded() if self._opened is None else self._opened.recorder.unrecorded()

    def _with_token(self, token: str) -> Self:
        """Another client, with the same settings but for that."""
        other = copy.copy(self)
        other._endpoint, other._opened = lambda: replace(self._endpoint(), token=token), None
        return other

    def _session(self) -> Session:
        return self._opened or self._open()

    def _open(self) -> Session:
        _refuse_eventlet()  # A worker may patch after it has loaded the application.
        with fork.lock:
            if self._opened is None:
                namespace = self._namespace or setting("NAMESPACE") or "default"
                if _substitutes:
                    self._opened = _substitutes[-1](namespace)
                else:
                    endpoint = self._endpoint()
                    endpoint.credentials()  # A bad path fails here, in the caller.
                    transport = Transport(endpoint)
                    self._opened = Session(
                        transport, namespace, self._timeout, self._record_timeout
                    )
                _opened_clients.add(self)
            return self._opened

    def _close(self) -> None:
        if self._opened is not None:
            self._opened.close()


def _refuse_eventlet() -> None:
    patcher = sys.modules.get("eventlet.patcher")
    if patcher and patcher.is_monkey_patched("thread"):
        raise SemelError(
            "gRPC does not work under eventlet, so calls would hang and leases would lapse: "
            "use gevent or real threads"
        )


_opened_clients: weakref.WeakSet[BaseClient] = weakref.WeakSet()
_substitutes: list[Callable[[str], Session]] = []


@contextmanager
def redirect(session_for: Callable[[str], Session]) -> Iterator[None]:
    """Makes every client in the process use `session_for(its namespace)`. For test fixtures."""
    _substitutes.append(session_for)
    _forget_sessions()
    try:
        yield
    finally:
        _substitutes.remove(session_for)
        _forget_sessions()


def is_redirected() -> bool:
    """Whether a test fixture has every client in the process."""
    return bool(_substitutes)


def _forget_sessions() -> None:
    with fork.lock:
        for client in _opened_clients:
            client._opened = None
        _opened_clients.clear()
