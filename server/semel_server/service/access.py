"""Who is calling, and what they may do."""

from collections.abc import Mapping
from enum import IntEnum
from hashlib import sha256
from typing import NamedTuple

from semel_server.config.model import EVERY_NAMESPACE, CallerConfig
from semel_server.core.errors import Reason, Refusal


class Role(IntEnum):
    """Each role may do all that the ones before it may."""

    PUBLIC = 0
    READ = 1
    WRITE = 2
    ADMIN = 3


class Caller(NamedTuple):
    name: str
    role: Role
    namespaces: frozenset[str]

    def may_use(self, namespace: str) -> bool:
        return namespace in self.namespaces or EVERY_NAMESPACE in self.namespaces

    def require(self, role: Role) -> None:
        if self.role < role:
            raise Refusal(
                Reason.PERMISSION_DENIED,
                f"caller {self.name} has the role {self.role.name.lower()},"
                f" and this needs {role.name.lower()}",
            )


_NOBODY = Caller("anonymous", Role.PUBLIC, frozenset())
_ANYBODY = Caller("anonymous", Role.ADMIN, frozenset([EVERY_NAMESPACE]))


def token_digest(token: str) -> str:
    """Tokens are long and random, so a plain hash is safe to store."""
    return sha256(token.encode()).hexdigest()


class Access:
    """With no callers configured, which needs loopback or `insecure`, everyone may do all."""

    def __init__(self, callers: Mapping[str, CallerConfig]) -> None:
        self._by_digest = {
            digest: Caller(name, Role[caller.role.upper()], frozenset(caller.namespaces))
            for name, caller in callers.items()
            for digest in caller.token_sha256
        }

    def admit(self, authorization: str, role: Role) -> Caller:
        """The caller behind an `authorization` header, if it has at least this role."""
        if not self._by_digest:
            return _ANYBODY
        if role is Role.PUBLIC:
            return _NOBODY
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise Refusal(Reason.UNAUTHENTICATED, "send `authorization: Bearer <token>`")
        caller = self._by_digest.get(token_digest(token.strip()))
        if caller is None:
            raise Refusal(Reason.UNAUTHENTICATED, "the bearer token is not known")
        caller.require(role)
        return caller
