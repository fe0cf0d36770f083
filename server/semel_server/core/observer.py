"""The hooks through which the server reports its work to telemetry."""

from collections.abc import Mapping, Sequence

from semel_server.core.commands import Answer, Command
from semel_server.core.errors import Refusal


class Observer:
    """Hooks that do nothing. Telemetry overrides them, and each override must be quick."""

    def decided(self, command: Command, answer: Answer) -> None:
        """A command got its final answer, from the store or (`answer.cached`) from Redis."""

    def refused(self, refusal: Refusal, command: Command | None) -> None:
        """A call or one operation was refused without a decision."""

    def forwarded(self, command: Command, region: str) -> None:
        """A command was answered by its home region."""

    def rpc_finished(
        self,
        method: str,
        status: str,
        seconds: float,
        trace_headers: Mapping[str, str],
        outcomes: Sequence[object],
        command: Command | None,
    ) -> None:
        """The RPC "package.Service/Method" ended, with an Answer for each decision made here.

        An operation on a stream counts as a call of its own method. `command` is set for a call
        that had just one.
        """

    def reconciler_called(self, namespace: str) -> None:
        """A reconciler listed or resolved records, so it is running."""

    def store_called(self, call: str, seconds: float, ok: bool) -> None:
        """A call to a store ended."""

    def group_started(self, operations: int) -> None:
        """This many operations went to the store together."""

    def reaped(self, store: str, rows: int, lag_seconds: float) -> None:
        """The reaper made a pass. The lag is how overdue the oldest row was."""
