"""Builds a Claim's labels. A user's label can be refused, and a helper's is cut to fit."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from semel import limits
from semel._transport.labels import NOT_TEXT, problem_with
from semel._values.keys import Key, key_text
from semel.errors import InvalidArgumentError

LabelValues = Mapping[str, Key | None]
Labels = LabelValues | Callable[..., LabelValues]
"""`labels=`: names and values, or a function that gives them. A value of None is left out."""

METHOD = "semel.method"
PATH = "semel.path"
RPC = "semel.rpc"
REQUEST_ID = "semel.request_id"
TRACE_ID = "semel.trace_id"
TASK = "semel.task"
STEP = "semel.step"
"""The step whose downstream key the record shows. It is the only one that a user may set."""
GATEWAY_STEP = "upstream"
"""The step of the gateway's Semel-Downstream-Key."""
AFTER = "semel.after"
"""Names the function or route whose `after=` must run before the key is completed."""
RESULTS = "semel.results"
"""Names the function whose `results=` must encode the result."""

_TRACEPARENT = re.compile(r"\s*[0-9a-f]{2}-([0-9a-f]{32})-")


def checked(given: object) -> dict[str, str]:
    """The user's labels as text. Raises InvalidArgumentError if they are past their limits."""
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(
            f"labels must map names to strings, and cannot be a {type(given).__name__}"
        )
    labels = {
        name: key_text("a label's value", value)
        for name, value in given.items()
        if value is not None
    }
    if problem := problem_with(labels):
        raise InvalidArgumentError(problem)
    if any(name.startswith(limits.HELPER_LABELS) and name != STEP for name in labels):
        raise InvalidArgumentError(
            f'label names that start with "{limits.HELPER_LABELS}" are Semel\'s, apart from {STEP}'
        )
    return labels


def fixed_or_function(labels: Labels | None) -> tuple[dict[str, str], Callable[..., Any] | None]:
    """Splits `labels=` into fixed labels, checked now, and a function to call for each key."""
    if inspect.iscoroutinefunction(labels):
        raise TypeError("labels= must not be async")
    if callable(labels):
        return {}, labels
    return {} if labels is None else checked(labels), None


def fitted(text: str) -> str:
    """Any text as a label's value: cut to the limit, with U+FFFD for what a label may not hold."""
    text = text[: limits.LABEL_VALUE_CHARACTERS]
    return text if text.isprintable() else NOT_TEXT.sub("\ufffd", text)


def of_headers(header: Callable[[str], Any]) -> dict[str, str]:
    """The request id and the trace id in an HTTP request's headers, or a gRPC call's metadata."""
    labels = {}
    if request_id := header("x-request-id"):
        labels[REQUEST_ID] = fitted(str(request_id))
    if (parent := header("traceparent")) and (trace := _TRACEPARENT.match(str(parent))):
        labels[TRACE_ID] = trace[1]
    return labels
