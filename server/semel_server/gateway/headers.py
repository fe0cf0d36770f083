"""Which headers cross the gateway, in each direction."""

import re
import time
from collections.abc import Iterable, Sequence
from email.utils import formatdate
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address

RawHeaders = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 200
# The size of the parts in which a body is passed on.
CHUNK_BYTES = 64 * 1024

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer"
    b" transfer-encoding upgrade".split()
)
# The gateway answers `Expect: 100-continue` itself.
_NOT_FORWARDED = _HOP_BY_HOP | {b"expect"}
# A `Connection` header that named one of these would change what the request means.
_NEVER_HOP_BY_HOP = {b"host", b"content-length"}
_SET_BY_PROXIES = (b"forwarded", b"x-forwarded-", b"x-real-ip")
_OUTCOME = b"semel-outcome"
_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-z]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def values(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    return [value for other, value in headers if other == name]


def date_header() -> tuple[bytes, bytes]:
    return _date_header(int(time.time()))


@lru_cache(1)
def _date_header(second: int) -> tuple[bytes, bytes]:
    return b"date", formatdate(second, usegmt=True).encode()


def _named_by_connection(headers: RawHeaders) -> set[bytes]:
    if not (listed := values(headers, b"connection")):
        return set()
    return {name.strip() for name in b",".join(listed).lower().split(b",")} - _NEVER_HOP_BY_HOP


class RequestHeaders:
    """Turns a client's headers into those that both the middleware and the upstream see."""

    def __init__(
        self, believed: Sequence[IPv4Network | IPv6Network], caller_header: str | None
    ) -> None:
        self._believed = believed
        self._caller = (caller_header or "").lower().encode()
        self._caller_spelt = self._caller.replace(b"_", b"-")
        self._believes = lru_cache(1024)(self._is_believed)

    def _is_believed(self, peer: str) -> bool:
        address = ip_address(peer)
        return any(address in network for network in self._believed)

    def clean(self, headers: RawHeaders, peer: str, scheme: str) -> RawHeaders:
        peer = peer.removeprefix("::ffff:")
        believed = self._believes(peer)
        hop_by_hop = _named_by_connection(headers)
        kept, chain = [], []
        for header in headers:
            name = header[0]
            if name in _NOT_FORWARDED or name in hop_by_hop:
                continue
            # CGI, WSGI and PHP read `_` and `.` in a name as they read `-`.
            spelt = name.replace(b"_", b"-").replace(b".", b"-")
            if spelt == self._caller_spelt:
                if not believed or name != self._caller:
                    continue
            elif spelt.startswith(b"semel-"):
                continue
            elif spelt.startswith(_SET_BY_PROXIES):
                if not believed or name != spelt:
                    continue
                if name == b"x-forwarded-for":
                    chain.append(header[1])
                    continue
            kept.append(header)
        named = dict(kept)
        kept.append((b"x-forwarded-for", b", ".join([*chain, peer.encode()])))
        if b"x-forwarded-proto" not in named:
            kept.append((b"x-forwarded-proto", scheme.encode()))
        if b"x-forwarded-host" not in named and b"host" in named:
            kept.append((b"x-forwarded-host", named[b"host"]))
        return kept


def response_headers(
    status: int, raw: Iterable[tuple[bytes, bytes]]
) -> tuple[RawHeaders, list[bytes]]:
    """The upstream's headers that go on to the client, and its values of Semel-Outcome.

    A header that HTTP forbids is left out. To fail on it would lose the answer to work that ran.
    """
    headers = [(name.lower(), value.strip(b" \t")) for name, value in raw]
    named, dropped = dict(headers), _named_by_connection(headers)
    # uvicorn would wait for a body of this length, which these do not have.
    if status in (204, 304) or b"transfer-encoding" in named:
        dropped.add(b"content-length")
    kept = [
        (name, value)
        for name, value in headers
        if name not in dropped and _is_relayed(name) and not _CONTROL.search(value)
    ]
    return kept, values(headers, _OUTCOME) if _OUTCOME in named else []


@lru_cache(256)
def _is_relayed(name: bytes) -> bool:
    return name not in _HOP_BY_HOP and name != _OUTCOME and _NAME.fullmatch(name) is not None
