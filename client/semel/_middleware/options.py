"""The options that every middleware, interceptor and framework adapter takes."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from semel._attempt.labels import Labels
from semel._attempt.options import (
    AttemptOptions,
    SharedOptions,
    check_receipt_options,
    unknown_policy,
)
from semel.fingerprint import parse_pointers
from semel.model import Result, Span


@dataclass(frozen=True, kw_only=True)
class MiddlewareTimings:
    """The middleware's time limits, in seconds. Only tests change them."""

    grace: float = 60.0
    """How long work may go on after its client has left. Without a bound, an endless stream would
    keep its key and its worker for ever."""
    recording: float = 2.0
    """How long a finished response waits for Semel to store it."""
    last_word: float = 0.2
    """How long a response waits for an ASGI app that may yet commit, or be in a background task."""


class GuardOptions(SharedOptions, total=False):
    """The keywords that HTTP and gRPC share. docs/reference/middleware.md explains them."""

    on_unknown: Literal["retry", "hold"]
    required: bool
    public: Callable[[Any], object] | None
    guests: bool
    ignore_fields: Sequence[str]
    compare_headers: Collection[str]
    wait: Span
    timings: MiddlewareTimings


@dataclass(kw_only=True)
class Rules:
    """The options that HTTP and gRPC share, checked so that a mistake stops the app at start.

    `HttpRules` and `GrpcRules` add each protocol's own options and decisions.
    """

    operation: str
    caller: Any = None
    on_unknown: Literal["retry", "hold"] | None = None
    reconcile: Callable[..., object] | None = None
    adopt: Callable[..., object] | None = None
    required: bool = False
    public: Callable[[Any], object] | None = None
    guests: bool = False
    when: Callable[[Any], bool] | None = None
    classify: Any = None
    ignore_fields: Sequence[str] = ()
    compare_headers: Collection[str] = ()
    lease: Span | None = None
    wait: Span = 0
    retention: Span | None = None
    enforce: bool = True
    timings: MiddlewareTimings = field(default_factory=MiddlewareTimings)
    labels: Labels | None = None
    has_receipt: bool = False
    after: Callable[[Result], Any] | None = None

    is_http: ClassVar[bool] = False
    attempt_options: AttemptOptions = field(init=False)
    compared: str = field(init=False)
    """What a retry must repeat, in words, for the answer to one that does not."""

    def __post_init__(self) -> None:
        self._check_callbacks()
        check_flag("required", self.required)
        check_flag("guests", self.guests)
        parse_pointers(self.ignore_fields)
        if self.reconcile is not None and self.on_unknown is not None:
            raise TypeError("give on_unknown or reconcile, not both")
        if self.has_receipt:
            check_receipt_options(self.on_unknown, self.reconcile is not None, self.enforce)
        finds_out = self.reconcile is not None or self.has_receipt
        if self.on_unknown is None and not finds_out:
            raise TypeError(
                'on_unknown is required: "retry" if a request that may have taken effect is safe '
                'to run again, "hold" if it is not'
            )
        if self.on_unknown not in (None, "retry", "hold"):
            raise ValueError(f'on_unknown must be "retry" or "hold", not {self.on_unknown!r}')
        self.attempt_options = AttemptOptions(
            self.operation,
            unknown_policy(self.on_unknown, finds_out),
            lease=self.lease,
            wait=self.wait,
            retention=self.retention,
            enforce=self.enforce,
            labels=self.labels,
            after=self.after,
            http=self.is_http,
            has_receipt=self.has_receipt and self.reconcile is None,
        )

    def _check_callbacks(self) -> None:
        for name in ("caller", "reconcile", "adopt", "public", "when", "classify"):
            callback = getattr(self, name)
            is_unset = callback is None and name != "caller"
            may_be_rules = name == "classify" and self.is_http
            if not (callable(callback) or is_unset or may_be_rules):
                raise TypeError(f"{name} must be a function, not {type(callback).__name__}")
            if name in ("when", "classify") and inspect.iscoroutinefunction(callback):
                raise TypeError(f"{name} must not be async")


def require_operation(operation: str | None, example: str) -> str:
    if operation is None:
        raise TypeError(
            'operation is required: name this service, as in operation="shop", so that it never '
            f'replays another\'s answers. operation="{example}" keeps the keys of a service that '
            "gave no name."
        )
    return operation


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
