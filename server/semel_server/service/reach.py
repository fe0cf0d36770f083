"""Lets an operator's call go on without the shards that are down, and say which they were."""

from collections.abc import Iterator
from contextlib import contextmanager

from semel_server.core.errors import Reason, Refusal, StoreError
from semel_server.service.routes import Route, Shard


class Reach:
    """The shards that one call has had to pass over.

    With only one shard, or none that is open, it passes over nothing, and the call fails.
    """

    def __init__(self, route: Route) -> None:
        self.route = route
        self._may_pass = len(route.shards) > 1 and any(shard.is_open for shard in route.shards)
        self._missing: set[Shard] = set()

    @property
    def missing(self) -> list[str]:
        """Their names, such as "events/3"."""
        return [shard.engine.link.name for shard in self.route.shards if shard in self._missing]

    def includes(self, shard: Shard) -> bool:
        """Whether to use a shard. One that is closed, or has failed this call, is passed over."""
        if not shard.is_open:
            self.pass_over(shard)
        return shard not in self._missing

    def pass_over(self, shard: Shard) -> bool:
        """Returns False if the call cannot go on without it."""
        if self._may_pass:
            self._missing.add(shard)
        return self._may_pass

    @contextmanager
    def trying(self, shard: Shard) -> Iterator[None]:
        try:
            yield
        except StoreError:
            if not self.pass_over(shard):
                raise


def out_of_reach(shard: Shard) -> Refusal:
    """The refusal for a key whose shard was passed over."""
    message = f"the key is in shard {shard.engine.link.name}, which cannot be reached"
    return shard.blocked or Refusal(Reason.STORE_UNAVAILABLE, message)
