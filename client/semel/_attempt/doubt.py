"""`Doubt`, which a reconciler's `find` is given, and the answers of Semel's own finders."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar, overload

from semel import _json
from semel._values import keys
from semel._values.fingerprints import Fingerprints
from semel.model import Checkpoint

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, repr=False)
class Doubt:
    """A key whose last attempt may have acted."""

    namespace: str
    operation: str
    account: str
    """What follows the operation in the scope: the `scope=` or the caller's account, as stored."""
    scope: str
    """The wire scope, as in `semel.current().scope`."""
    key: str
    attempt: int
    since: datetime
    labels: Mapping[str, str]
    checkpoint: Checkpoint | None
    http: bool
    """The key's callers expect an HTTP response as its result."""
    has_receipt: bool
    """Every attempt would have committed with a receipt, so without one nothing happened."""

    def __repr__(self) -> str:
        # Reprs end up in logs, where no key or label may.
        return f"<doubt about {self.operation} at the key with hash {keys.key_hash(self.key)}>"

    def downstream_key(self, step: str) -> str:
        """What `semel.current().downstream_key(step)` gave the work."""
        return keys.downstream_key(self.namespace, self.scope, self.key, step)

    @overload
    def load_checkpoint(self) -> Any: ...
    @overload
    def load_checkpoint(self, type: type[T]) -> T | None: ...
    def load_checkpoint(self, type: Any = Any) -> Any:
        """Returns the value that the work last saved, as `type`, or None if there is none."""
        return None if self.checkpoint is None else _json.decode(self.checkpoint.data, type)


@dataclass(frozen=True)
class Receipted:
    """A receipt shows that the work happened, for the payload that has these fingerprints."""

    found: Any
    fingerprints: Fingerprints
    is_stored: bool
    """`found` is the receipt's own Result, and not what the user made of an open receipt."""


class NotKnown(Exception):
    """The outcome is not known yet. The message holds nothing of the user's, so it is logged."""


class Unusable(Exception):
    """What `find` returned cannot settle the key. The message is logged, as NotKnown's is."""
