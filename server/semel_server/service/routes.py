"""Where each namespace is decided.

The text of a placement and of a key space is a stored format: it goes into the store's notes, and
to other regions.
"""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from semel_server.core.commands import Policy
from semel_server.core.errors import Reason, Refusal
from semel_server.engine import Engine
from semel_server.engine.step import Step
from semel_server.engine.store_link import StoreLink
from semel_server.service.access import Caller
from semel_server.stores.shards import shard_of

S = TypeVar("S", bound=Step)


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
    """Where a namespace's keys are, or one shard's. A change would let every used key run again."""

    kind: str
    # The other region's name, the store's identity, or the number of shards.
    name: str

    REGION: ClassVar[str] = "region"
    STORE: ClassVar[str] = "store"
    SHARDS: ClassVar[str] = "shards"

    @classmethod
    def from_note(cls, text: str) -> Self:
        kind, _, name = text.partition(" ")
        return cls(kind, name)

    @classmethod
    def of_store(cls, identity: str) -> Self:
        return cls(cls.STORE, identity)

    @property
    def shards(self) -> int:
        return int(self.name) if self.kind == self.SHARDS else 1

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(slots=True, eq=False)
class Shard:
    """The part of a namespace that one store holds. Most namespaces have only one."""

    engine: Engine
    # Whether it is known that these keys are in this store.
    confirmed: bool = False
    # Why they are refused for now, if they are.
    blocked: Refusal | None = None

    @property
    def is_open(self) -> bool:
        return self.engine.link.up and not self.blocked


@dataclass(slots=True, eq=False)
class Route:
    """One namespace as this server serves it. The dispatcher finds one for each operation."""

    policy: Policy
    # In id order. If another region decides, there is one, on the main store.
    shards: tuple[Shard, ...]
    # The other region that decides, if one does.
    remote: str | None
    placement: Placement

    @property
    def links(self) -> list[StoreLink]:
        return [shard.engine.link for shard in self.shards]

    @property
    def confirmed(self) -> bool:
        """Whether the placement is certain. That of a shared store depends on every shard."""
        enough = all if isinstance(self.placement, SharedStore) else any
        return enough(shard.confirmed for shard in self.shards)

    @property
    def blocked(self) -> Refusal | None:
        """Why some or all of the namespace is refused for now."""
        return next((shard.blocked for shard in self.shards if shard.blocked), None)

    @property
    def wholly_blocked(self) -> Refusal | None:
        """The same, but None while any shard is open."""
        return None if any(shard.is_open for shard in self.shards) else self.blocked

    @property
    def placement_for_peers(self) -> str:
        """Empty until it is confirmed, which tells a peer that this server cannot speak for it."""
        return str(self.placement) if self.confirmed else ""

    @property
    def redacted_until(self) -> int:
        return max(shard.engine.redacted_until(self.policy.namespace) for shard in self.shards)

    def shard_of(self, record_id: bytes) -> Shard:
        return self.shards[shard_of(record_id, len(self.shards))]

    def split(self, steps: list[S]) -> Iterable[tuple[Shard, list[S]]]:
        """Each shard's steps, in their order."""
        if len(self.shards) == 1:
            return ((self.shards[0], steps),)
        shares: dict[Shard, list[S]] = {}
        for step in steps:
            shares.setdefault(self.shard_of(step.command.id), []).append(step)
        return shares.items()

    async def decide(self, steps: list[Step]) -> None:
        """Returns once every step has its outcome."""
        await asyncio.gather(*[shard.engine.decide(some) for shard, some in self.split(steps)])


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
