"""The options that every helper shares, declared and checked once."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from semel import limits
from semel._attempt.commits import watch_libraries
from semel._attempt.labels import AFTER, RESULTS, Labels, checked, fixed_or_function
from semel._transport import wire
from semel._values.keys import key_text, wire_scope
from semel._values.results import ErrorData, check_error_data
from semel.errors import InvalidArgumentError
from semel.model import ExceptionTypes, FailureKind, OnUnknown, Span

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# After one of these, the other side may have acted on what it was sent.
_LOST_ANSWERS = (TimeoutError, ConnectionResetError, ConnectionAbortedError, BrokenPipeError)


class SharedOptions(TypedDict, total=False):
    """The keywords of every helper: the decorator, `once`, `consume` and the middleware."""

    lease: Span | None
    retention: Span | None
    enforce: bool
    labels: Labels | None


class WorkOptions(SharedOptions, total=False):
    """The shared keywords, and those of the helpers whose work fails by raising."""

    retry_on: ExceptionTypes
    final_on: ExceptionTypes
    error_data: ErrorData


class AttemptOptions:
    """An operation's checked options: how its keys are claimed, and what its exceptions mean.

    A helper makes one when it is set up, so that a wrong option stops the program at its start,
    and hands it to each of its attempts.
    """

    def __init__(
        self,
        operation: str | None,
        on_unknown: OnUnknown,
        *,
        lease: Span | None = None,
        wait: Span = 0,
        retention: Span | None = None,
        enforce: bool = True,
        retry_on: ExceptionTypes = (),
        final_on: ExceptionTypes = (),
        error_data: ErrorData = (),
        labels: Labels | None = None,
        after: Callable[[Any], Any] | None = None,
        has_receipt: bool = False,
        http: bool = False,
        sealed: bool = False,
    ) -> None:
        """Checks the options, and raises for one that is wrong.

        `has_receipt` means that a receipt alone settles an unknown outcome. `http` means that the
        result is an HTTP response. `sealed` means that a serialiser may be encrypting results.
        """
        watch_libraries()  # Early, so that a session that is begun before the first call is seen.
        self.operation = operation
        if operation is not None:
            if not isinstance(operation, str):
                raise TypeError(f"operation must be a str, not {type(operation).__name__}")
            self.fixed_scope("")
        wire.on_unknown_value(on_unknown)
        self.on_unknown = on_unknown
        self.lease = None if lease is None else wire.seconds("lease", lease)
        shortest, longest = limits.LEASE_SECONDS
        if self.lease is not None and not shortest <= self.lease <= longest:
            raise InvalidArgumentError(f"lease must be from 100 ms to 24 h, not {self.lease:g} s")
        self.wait = wire.wait_seconds(wait)
        self.retention = None if retention is None else wire.seconds("retention", retention)
        if self.retention == 0:
            raise InvalidArgumentError("retention must be more than 0")
        if not isinstance(enforce, bool):  # The text "false" is true, and None is false.
            raise TypeError(f"enforce must be True or False, not {enforce!r}")
        self.enforce = enforce
        self.has_receipt = has_receipt
        self.http = http
        self.sealed = sealed
        retryable = _exception_types("retry_on", retry_on)
        final = _exception_types("final_on", final_on)
        if both := set(retryable) & set(final):
            raise TypeError(f"{both.pop().__name__} is in both retry_on and final_on")
        self._listed: dict[type, FailureKind] = {
            **dict.fromkeys(retryable, "retryable"),
            **dict.fromkeys(final, "final"),
        }
        check_error_data(error_data)
        self.error_data = error_data
        self.after = after
        self.labels, self.label_function = fixed_or_function(labels)
        """The labels of every Claim, and the user's function that gives each its own."""

    def belong_to(self, name: str) -> None:
        """Labels Claims with the function's name, if a reconciler needs `after=` or `results=`."""
        if self.after is not None:
            self.labels[AFTER] = name
        if self.sealed:
            self.labels[RESULTS] = name

    def labels_for(self, *arguments: object) -> Mapping[str, str]:
        """The labels of one Claim. `arguments` are those of the user's function."""
        if self.label_function is None:
            return self.labels
        return self.labels | checked(self.label_function(*arguments))

    def scope(self, given: object) -> str:
        """The wire scope of one call."""
        text = key_text("scope", given)
        return text if self.operation is None else wire_scope(self.operation, text)

    def fixed_scope(self, given: object) -> str:
        """The wire scope of every call, checked as the service would check it."""
        scope = self.scope(given)
        if len(scope) > limits.SCOPE_CHARACTERS:
            raise InvalidArgumentError(
                f"operation and scope may have {limits.SCOPE_CHARACTERS} characters at most"
            )
        if not scope.isprintable() and _CONTROL.search(scope):
            raise InvalidArgumentError("operation and scope must have no control characters")
        return scope

    def classify(self, error: BaseException) -> tuple[FailureKind, BaseException]:
        """Returns an exception's kind of failure, and the exception, maybe nested, that decided it.

        The listed class that is nearest to the exception's own decides. A wrapper that is not
        itself listed is judged by what it carries. `retry_on=` does not cover a timeout or a broken
        connection by inheritance.
        """
        carried = _carried_by(error)
        listed = next((kind for kind in type(error).__mro__ if kind in self._listed), None)
        catch_all = listed in (Exception, BaseException)
        if listed is not None and not (carried and catch_all):
            kind, is_broad = self._listed[listed], catch_all or listed is not type(error)
            if kind == "retryable" and is_broad and self._has_unlisted_lost_answer(error):
                return "unknown", error
            return kind, error
        if not carried and _is_celery_retry(error):  # Nothing failed: the task asks to run again.
            return "retryable", error
        verdicts = [self.classify(inner) for inner in carried]
        if len({kind for kind, _ in verdicts}) != 1:
            return "unknown", error
        if verdicts[0][0] == "retryable" and isinstance(error, BaseExceptionGroup):
            # A sibling task may have acted, unless the user says that no exception follows that.
            every_error_retries = listed is not None and self._listed[listed] == "retryable"
            return "retryable" if every_error_retries else "unknown", error
        return verdicts[0]

    def _has_unlisted_lost_answer(self, error: BaseException) -> bool:
        """Whether an error is, or wraps, a timeout or a broken connection that no option names.

        Libraries wrap the socket's error in their own, as its cause or as an argument.
        """
        named = tuple(kind for kind in self._listed if issubclass(kind, _LOST_ANSWERS))
        layers = [error]
        for layer in layers:
            if isinstance(layer, _LOST_ANSWERS):
                return not isinstance(layer, named)
            layers += [
                inner
                for inner in (layer.__cause__, *layer.args)
                if isinstance(inner, BaseException) and not any(inner is seen for seen in layers)
            ]
        return False


def _carried_by(error: BaseException) -> tuple[BaseException, ...]:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions
    if not _is_celery_retry(error):
        return ()
    retry: Any = error
    # Celery swaps an exception that cannot be pickled for a stand-in, but keeps its repr.
    handled = error.__context__
    cause = handled if retry.excs == repr(handled) else retry.exc or error.__cause__ or handled
    return (cause,) if isinstance(cause, BaseException) else ()


def _is_celery_retry(error: BaseException) -> bool:
    celery = sys.modules.get("celery.exceptions")
    return celery is not None and isinstance(error, celery.Retry)


def _exception_types(name: str, given: ExceptionTypes) -> tuple[type[BaseException], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"{name} must be an exception class or a tuple of them")
    return kinds


def check_receipt_options(on_unknown: object, reconciles: bool, enforce: object) -> None:
    """Refuses the options that a receipt would contradict."""
    if enforce is False:
        raise TypeError("a receipt always enforces, so receipt= cannot go with enforce=False")
    if on_unknown == "hold" and not reconciles:
        raise TypeError(
            'with receipt=, a retry that finds no receipt runs the work, so on_unknown="hold" '
            "cannot be kept: drop it, or give reconcile= for what happens outside the database"
        )


def unknown_policy(on_unknown: object, finds_out: bool) -> OnUnknown:
    """The `on_unknown` to send in a Claim.

    `finds_out` means that there is a receipt or a `reconcile=`.
    """
    if finds_out and on_unknown in (None, "retry", "hold"):
        return "reconcile"
    if on_unknown == "retry":
        return "retry"
    if on_unknown == "hold":
        return "hold"
    raise TypeError(
        'say what to do when an attempt may have acted: on_unknown="retry" runs the work again, '
        'on_unknown="hold" keeps the key until someone finds out. Or give receipt= or reconcile='
    )
