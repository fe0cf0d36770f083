"""The decisions of the HTTP middleware, free of I/O and of any framework."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from semel import Result
from semel._attempt.reconciled import Reconciled
from semel._middleware.http.request import Request, parse_key
from semel._middleware.http.response import Recorder
from semel._middleware.options import Door, DoorOptions, Ending, Grace, Verdict, finding
from semel._middleware.refusals import Problem, Refusal, is_unsettled
from semel._transport import wire


class HttpOptions(DoorOptions, total=False):
    methods: Collection[str]
    when: Callable[[Any], bool] | None
    classify: Callable[[int], Verdict | None] | None
    max_body: int


@dataclass(frozen=True, kw_only=True)
class HttpDoor(Door):
    operation: str = "http"
    methods: Collection[str] = ("POST", "PATCH")
    when: Callable[[Any], bool] | None = None
    classify: Callable[[int], Verdict | None] | None = None
    max_body: int = 1024 * 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        # A slip here must not leave every request unprotected.
        methods = [self.methods] if isinstance(self.methods, str) else self.methods
        object.__setattr__(self, "methods", {method.upper() for method in methods})

    def covers(self, method: str, header: str | None, request: object) -> bool:
        return (
            method.upper() in self.methods
            and (header is not None or self.required)
            and (self.when is None or self.when(request))
        )

    def key(self, header: str | None) -> str:
        if header is None:
            raise Refusal(Problem.KEY_MISSING, "Send an Idempotency-Key header, such as a UUID.")
        return parse_key(header)

    def declared_length(self, header: str | None) -> int | None:
        """Check a Content-Length, so that a large body is refused before any of it is read."""
        if not header:
            return None
        if not header.strip().isdecimal() or len(header) > 100:
            raise Refusal(Problem.BODY_UNREADABLE, "Content-Length is not a number of bytes.")
        self.check_size(int(header))
        return int(header)

    def check_size(self, size: int) -> None:
        if size > self.max_body:
            raise Refusal(
                Problem.BODY_TOO_LARGE,
                f"A request with an Idempotency-Key may have {self.max_body:,} bytes at most.",
            )

    def ending(self, request: Request, result: Result, message: str) -> Ending:
        verdict = self.classify(result.code) if self.classify else None
        if verdict is None:
            verdict = _default_verdict(request, result)
        return Ending.of(verdict, result, failed=result.code >= 400, message=message)


def _default_verdict(request: Request, result: Result) -> Verdict:
    status = result.code
    if status >= 500 or (status == 409 and is_unsettled(result.body.decode("latin-1"))):
        return "unknown"
    if status in (401, 403, 429):
        return "retryable"
    # Routers send these to add or drop a slash. A stored one would answer the request it asks for.
    if status in (307, 308) and any(
        name.lower() == "location" and request.is_at(value) for name, value in result.headers
    ):
        return "retryable"
    return "store"


def reconciled(value: Result | Reconciled) -> Ending | None:
    """Return the ending that `reconcile` found, or None if the app is to run."""
    result = finding(value)
    if result is None:
        return None
    # Raises for what cannot be sent, which `complete` would store as an empty success.
    wire.result_message(wire.within_limits(result))
    failed = result.failed or result.code >= 400
    return Ending.of("store", result, failed=failed, message="reconciled")


class Exchange(Grace):
    """Follows one run of the app, and gives its ending once."""

    def __init__(self, http: HttpDoor, request: Request) -> None:
        self.ended = False
        self._door = http
        self._request = request
        self._recorder: Recorder | None = None

    def start(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self._recorder = Recorder(status, headers)

    def body(self, chunk: bytes, *, last: bool) -> Ending | None:
        """Take a chunk. An ending must be recorded before that chunk is sent."""
        if self.ended or self._recorder is None:
            return None
        has_promised_length = self._recorder.add(chunk)
        if not (has_promised_length or last):
            return None
        result = self._recorder.result()
        # An app that was told of the disconnect may end its stream early and cleanly.
        if result is None or (self.over and not has_promised_length):
            return self.stopped(None)
        ending = self._door.ending(self._request, result, f"HTTP {result.code}")
        self.ended = True
        return ending

    def stopped(self, error: BaseException | None) -> Ending | None:
        """The app is done, or has raised. There is an ending only if its response was not whole."""
        if self.ended:
            return None
        self.ended = True
        if error is None:
            return Ending("unknown", message="the response was not whole")
        message = f"the app raised {type(error).__name__}"
        if self._recorder is None and isinstance(error, Exception):
            # Flask and Django turn this into a 500 before the middleware sees it.
            try:
                return self._door.ending(self._request, Result(code=500, omitted=True), message)
            except Exception as broken:
                error.add_note(f"classify(500) also failed: {broken!r}")
        return Ending("unknown", message=message)
