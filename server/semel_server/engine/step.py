"""A command on its way through the engine."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from semel_server.core.commands import Answer
from semel_server.core.errors import Refusal

Outcome = Answer | Refusal
# Takes steps that have their outcomes.
Settle = Callable[[list[Any]], object]


class Step(Struct, kw_only=True, gc=False, eq=False):
    """What the engine needs of an operation. The service's `Job` adds the rest."""

    # A Command. A job has none until its request is decoded.
    command: Any = None
    # When its caller stops listening, by the monotonic clock. A later Claim or Lookup is not run.
    deadline: float = math.inf
    # The engine sets an Outcome, and then passes the step to `settle`, even if the caller has gone.
    outcome: Any = None
    settle: Settle = len


def settle_all(steps: Iterable[Step]) -> None:
    """Hand decided steps back. Those that were submitted together go back in one call."""
    by_submission: dict[Settle, list[Step]] = {}
    for step in steps:
        by_submission.setdefault(step.settle, []).append(step)
    for settle, decided in by_submission.items():
        settle(decided)
