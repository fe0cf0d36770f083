"""The blocking half of the HTTP middleware, for WSGI and Django."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from semel import Client, Result, SemelError
from semel._middleware.http.request import Request
from semel._middleware.http.rules import Exchange, HttpDoor
from semel._middleware.options import Ending
from semel._middleware.refusals import Problem, Refusal, refusal_for


def read_body(door: HttpDoor, environ: dict[str, Any]) -> bytes:
    """Read a WSGI request's body within the limit, and leave a copy for the app."""
    length = door.declared_length(environ.get("CONTENT_LENGTH"))
    if length is None and not environ.get("wsgi.input_terminated"):
        if "HTTP_TRANSFER_ENCODING" in environ:
            raise Refusal(Problem.LENGTH_REQUIRED, "This server cannot read a chunked body.")
        return b""
    wanted = door.max_body + 1 if length is None else length
    body = bytearray()
    try:
        while len(body) < wanted and (chunk := environ["wsgi.input"].read(wanted - len(body))):
            body += chunk
    except OSError:
        raise Refusal(Problem.BODY_UNREADABLE, "The body ended early.") from None
    door.check_size(len(body))
    if length not in (None, len(body)):
        raise Refusal(Problem.BODY_UNREADABLE, "The body is shorter than its Content-Length.")
    return rewind(environ, bytes(body))


def rewind(environ: dict[str, Any], body: bytes) -> bytes:
    """Give the next reader the whole body."""
    environ["wsgi.input"] = io.BytesIO(body)
    return body


class Run:
    """A claim, which may stay open after the middleware returns while the response streams."""

    def __init__(
        self, client: Client, door: HttpDoor, key: str, options: dict[str, Any], request: Request
    ) -> None:
        self.exchange = Exchange(door, request)
        fingerprint = request.fingerprint(door.ignore_fields)
        self._once = client.once(door.operation, key, fingerprint=fingerprint, **options)
        try:
            self._attempt = self._once.__enter__()
        except SemelError as error:
            raise refusal_for(error, self._once) from None

    def earlier_result(self, reconcile: Callable[[], Ending | None]) -> Result | None:
        """Return the result to replay and close the claim, or None if the app is to run."""
        result = self._attempt.replay
        if result is not None:
            self._once.__exit__(None, None, None)
        elif self._attempt.previous_unknown:
            try:
                found = reconcile()
            except BaseException as error:
                self.end(Ending("unknown", message=f"reconcile raised {type(error).__name__}"))
                raise
            self.end(found)
            return found.result if found else None
        return result

    def body(self, chunk: bytes, *, last: bool) -> None:
        self.end(self.exchange.body(chunk, last=last))

    def stopped(self, error: BaseException | None = None) -> None:
        self.end(self.exchange.stopped(error))

    def end(self, ending: Ending | None) -> None:
        if ending is None:
            return
        try:
            ending.record(self._attempt)
        except BaseException as error:
            self._once.__exit__(type(error), error, error.__traceback__)
            raise
        self._once.__exit__(None, None, None)


class Relay:
    """Passes a response's chunks on, and reads the rest itself if the client leaves."""

    def __init__(self, chunks: Iterable[bytes], run: Run) -> None:
        self._source = chunks
        self._chunks = self._recorded(run)
        self._run = run

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def _recorded(self, run: Run) -> Iterator[bytes]:
        try:
            for chunk in self._source:
                run.body(chunk, last=False)
                yield chunk
            run.body(b"", last=True)
            run.stopped()
        except GeneratorExit:
            raise  # The garbage collector's doing, and no place for a network call.
        except BaseException as error:
            run.stopped(error)
            raise

    def close(self) -> None:
        exchange = self._run.exchange
        try:
            while not exchange.ended and exchange.client_left():
                next(self, None)
        finally:
            self._run.stopped()
            if hasattr(self._source, "close"):
                self._source.close()
