"""Where each namespace is decided.

The text of a placement and of a key space is a stored format: it goes into the store's notes, and
to other regions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from semel_server.core.commands import Policy
from semel_server.core.errors import Reason, Refusal
from semel_server.engine import Engine
from semel_server.service.access import Caller


@dataclass(frozen=True, slots=True)
class Regional:
    """Each region decides the namespace by itself. So does a deployment that has no regions."""

    def __str__(self) -> str:
        return "regional"


@dataclass(frozen=True, slots=True)
class Home:
    """One region decides the namespace, and the others forward to it."""

    region: str

    def __str__(self) -> str:
        return f"home {self.region}"


@dataclass(frozen=True, slots=True)
class SharedStore:
    """Every region decides the namespace, on one database."""

    # Names the database apart from its copies. Not by URL: each region may have its own for it.
    digest: str

    def __str__(self) -> str:
        return f"store {self.digest}"


# What the regions must agree on for each namespace.
Placement = Regional | Home | SharedStore


@dataclass(frozen=True, slots=True)
class KeySpace:
    """Where a namespace's keys are. A change would let every used key run again."""

    # Whether they are with another region, rather than in a store of this one.
    remote: bool
    # That region's name, or that store's identity.
    name: str

    @classmethod
    def from_note(cls, text: str) -> Self:
        kind, _, name = text.partition(" ")
        return cls(kind == "region", name)

    def __str__(self) -> str:
        return f"{'region' if self.remote else 'store'} {self.name}"


@dataclass(slots=True, eq=False)
class Route:
    """One namespace as this server serves it. The dispatcher finds one for each operation."""

    policy: Policy
    # The engine of the namespace's store, or of the main store if another region decides.
    engine: Engine
    # The other region that decides, if one does.
    remote: str | None
    placement: Placement
    # Whether it is known that the namespace's keys are where this route leads.
    confirmed: bool = True
    # Why the namespace is refused for now, if it is.
    blocked: Refusal | None = None

    @property
    def placement_for_peers(self) -> str:
        """Empty until it is confirmed, which tells a peer that this server cannot speak for it."""
        return str(self.placement) if self.confirmed else ""

    @property
    def key_space(self) -> KeySpace:
        return KeySpace(bool(self.remote), self.remote or self.engine.link.identity)


def find_route(routes: Mapping[str, Route], namespace: str, caller: Caller) -> Route:
    """Permission comes first, so that a caller cannot learn which namespaces others have."""
    if not caller.may_use(namespace):
        raise Refusal(
            Reason.PERMISSION_DENIED,
            f"caller {caller.name} may not use the namespace {namespace[:63]!a}",
        )
    route = routes.get(namespace)
    if route is None:
        raise Refusal(Reason.UNKNOWN_NAMESPACE, f"namespace {namespace[:63]!a} is not configured")
    return route
