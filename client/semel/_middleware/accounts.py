"""Turns what `caller` returns into a scope that no other account shares."""

import re
from typing import TypeAlias
from uuid import UUID

from semel._attempt.accounts import escaped
from semel._middleware.refusals import Problem, Refusal

_Part: TypeAlias = str | bytes | int | UUID | None
Account: TypeAlias = _Part | tuple[_Part, ...]

_PUBLIC_SCOPE = "#public"  # No account's scope has a "#", unless 64 hex digits follow it.
_UUID4 = re.compile(
    r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}", re.I
)


def public_scope(key: str) -> str:
    """Return the scope of requests with no account, where only the key keeps strangers apart."""
    if not _UUID4.fullmatch(key):
        raise Refusal(Problem.KEY_MALFORMED, "Here the key must be a random (version 4) UUID.")
    return _PUBLIC_SCOPE


def account_scope(account: object) -> str:
    """Return the scope for what `caller` returned, or refuse a request that has no account."""
    if scope := escaped(account):
        return scope
    raise Refusal(Problem.UNAUTHENTICATED, "An idempotency key belongs to an account.")
