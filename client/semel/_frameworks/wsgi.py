"""Adapts WSGI's requests and responses to `HttpGuard`.

Django's middleware also uses the body reader and the relay.
"""

import io
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from http.client import responses
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from semel._middleware.http.guard import HttpGuard, HttpRun
from semel._middleware.http.request import Request
from semel._middleware.http.response import Headers, Response
from semel._middleware.http.rules import HttpRules
from semel._middleware.refusals import Problem, Refusal
from semel._transport.sync_async import finish


def request_of(environ: WSGIEnvironment, method: str, path: str, native: object) -> Request:
    def header(name: str) -> str | None:
        variable = name.upper().replace("-", "_")
        if variable in ("CONTENT_TYPE", "CONTENT_LENGTH"):
            return environ.get(variable) or None
        return environ.get(f"HTTP_{variable}")

    def header_names(prefix: str) -> list[str]:
        start = "HTTP_" + prefix.upper().replace("-", "_")
        found = [variable for variable in environ if variable.startswith(start)]
        return [variable.removeprefix("HTTP_").lower().replace("_", "-") for variable in found]

    return Request(method, path, environ.get("QUERY_STRING", ""), header, header_names, native)


class WsgiIncoming:
    """A WSGI request, for `HttpGuard.admit`."""

    _body: bytes | None = None

    def __init__(self, environ: WSGIEnvironment) -> None:
        self.notes: MutableMapping[str, Any] = environ
        path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        self.request = request_of(environ, environ["REQUEST_METHOD"], path, environ)

    async def read_body(self, rules: HttpRules) -> bytes:
        environ = self.notes
        length = rules.declared_length(environ.get("CONTENT_LENGTH"))
        if length is None and not environ.get("wsgi.input_terminated"):
            if "HTTP_TRANSFER_ENCODING" in environ:
                raise Refusal(Problem.LENGTH_REQUIRED, "This server cannot read a chunked body.")
            return b""
        wanted = rules.max_body + 1 if length is None else length
        stream, body = environ["wsgi.input"], bytearray()
        try:
            while len(body) < wanted and (chunk := stream.read(wanted - len(body))):
                body += chunk
        except OSError:
            raise Refusal(Problem.BODY_UNREADABLE, "The body ended early.") from None
        finally:
            environ["wsgi.input"] = io.BufferedReader(_PartlyReadBody(body, stream))
        rules.check_size(len(body))
        if length not in (None, len(body)):
            raise Refusal(Problem.BODY_UNREADABLE, "The body is shorter than its Content-Length.")
        self._body = bytes(body)
        self.rewind()
        return self._body

    def rewind(self) -> None:
        if self._body is not None:
            self.notes["wsgi.input"] = io.BytesIO(self._body)

    async def account(self, guard: HttpGuard) -> object:
        return await guard.call(guard.rules.caller, self.notes)


class _PartlyReadBody(io.RawIOBase):
    """Rejoins the part of a body that was read with the rest of its stream.

    The app reads it when `enforce=False` lets a refused request through.
    """

    def __init__(self, start: bytearray, rest: Any) -> None:
        self._start = io.BytesIO(start)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def send_response(response: Response, start_response: StartResponse) -> list[bytes]:
    phrase = responses.get(response.status, "Unknown")
    start_response(f"{response.status} {phrase}", response.headers)
    return [response.body]


def recording(
    start_response: StartResponse, run: HttpRun, environ: WSGIEnvironment
) -> StartResponse:
    """Return a `start_response` that shows the run what the app starts and writes."""

    def start(status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], None]:
        own_headers = list(headers)  # Outer middleware may add to the list in place.
        write = start_response(status, headers, exc_info)
        code = int(status[:3])
        run.start(code, own_headers)
        # Flask's request is still in the environ, with the error of its router if there was one.
        refused = getattr(environ.get("werkzeug.request"), "routing_exception", None)
        run.handler_ran = getattr(refused, "code", None) != code

        def record_and_write(chunk: bytes) -> None:
            run.add(chunk)
            try:
                write(chunk)
            except OSError:
                if not run.grace.client_left():
                    raise

        return record_and_write

    return start


class WsgiRelay:
    """Records a response's chunks as it passes them on, and reads the rest if the client leaves."""

    def __init__(self, chunks: Iterable[bytes], run: HttpRun) -> None:
        self._source = chunks
        self._chunks = self._recorded(run)
        self._run = run

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def _recorded(self, run: HttpRun) -> Iterator[bytes]:
        last = None
        try:
            chunks = iter(self._source)
            for chunk in chunks:
                if run.add(chunk):
                    last = chunk
                    break
                yield chunk
            # A generator may commit after its last chunk, so it is first run to its end.
            surplus = next(filter(None, chunks), None) if last is not None else None
            run.add(b"", last=True)
            finish(run.close())
        except GeneratorExit:
            raise  # The garbage collector closed this, and must not make a network call.
        except BaseException as error:
            finish(run.close(error))
            raise
        if last is not None:
            yield last
        if surplus is not None:
            yield surplus
            yield from chunks

    def close(self) -> None:
        run = self._run
        try:
            while not run.ended and run.grace.client_left():
                next(self, None)
        finally:
            finish(run.close())
            if hasattr(self._source, "close"):
                self._source.close()


def within(work: AbstractContextManager[object], chunks: Iterable[bytes]) -> Iterable[bytes]:
    """Let the generator of a response to a request with no key call `semel.current()`."""
    # A server recognises a list by its length, and its own wrapper of a file by its class.
    if isinstance(chunks, list | tuple) or type(chunks).__name__.endswith("FileWrapper"):
        return chunks
    return _ChunksWithinWork(chunks, work)


class _ChunksWithinWork:
    """Iterates over a response's chunks with `work` active while each is produced."""

    def __init__(self, chunks: Iterable[bytes], work: AbstractContextManager[object]) -> None:
        self._source = chunks
        self._work = work

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._source)
        while True:
            with self._work:
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        if hasattr(self._source, "close"):
            self._source.close()
