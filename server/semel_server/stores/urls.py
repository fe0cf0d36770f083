"""Splits the login from a URL, so that no part of a password is mistaken for a host."""

import re
from typing import NamedTuple
from urllib.parse import unquote

_QUERY = re.compile(r"\?(?=\w+=)")
# These may as well be "host/name@x", "host:5432/name@x" and "user:password@host/name@x".
_AMBIGUOUS = re.compile(r"^[^:]*/|^[^:]*:\d+/|:.*@.*/", re.DOTALL)


class UrlParts(NamedTuple):
    scheme: str
    user: str
    password: str
    # The hosts and the path.
    place: str
    query: str


def split(url: str) -> UrlParts:
    """Split a URL into its parts.

    The last "@" before the query ends the login, so `user@server:p@ss@host` works as typed.

    Raises ValueError, whose message must not be shown, if the login cannot be told from the rest.
    """
    scheme, _, rest = url.partition("://")
    head, *query = _QUERY.split(rest, maxsplit=1)
    login, _, place = head.rpartition("@")
    if _AMBIGUOUS.search(login):
        raise ValueError("ambiguous login")
    user, _, password = login.partition(":")
    return UrlParts(
        scheme,
        unquote(user, errors="strict"),
        unquote(password, errors="strict"),
        place.removesuffix("?"),
        "".join(query),
    )
