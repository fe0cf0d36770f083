"""How an operation is claimed, and what its exceptions mean."""

from semel._transport import wire
from semel.model import ExceptionTypes, FailureKind, OnUnknown, Span


class Policy:
    """Checks the options once, before any key is claimed."""

    def __init__(
        self,
        on_unknown: OnUnknown,
        lease: Span | None,
        wait: Span,
        retry_on: ExceptionTypes,
        final_on: ExceptionTypes,
    ) -> None:
        wire.on_unknown_value(on_unknown)
        self.on_unknown = on_unknown
        self.lease = None if lease is None else wire.seconds("lease", lease)
        self.wait = wire.wait_seconds(wait)
        self._retry_on = _exception_types("retry_on", retry_on)
        self._final_on = _exception_types("final_on", final_on)
        if both := set(self._retry_on) & set(self._final_on):
            raise TypeError(f"{both.pop().__name__} is in both retry_on and final_on")

    def classify(self, error: BaseException) -> FailureKind:
        """The listed class that is nearest to the exception's own decides."""
        for kind in type(error).__mro__:
            if kind in self._final_on:
                return "final"
            if kind in self._retry_on:
                return "retryable"
        return "unknown"


def _exception_types(name: str, given: ExceptionTypes) -> tuple[type[BaseException], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"{name} must be an exception class or a tuple of them")
    return kinds
