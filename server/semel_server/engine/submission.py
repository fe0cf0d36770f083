"""A command on its way through the engine."""

from collections.abc import Callable

from msgspec import Struct

from semel_server.core.commands import Answer, Command
from semel_server.core.errors import Refusal

Outcome = Answer | Refusal


class Step(Struct, gc=False):
    """A command, and the way back to whoever gave it to `Engine.submit`."""

    command: Command
    # Takes the outcome. It is called once, even if the caller has gone.
    settle: Callable[[Outcome], object]
    # Whether anyone still listens. A Claim or Lookup that nobody would hear is not run.
    wanted: Callable[[], bool]
