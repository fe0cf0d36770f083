"""Turns what `caller` returns into a scope that no other account shares."""

import re
from hashlib import sha256
from typing import TypeAlias
from urllib.parse import quote
from uuid import UUID

from semel._middleware.refusals import Problem, Refusal

_Part: TypeAlias = str | bytes | int | UUID | None
Account: TypeAlias = _Part | tuple[_Part, ...]

_READABLE_CHARACTERS = 255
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
    """Return the scope for an account. This is a stored format."""
    parts = account if isinstance(account, tuple) else (account,)
    names = [_name(part) for part in parts]
    if not names or not all(names):
        raise Refusal(Problem.UNAUTHENTICATED, "An idempotency key belongs to an account.")
    scope = ":".join(quote(name, safe="@+=/|") for name in names)
    if len(scope) > _READABLE_CHARACTERS:
        return "#" + sha256(scope.encode()).hexdigest()  # `quote` never leaves a "#".
    return scope


def _name(part: object) -> bytes:
    if part is None or part is False:  # as from `user.is_authenticated and user.pk`
        return b""
    if isinstance(part, bytes):
        return part
    if isinstance(part, str):
        return part.encode(errors="surrogatepass")
    if isinstance(part, int) and part is not True:
        return b"%d" % part
    if isinstance(part, UUID):
        return str(part).encode()
    # Many accounts can share one str(): think of True, AnonymousUser or a display name.
    raise TypeError(
        "caller must return the account's id (str, bytes, int, UUID or a tuple of them) or None, "
        f"not {type(part).__name__}"
    )
