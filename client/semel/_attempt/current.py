"""`semel.current()`, through which running work reaches its attempt."""

import uuid
from contextvars import ContextVar, Token
from functools import cached_property
from typing import Any, Self, TypeVar, overload

from semel import _json
from semel._transport.sync_async import BLOCKING, SUSPENDING, Driver, finish
from semel._values import keys
from semel.model import Checkpoint

T = TypeVar("T")

_current: ContextVar["Activity | None"] = ContextVar("semel.current", default=None)


class Activity:
    """The state behind `semel.current()`: a `Lifecycle`, or `Unprotected` where there is no key."""

    namespace: str
    scope: str
    key: str
    phase = ""
    """"after" inside `after=`, which may run without the work and so counts its tasks apart."""
    protected = True
    attempt = 0
    previous_unknown = False
    checkpoint: Checkpoint | None = None
    outer: "Activity | None" = None
    """The work that this runs inside."""
    view: "Work | None" = None
    """What `current()` returns while this is active, if the user already holds such an object."""
    active = False
    collects_writes = False
    writes: Any = None
    """The work's database writes, as `commits.writes.Writes`. None until the first write."""

    _context: "Token[Activity | None] | None" = None

    @cached_property
    def effects(self) -> list[object]:
        """Evidence that the work has acted. A nested call removes its own if it did nothing."""
        return []

    @property
    def may_have_acted(self) -> bool:
        """Whether the work took a downstream key, saved a checkpoint or nested a protected call."""
        return bool(self.effects)

    @property
    def lease_lost(self) -> bool:
        return False

    def acted(self) -> None:
        if None not in self.effects:
            self.effects.append(None)

    async def save_checkpoint(self, driver: Driver, value: object) -> None:
        """Keeps a checkpoint in memory until the work ends, as there is no record to hold it."""
        sequence = self.checkpoint.sequence if self.checkpoint else 0
        self.checkpoint = Checkpoint(sequence + 1, _json.encode(value))

    def activate(self) -> None:
        """Makes this the `current()` work of the calling context, and of those copied from it."""
        self.active = True
        self._context = _current.set(self)

    def deactivate(self) -> None:
        """Undoes `activate`, from any context or thread."""
        self.active = False
        self.view = None
        context, self._context = self._context, None
        if context is not None:
            try:  # noqa: SIM105 - every call passes here, and `suppress` is slower.
                _current.reset(context)
            except ValueError:  # A streamed response may end in another context.
                pass


class Unprotected(Activity):
    """Stands in for an attempt while a helper runs work that has no key. Use it with `with`.

    Its key is random, so its downstream keys are shared with no other request.
    """

    namespace = scope = ""
    protected = False
    attempt = 1

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        return str(uuid.uuid4())

    def activate(self) -> None:
        if (outer := running()) is not self:
            self.outer = outer
        super().activate()

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *exception: object) -> None:
        self.deactivate()


class Work:
    """The running attempt as user code sees it: its key, checkpoints and downstream keys.

    `semel.current()` returns it.
    """

    __slots__ = ("_activity",)

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def __repr__(self) -> str:
        return repr(self._activity)

    @property
    def namespace(self) -> str:
        return self._activity.namespace

    @property
    def scope(self) -> str:
        return self._activity.scope

    @property
    def key(self) -> str:
        return self._activity.key

    @property
    def protected(self) -> bool:
        """False for a request that has no key, and under `enforce=False`."""
        return self._activity.protected

    @property
    def attempt(self) -> int:
        """Counts the key's grants from 1. It can serve as a fencing token."""
        return self._activity.attempt

    @property
    def previous_unknown(self) -> bool:
        """An earlier attempt may have acted."""
        return self._activity.previous_unknown

    @property
    def lease_lost(self) -> bool:
        """Another attempt has the key, or may have: the lease ran out and is not yet renewed."""
        return self._activity.lease_lost

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The latest recovery point, from this attempt or an earlier one."""
        return self._activity.checkpoint

    def downstream_key(self, step: str) -> str:
        """An idempotency key for a provider: a UUID that is the same on every attempt."""
        activity = self._activity
        activity.acted()
        return keys.downstream_key(activity.namespace, activity.scope, activity.key, step)

    @overload
    def load_checkpoint(self) -> Any: ...
    @overload
    def load_checkpoint(self, type: type[T]) -> T | None: ...
    def load_checkpoint(self, type: Any = Any) -> Any:
        """Returns the value that was last saved, as `type`, or None if there is none."""
        return None if self.checkpoint is None else _json.decode(self.checkpoint.data, type)

    def save_checkpoint(self, value: object) -> None:
        """Stores `value` as JSON for later attempts. Raises LeaseLostError after a takeover."""
        finish(self._activity.save_checkpoint(BLOCKING, value))

    async def asave_checkpoint(self, value: object) -> None:
        """`save_checkpoint` for async code."""
        await self._activity.save_checkpoint(SUSPENDING, value)


def running() -> Activity | None:
    """The innermost work that the calling code runs in."""
    activity = _current.get()
    while activity is not None and not activity.active:
        activity = activity.outer
    return activity


def current() -> Work:
    """Returns the attempt that the calling code runs in. Raises LookupError outside one."""
    activity = running()
    if activity is None:
        raise LookupError("semel.current() works only inside an idempotent function or block")
    return activity.view or Work(activity)
