"""HTTP's options and decisions, free of I/O and of any framework."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from semel._attempt.after import check_after
from semel._attempt.ending import Ending
from semel._middleware.endings import Verdict, judge, stored
from semel._middleware.headers import header_names
from semel._middleware.http import codings
from semel._middleware.http.classify import Classifier, Classify, classifier
from semel._middleware.http.fingerprints import (
    COMPARED_HEADERS,
    UPLOAD_HEADERS,
    fingerprints,
    path_fingerprints,
)
from semel._middleware.http.keys import KeyFields, joined
from semel._middleware.http.request import Request, parse_key
from semel._middleware.http.response import Headers, Response, problem_response
from semel._middleware.http.statuses import STAND_IF_COMMITTED, default_verdict
from semel._middleware.options import GuardOptions, Rules, check_flag
from semel._middleware.refusals import PROBLEM_HEADER, Problem, Refusal
from semel._values.fingerprints import Fingerprints
from semel._values.keys import key_hash
from semel.model import Result

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
# The others are idempotent by definition, so their clients have no reason to send a key.
_NEED_A_KEY = frozenset({"POST", "PATCH"})
_STANDARD_HEADER = "Idempotency-Key"


class HttpOptions(GuardOptions, total=False):
    """The keywords of every HTTP middleware and adapter."""

    methods: Collection[str]
    when: Callable[[Any], bool] | None
    classify: Classify | None
    max_body: int
    ignore_headers: Collection[str]
    key_header: str
    key: str | Sequence[str] | Callable[[Any, bytes], object] | None
    key_only: bool
    challenge: str | None


@dataclass(kw_only=True)
class HttpRules(Rules):
    """Decides which requests are protected, what identifies each, and what an answer means."""

    methods: Collection[str] | None = None
    max_body: int = 1024 * 1024
    ignore_headers: Collection[str] = ()
    key_header: str = _STANDARD_HEADER
    key: str | Sequence[str] | Callable[[Any, bytes], object] | None = None
    key_only: bool = False
    challenge: str | None = None

    is_decorator: bool = False
    """These rules are a decorator's, which protects one route and runs after its authentication."""

    is_http = True
    key_fields: KeyFields | None = field(init=False, default=None)
    """The reader of the fields that `key` names. None if `key` is a function or is not given."""
    _key_headers: Collection[str] = field(init=False, default=())
    _compared_headers: frozenset[str] = field(init=False)
    _classifier: Classifier | None = field(init=False)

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
        self._classifier = None if self.classify is None else classifier(self.classify)
        self._check_key_options()
        self._check_comparison()

    def _check_key_options(self) -> None:
        if self.key is None:
            self._key_headers = header_names("key_header", [self.key_header])
        elif self.key_header != _STANDARD_HEADER:
            raise TypeError("give key or key_header, not both")
        elif not callable(self.key):
            self.key_fields = KeyFields(self.key)
            self._key_headers = self.key_fields.headers

    def _check_comparison(self) -> None:
        check_flag("key_only", self.key_only)
        if self.key_only and (self.compare_headers or self.ignore_headers or self.ignore_fields):
            raise TypeError(
                "key_only compares nothing but the path, so it takes no compare_headers, "
                "ignore_headers or ignore_fields"
            )
        if self.key_only and not self.is_decorator:
            self._check_against_forgery()
        compared = COMPARED_HEADERS | header_names("compare_headers", self.compare_headers)
        ignored = self.ignore_headers = header_names("ignore_headers", self.ignore_headers)
        if stray := sorted(n for n in ignored - compared if not n.startswith(UPLOAD_HEADERS)):
            raise ValueError(
                f"ignore_headers names {stray[0]}, which is not among those that are compared: "
                + ", ".join([*sorted(compared), "upload-*"])
            )
        self._compared_headers = compared - ignored
        names = ", ".join([*sorted(self._compared_headers), "upload-*"])
        whole = f"method, path, query and body, and these headers: {names}"
        self.compared = "path" if self.key_only else whole

    def _check_against_forgery(self) -> None:
        """Refuse the `key_only` settings under which a forged webhook could take a real one's key.

        Middleware takes a delivery's key before the handler has checked its signature.
        """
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
        """Whether Semel should handle the request. `when` is asked only if it may have a key."""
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

    def record_key(self, request: Request, key: str) -> str:
        """Return the key under which the request's record is stored.

        Under `key_only`, one event that is sent to two paths of a route has two records.
        """
        if not (self.key_only and request.path_varies):
            return key
        # Its hash, since the path of a webhook may hold a secret.
        path = request.route_path.encode("latin-1").decode(errors="surrogateescape")
        return joined([key, key_hash(path)])

    def no_key(self, request: Request) -> str | None:
        """Refuse a request that has no key if it needs one, and otherwise return None."""
        if self.required and (self.methods is not None or request.method.upper() in _NEED_A_KEY):
            advice = f"Send the {self.key_header} header, with a value such as a UUID."
            if self.key_fields is not None:
                advice = f"Send {' and '.join(self.key_fields.names)}."
            elif self.key is not None:
                advice = "The body has no key."
            raise Refusal(Problem.KEY_MISSING, advice)
        return None

    def refusal_response(self, request: Request, refusal: Refusal) -> Response:
        if refusal.problem is Problem.UNAUTHENTICATED and not refusal.challenge:
            refusal.challenge = self._challenge_for(request)
        if refusal.problem is Problem.MISMATCH and request.credential:
            refusal.detail += " Beside a session, it also has the same Authorization header."
        response = problem_response(refusal)
        response.headers.extend(self.cors_headers(request))
        return response

    def cors_headers(self, request: Request) -> Headers:
        """Return the headers that let a page on another origin read a refusal.

        A browser sends the key's header only once the app has allowed that origin in a preflight.
        """
        origin = request.header("origin")
        if not (origin and origin.isprintable() and any(map(request.header, self._key_headers))):
            return []
        return [
            ("Access-Control-Allow-Origin", origin),
            ("Access-Control-Allow-Credentials", "true"),
            ("Access-Control-Expose-Headers", f"{PROBLEM_HEADER}, Retry-After"),
            ("Vary", "Origin"),
        ]

    def _challenge_for(self, request: Request) -> str:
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
            return path_fingerprints(request)
        return fingerprints(
            request, body, content, self._compared_headers, self.ignore_headers, self.ignore_fields
        )

    def ending(
        self,
        result: Result,
        headers: Headers,
        *,
        message: str,
        declared: Verdict | None,
        handler_ran: bool,
        may_have_acted: bool,
    ) -> Ending:
        """Return the ending for a response.

        `headers` are all that the app sent, where the result has only those that are stored.
        """
        status = result.code
        by_status = default_verdict(status, headers, result.body)
        if by_status == "unused" and may_have_acted:
            by_status = "store"  # The redirect is its answer. Starlette's are 307s by default.
        if declared is None and self._classifier is not None:
            declared = self._classifier(status, headers, result.body)
        if self.key_only and by_status == "store" and not 200 <= status <= 299:
            by_status = "retryable"  # Else a forged request's 400 takes the real one's key.
        return judge(
            result,
            failed=status >= 400,
            message=message,
            declared=declared,
            by_status=by_status,
            stands_if_committed=status in STAND_IF_COMMITTED and not self.key_only,
            handler_ran=handler_ran,
            may_have_acted=may_have_acted,
        )


def route_rules(
    operation: str,
    caller: object,
    receipt: object,
    after: Callable[[Result], object] | None,
    reconcile: Callable[..., object] | None,
    adopt: Callable[..., object] | None,
    options: HttpOptions,
) -> HttpRules:
    """Return the rules of a framework adapter, which protects one route."""
    if not isinstance(operation, str):
        raise TypeError('name the operation, as in @idempotent(client, "charge", ...)')
    if receipt is not None and not isinstance(receipt, str):
        raise TypeError(f"receipt must be a name, not {type(receipt).__name__}")
    check_after(after, receipt)
    if caller is None and options.get("public") is not None:
        caller = _nobody
    return HttpRules(
        operation=operation,
        caller=caller,
        reconcile=reconcile,
        adopt=adopt,
        has_receipt=receipt is not None,
        after=after,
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
