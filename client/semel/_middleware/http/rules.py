"""HTTP's options and decisions, free of I/O and of any framework."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from semel._attempt.ending import Ending
from semel._middleware.endings import Verdict, judge, stored
from semel._middleware.headers import header_names
from semel._middleware.http import codings
from semel._middleware.http.fingerprints import COMPARED_HEADERS, KEY_ONLY, fingerprints
from semel._middleware.http.request import Request, parse_key
from semel._middleware.http.response import Headers
from semel._middleware.http.statuses import default_verdict
from semel._middleware.options import GuardOptions, Rules, check_flag
from semel._middleware.refusals import Problem, Refusal
from semel._values.fingerprints import Fingerprints
from semel._values.keys import key_text
from semel.fingerprint import parse_pointers
from semel.limits import KEY_CHARACTERS
from semel.model import Result

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
# The others are idempotent by definition, so their clients have no reason to send a key.
_NEED_A_KEY = frozenset({"POST", "PATCH"})
_STANDARD_HEADER = "Idempotency-Key"


class HttpOptions(GuardOptions, total=False):
    """The keywords of every HTTP middleware and adapter."""

    methods: Collection[str]
    when: Callable[[Any], bool] | None
    classify: Callable[[int], Verdict | None] | None
    max_body: int
    ignore_headers: Collection[str]
    key_header: str
    key: str | Callable[[Any, bytes], object] | None
    key_only: bool
    challenge: str | None


@dataclass(kw_only=True)
class HttpRules(Rules):
    """Decides which requests are protected, what identifies each, and what an answer means."""

    methods: Collection[str] | None = None
    max_body: int = 1024 * 1024
    ignore_headers: Collection[str] = ()
    key_header: str = _STANDARD_HEADER
    key: str | Callable[[Any, bytes], object] | None = None
    key_only: bool = False
    challenge: str | None = None

    is_decorator: bool = False
    """It protects one route, and runs after that route's authentication."""

    is_http = True
    key_in_body: Callable[[Any, bytes], object] | None = field(init=False)
    _compared_headers: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.methods is not None:
            self.methods = _method_names(self.methods)
        if type(self.max_body) is not int or self.max_body < 0:
            raise ValueError(f"max_body must be a number of bytes, not {self.max_body!r}")
        challenge = self.challenge
        if challenge is not None and not (
            isinstance(challenge, str) and challenge.isascii() and challenge.isprintable()
        ):
            raise ValueError('challenge must be a WWW-Authenticate value, such as "Bearer"')
        self._check_key_options()
        self._check_comparison()

    def _check_key_options(self) -> None:
        header_names("key_header", [self.key_header])
        if self.key is not None and self.key_header != _STANDARD_HEADER:
            raise TypeError("give key or key_header, not both")
        self.key_in_body = _member(self.key) if isinstance(self.key, str) else self.key
        if self.key is not None and not callable(self.key_in_body):
            raise TypeError("key must be a JSON Pointer, or a function of the request and its body")

    def _check_comparison(self) -> None:
        check_flag("key_only", self.key_only)
        if self.key_only and (self.compare_headers or self.ignore_headers or self.ignore_fields):
            raise TypeError(
                "key_only compares nothing, so it takes no compare_headers, ignore_headers or "
                "ignore_fields"
            )
        if self.key_only and not self.is_decorator:
            self._check_against_forgery()
        compared = COMPARED_HEADERS | header_names("compare_headers", self.compare_headers)
        ignored = header_names("ignore_headers", self.ignore_headers)
        if stray := sorted(ignored - compared):
            raise ValueError(
                f"ignore_headers names {stray[0]}, which is not among those that are compared: "
                + ", ".join(sorted(compared))
            )
        self._compared_headers = compared - ignored
        self.compared = "method, path, query and body"
        if self._compared_headers:
            self.compared += ", and these headers: " + ", ".join(sorted(self._compared_headers))

    def _check_against_forgery(self) -> None:
        """Middleware takes a delivery's key before the handler has checked its signature."""
        if self.on_unknown == "hold":
            raise TypeError(
                'key_only cannot be combined with on_unknown="hold" here: a forged delivery that '
                'made the handler fail would hold the real one\'s key. Give on_unknown="retry", or '
                "use the FastAPI or DRF decorator, which runs after the signature is checked."
            )
        if self.when is None:
            raise TypeError(
                "key_only needs when=, to name the webhook's path. Or else any other route's 2xx "
                "could take an event's key, and be replayed in its place."
            )

    def covers(self, request: Request) -> bool:
        """Whether the request is Semel's to look at. `when` is asked only if it may have a key."""
        method = request.method.upper()
        listed = method not in _SAFE_METHODS if self.methods is None else method in self.methods
        if not listed or self.when is None or not self.looks_for_key(request):
            return listed
        return bool(self.when(request.native))

    def looks_for_key(self, request: Request) -> bool:
        """False if a request plainly has no key, and needs none."""
        return (
            bool(self.key or self.required) or request.header(self.key_header.lower()) is not None
        )

    def header_key(self, request: Request) -> str | None:
        value = request.header(self.key_header.lower())
        return self.no_key(request) if value is None else parse_key(value, self.key_header)

    def body_key(self, request: Request, found: object) -> str | None:
        """Check what `key=` found."""
        if found is None:
            return self.no_key(request)
        try:
            key = key_text("key", found)
        except ValueError:
            key = ""
        if not key.strip() or len(key) > KEY_CHARACTERS or not key.isprintable():
            raise Refusal(
                Problem.KEY_MALFORMED,
                f"The body's key must be a whole number, or 1 to {KEY_CHARACTERS} printable "
                "characters.",
            )
        return key

    def no_key(self, request: Request) -> str | None:
        if self.required and (self.methods is not None or request.method.upper() in _NEED_A_KEY):
            advice = f"Send the {self.key_header} header, with a value such as a UUID."
            raise Refusal(Problem.KEY_MISSING, "The body has no key." if self.key else advice)
        return None

    def challenge_for(self, request: Request) -> str:
        """Return a 401's WWW-Authenticate. Some clients send credentials only after one."""
        if self.challenge:
            return self.challenge
        # A browser would answer Basic with its own login box.
        return "Bearer" if request.header("origin") else 'Basic realm="api", Bearer'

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
            raise self._too_large()

    def _too_large(self) -> Refusal:
        return Refusal(
            Problem.BODY_TOO_LARGE,
            f"A request with an idempotency key may have {self.max_body:,} bytes at most, "
            "both as sent and decompressed.",
        )

    def content(self, request: Request, body: bytes) -> bytes | None:
        """Return the body with its encoding undone, or None if that is for the app to judge."""
        if not (encoding := request.header("content-encoding")):
            return body
        try:
            return codings.decode(body, encoding, self.max_body)
        except codings.TooLarge:
            raise self._too_large() from None
        except codings.Undecodable:
            return None

    def fingerprints(self, request: Request, body: bytes, content: bytes | None) -> Fingerprints:
        if self.key_only:
            return KEY_ONLY
        return fingerprints(request, body, content, self._compared_headers, self.ignore_fields)

    def ending(
        self,
        request: Request,
        result: Result,
        headers: Headers,
        *,
        message: str,
        declared: Verdict | None,
        handler_ran: bool,
        may_have_acted: bool,
    ) -> Ending:
        """`headers` are all that the app sent, where the result has only those that are stored."""
        status = result.code
        by_status = default_verdict(request, status, headers, result.body)
        if self.key_only and by_status == "store" and not 200 <= status <= 299:
            by_status = "retryable"  # Or a forged request's 400 would take the real one's key.
        return judge(
            result,
            failed=status >= 400,
            message=message,
            declared=declared or (self.classify(status) if self.classify else None),
            by_status=by_status,
            handler_ran=handler_ran,
            may_have_acted=may_have_acted,
        )


def route_rules(
    operation: str,
    caller: object,
    receipt: object,
    reconcile: Callable[..., object] | None,
    adopt: Callable[..., object] | None,
    options: HttpOptions,
) -> HttpRules:
    """Return the rules of a framework adapter, which protects one route."""
    if not isinstance(operation, str):
        raise TypeError('name the operation, as in @idempotent(client, "charge", ...)')
    if receipt is not None and not isinstance(receipt, str):
        raise TypeError(f"receipt must be a name, not {type(receipt).__name__}")
    if caller is None and options.get("public") is not None:
        caller = _nobody
    return HttpRules(
        operation=operation,
        caller=caller,
        reconcile=reconcile,
        adopt=adopt,
        has_receipt=receipt is not None,
        is_decorator=True,
        **options,
    )


async def _nobody() -> None:
    return None


def ending_of_found(found: object) -> Ending:
    """Return the ending for what `adopt` or `reconcile` found."""
    if not (
        isinstance(found, Result)
        and isinstance(found.code, int)
        and isinstance(found.body, bytes)
        and all(
            isinstance(h, tuple | list) and [*map(type, h)] == [str, str] for h in found.headers
        )
    ):
        raise TypeError(
            "adopt and reconcile must return semel.NOTHING_HAPPENED, or a semel.Result with a "
            "status, pairs of text as its headers, and bytes as its body"
        )
    return stored(found, failed=found.failed or found.code >= 400, message="found")


def _method_names(methods: str | Collection[str]) -> frozenset[str]:
    # A slip here must not leave every request unprotected.
    names = [methods] if isinstance(methods, str) else list(methods)
    if not names or not all(isinstance(n, str) and n.replace("-", "").isalpha() for n in names):
        raise ValueError(f'methods must be a list such as ["POST", "PUT"], not {methods!r}')
    return frozenset(name.upper() for name in names)


def _member(pointer: str) -> Callable[[Any, bytes], object]:
    """Return a `key=` function that reads one member of a JSON body."""
    try:
        [steps] = parse_pointers([pointer])
    except ValueError:
        raise ValueError(f'key must be a JSON Pointer such as "/id", not {pointer!r}') from None

    def read(_request: object, body: bytes) -> object:
        try:
            value = json.loads(body)
            for step in steps:
                value = value[int(step)] if isinstance(value, list) else value[step]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        return value

    return read
