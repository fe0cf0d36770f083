"""Where each namespace is decided."""

from collections.abc import Mapping
from dataclasses import dataclass

from semel_server.core.commands import Policy
from semel_server.core.errors import Reason, Refusal
from semel_server.engine import Engine
from semel_server.service.access import Caller


@dataclass(slots=True, eq=False)
class Route:
    policy: Policy
    # The engine of the namespace's store, or of the main store if another region decides.
    engine: Engine
    # The other region that decides, if one does.
    remote: str | None
    # What the regions must agree on: "regional", "home <region>" or "store <digest>".
    decider: str
    # Why the namespace is refused for now, if it is.
    blocked: Refusal | None = None

    @property
    def key_space(self) -> str:
        """Where the namespace's keys are. A change would let every used key run again."""
        return f"region {self.remote}" if self.remote else f"store {self.engine.link.identity}"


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
