"""Results that await a commit. A repeated call inside the same transaction replays them."""

import os
import weakref
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar, Token

from semel._attempt.commits.handles import handles_in, is_handle
from semel._attempt.commits.writes import Writes
from semel._values.fingerprints import Fingerprints
from semel.model import Result

Name = tuple[str, str, str]
"""A record's namespace, scope and key."""

# Only a result's open transactions keep it alive.
waiting: "weakref.WeakValueDictionary[Name, Pending]" = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=waiting.clear)


class _Caller:
    """Identifies one `contextvars` context, as distinct from its copies.

    A thread would not do: a pool gives it the next request while this one has yet to commit.
    """

    _token: "Token[_Caller | None]"

    @staticmethod
    def current() -> "_Caller":
        caller = _caller.get() or _Caller()
        try:
            _caller.reset(caller._token)  # Only the context that set it may.
        except (AttributeError, ValueError, RuntimeError):
            caller = _Caller()
        caller._token = _caller.set(caller)
        return caller


_caller: ContextVar[_Caller | None] = ContextVar("semel.caller", default=None)


class Pending:
    """A successful result whose Complete waits for a commit. `Lifecycle` makes and settles it."""

    committed: bool | None = None

    def __init__(
        self,
        result: Result,
        fingerprints: Fingerprints,
        attempt: int,
        writes: Writes,
        arguments: Iterable[object],
    ) -> None:
        self.result = result
        self.fingerprints = fingerprints
        self.attempt = attempt
        self.writes = writes
        self.listeners: list[Callable[[], None]] = []
        self._caller = weakref.ref(_Caller.current())
        self._handles = [weakref.ref(handle) for handle in handles_in(arguments)]

    def settle(self, committed: bool) -> None:
        self.committed = committed
        listeners, self.listeners = self.listeners, []
        for listener in listeners:
            listener()

    def encloses(self, arguments: Collection[object]) -> bool:
        """Whether a call with these arguments is inside the transaction that this result awaits.

        It is if it has the same connections and sessions, and either takes one as an argument or
        comes from the same context. One that is only an attribute of an argument proves nothing,
        since all callers may share that object.
        """
        theirs = {id(handle) for handle in handles_in(arguments)}
        if self.committed is not None or theirs != {id(handle()) for handle in self._handles}:
            return False
        return any(map(is_handle, arguments)) or self._caller() is _Caller.current()
