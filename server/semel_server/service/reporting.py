"""The one place where an operation's outcome is reported to telemetry."""

from semel_server.core.commands import Answer, Command
from semel_server.core.errors import Refusal
from semel_server.core.observer import Observer


def report(
    observer: Observer, command: Command | None, outcome: object, home: str | None = None
) -> None:
    """Call this once for each operation, whether or not its caller is there to hear."""
    if type(outcome) is Answer and command is not None:
        observer.decided(command, outcome)
    elif isinstance(outcome, Refusal):
        observer.refused(outcome, command)
    elif command is not None:
        observer.forwarded(command, home or "")
