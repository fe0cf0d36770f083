"""`Ending`: the success or failure that is recorded for an attempt."""

from typing import NamedTuple

from semel.model import FailureKind, Result


class Ending(NamedTuple):
    """What a helper tells its attempt to record: a Complete if `failure` is None, else a Fail."""

    failure: FailureKind | None
    result: Result | None = None
    """The result that retries replay. Only a success and a final failure have one."""
    message: str = ""
    """A note for operators, so it must hold nothing of the user's."""
    unbind: bool = False
    """With "retryable": nothing has seen this payload, so a corrected request may use the key."""
    if_committed: "Ending | None" = None
    """With "retryable": what to record instead if the work's own writes commit."""

    @classmethod
    def of(cls, result: Result) -> "Ending":
        """The ending that makes retries replay this result."""
        return cls("final" if result.failed else None, result)

    @property
    def finishes(self) -> bool:
        """Whether this ending finishes the key, so that retries replay its result."""
        return self.failure is None or self.failure == "final"


NEVER_STARTED = Ending("retryable", message="never started", unbind=True)
ROLLED_BACK = Ending("unknown", message="its writes were not committed")
