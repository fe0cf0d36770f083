"""Encodes an account's id as part of a scope. The encoding is a stored format."""

from hashlib import sha256
from urllib.parse import quote
from uuid import UUID

_READABLE_CHARACTERS = 255


def escaped(account: object) -> str:
    """The scope that the middleware gives an account, or "" if the value names none."""
    parts = account if isinstance(account, tuple) else (account,)
    names = [_name(part) for part in parts]
    if not all(names):
        return ""
    scope = ":".join(quote(name, safe="@+=/|") for name in names)
    if len(scope) > _READABLE_CHARACTERS:
        return "#" + sha256(scope.encode()).hexdigest()  # `quote` never leaves a "#".
    return scope


def spellings(account: str) -> set[str]:
    """Every form that this account can have in a scope, after the operation.

    The middleware escapes an account, and the decorator does not.
    """
    return {account, escaped(account), escaped(tuple(account.split(":")))} - {""}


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
