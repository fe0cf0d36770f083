"""The console's sessions. Tokens stay in this process, and a browser gets only a random id."""

import hmac
import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from semel_server.console.erasure import Erasure
from semel_server.console.resolving import OperatorFinding

_MOST_SESSIONS = 10_000
_MOST_STEPS = 16

T = TypeVar("T")


class KeptPage(NamedTuple):
    """A page that answered a form."""

    html: str
    status: int
    # The role that it was made for.
    role: str


@dataclass
class BrowserSession:
    """One browser's state. With no token, it can use only a server that has no callers."""

    id: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    began: float = field(default_factory=time.monotonic)
    # The name last given for the audit trail.
    operator: str = ""
    # Shown once, on the page that follows a change.
    notice: str = ""
    erasures: dict[str, Erasure] = field(default_factory=dict)
    steps: dict[str, KeptPage] = field(default_factory=dict)
    # What each preview of an uploaded file would apply.
    uploads: dict[str, list[OperatorFinding]] = field(default_factory=dict)


def remember(latest: dict[str, T], value: T) -> str:
    """Adds the value under a new id, which it returns, and drops the oldest of too many."""
    name = secrets.token_urlsafe(12)
    latest[name] = value
    if len(latest) > _MOST_STEPS:
        del latest[next(iter(latest))]
    return name


class Sessions:
    """The sessions of one console. `Visit` finds a request's here, by its cookie."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._secret = secrets.token_bytes(32)
        self._kept: dict[str, BrowserSession] = {}

    def find(self, cookie: str | None) -> BrowserSession:
        """The session that a cookie names, or a new one that is not kept and takes no memory."""
        kept = self._kept.get(cookie or "")
        if kept and time.monotonic() - kept.began < self._lifetime:
            return kept
        self._kept.pop(cookie or "", None)
        return BrowserSession(cookie or secrets.token_urlsafe(32))

    def sign_in(self, token: str) -> BrowserSession:
        """Start a session for a token.

        The id is always new, since someone else may have chosen or seen the browser's last.
        """
        session = BrowserSession(secrets.token_urlsafe(32), token)
        self.keep(session)
        return session

    def keep(self, session: BrowserSession) -> None:
        self._kept[session.id] = session
        if len(self._kept) > _MOST_SESSIONS:
            del self._kept[next(iter(self._kept))]

    def end(self, session: BrowserSession) -> None:
        self._kept.pop(session.id, None)

    def csrf_token(self, session: BrowserSession) -> str:
        return hmac.new(self._secret, session.id.encode(), "sha256").hexdigest()
