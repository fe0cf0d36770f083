"""Turns what `caller` returns into a scope that no other account shares."""

import json
import re
from base64 import urlsafe_b64decode
from functools import lru_cache
from typing import TypeAlias
from uuid import UUID

from semel._attempt.accounts import escaped
from semel._middleware.refusals import NoAccount, Problem, Refusal, log

_Part: TypeAlias = str | bytes | int | UUID | None
Account: TypeAlias = _Part | tuple[_Part, ...]

PUBLIC_SCOPE = "#public"  # No account's scope has a "#", unless 64 hex digits follow it.
_UUID4 = re.compile(
    r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}", re.I
)
_JWT = re.compile(rb"(?P<header>e[\w-]+)=*(\.[\w=-]*){2,4}")


def public_scope(key: str) -> str:
    """Return the scope of requests with no account, where only the key keeps strangers apart."""
    if not _UUID4.fullmatch(key):
        raise Refusal(Problem.KEY_MALFORMED, "Here the key must be a random (version 4) UUID.")
    return PUBLIC_SCOPE


def account_scope(account: object) -> str:
    """Return the scope for what `caller` returned, or refuse a request that has no account."""
    is_short_text = type(account) is str and len(account) < 256
    return _remembered_scope(account) if is_short_text else _scope(account)


def _scope(account: object) -> str:
    if not (scope := escaped(account)):
        raise NoAccount("An idempotency key belongs to an account.")
    if any(map(_is_token, account if isinstance(account, tuple) else (account,))):
        log.error(
            "refused a request because `caller` returned a bearer token: return the account's id. "
            "A token would be stored, and a retry with a refreshed one would run the work again"
        )
        raise Refusal(Problem.UNAUTHENTICATED, "A bearer token cannot name an account here.")
    return scope


_remembered_scope = lru_cache(1024)(_scope)


def _is_token(part: object) -> bool:
    if isinstance(part, str):
        part = part.encode(errors="replace")
    if not isinstance(part, bytes):
        return False
    scheme, _, rest = part.strip().partition(b" ")
    return is_jwt(rest.strip() or scheme) or (scheme.lower() == b"bearer" and bool(rest))


def is_jwt(text: bytes) -> bool:
    """Its header must decode, since a name such as eyal.ben.david has the same shape."""
    if (match := _JWT.fullmatch(text)) is None:
        return False
    try:
        return isinstance(json.loads(urlsafe_b64decode(match["header"] + b"==")), dict)
    except (ValueError, RecursionError):
        return False
