"""Who is calling, and what they may do."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from hashlib import sha256
from typing import NamedTuple

from semel_server.config.model import EVERY_NAMESPACE, CallerConfig
from semel_server.core.errors import ConfigError, Reason, Refusal


class Role(StrEnum):
    PUBLIC = "public"
    SUPPORT = "support"
    RECONCILER = "reconciler"
    READ = "read"
    WRITE = "write"
    ADMIN = "admin"
    # No caller has these. They are what a call needs where either of two roles will do.
    LISTING = "support or reconciler"
    RESOLVING = "admin or reconciler"


# The roles whose calls each role may make. `read` sees results and `support` sees histories, so
# neither includes the other.
_INCLUDES = {
    Role.PUBLIC: (Role.PUBLIC,),
    Role.SUPPORT: (Role.SUPPORT, Role.LISTING, Role.PUBLIC),
    Role.RECONCILER: (Role.LISTING, Role.RESOLVING, Role.PUBLIC),
    Role.READ: (Role.READ, Role.PUBLIC),
    Role.WRITE: (Role.WRITE, Role.READ, Role.PUBLIC),
    Role.ADMIN: tuple(Role),
}


class Caller(NamedTuple):
    name: str
    role: Role
    namespaces: frozenset[str]
    # False where the server has no callers, or the call needs no token.
    authenticated: bool = True

    def has(self, role: Role) -> bool:
        return role in _INCLUDES[self.role]

    def may_use(self, namespace: str) -> bool:
        return namespace in self.namespaces or EVERY_NAMESPACE in self.namespaces

    def require(self, role: Role) -> None:
        if not self.has(role):
            raise Refusal(
                Reason.PERMISSION_DENIED,
                f"caller {self.name} has the role {self.role.value}, and this needs {role.value}",
            )


_NOBODY = Caller("anonymous", Role.PUBLIC, frozenset(), authenticated=False)
_ANYBODY = Caller("anonymous", Role.ADMIN, frozenset([EVERY_NAMESPACE]), authenticated=False)


def token_digest(token: str) -> str:
    """Tokens are long and random, so a plain hash is safe to store."""
    return sha256(token.encode()).hexdigest()


class Access:
    """With no callers configured, which needs loopback or `insecure`, everyone may do all."""

    def __init__(self, callers: Mapping[str, CallerConfig]) -> None:
        self._by_digest: dict[str, Caller] = {}
        self._revoked: set[str] = set()
        self.replace(callers)

    def replace(self, callers: Mapping[str, CallerConfig]) -> None:
        """Take on a new table of callers. An empty one would let everyone in, so it is refused."""
        if self._by_digest and not callers:
            raise ConfigError("callers: removing the last caller needs a restart")
        self._by_digest = {
            digest: Caller(name, Role(caller.role), frozenset(caller.namespaces))
            for name, caller in callers.items()
            for digest in caller.token_sha256
        }
        self._revoked = set()

    def revoke_all_but(self, digests: Collection[str]) -> None:
        """Refuse the table's other tokens, until the next call of this or of `replace`."""
        self._revoked = self._by_digest.keys() - digests

    def admit(self, authorization: str, role: Role) -> Caller:
        """The caller behind an `authorization` header, if it has at least this role."""
        if not self._by_digest:
            return _ANYBODY
        if role is Role.PUBLIC:
            return _NOBODY
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise Refusal(Reason.UNAUTHENTICATED, "send `authorization: Bearer <token>`")
        caller = self._by_digest.get(digest := token_digest(token.strip()))
        if caller is None or digest in self._revoked:
            raise Refusal(Reason.UNAUTHENTICATED, "the bearer token is not known")
        caller.require(role)
        return caller
