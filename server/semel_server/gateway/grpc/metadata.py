"""Which metadata cross the gateway. The rules for a request's are those for HTTP's headers."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from semel._for_server.grpc import Metadata
from semel_server.gateway.headers import RawHeaders

_OUTCOME = "semel-outcome"
_NAME = re.compile(r"[0-9a-z_.-]+")


def as_headers(metadata: Iterable[Any] | None) -> RawHeaders:
    return [(name.encode(), _bytes(value)) for name, value in metadata or ()]


def as_metadata(headers: RawHeaders) -> Metadata:
    return [
        (name.decode(), value if name.endswith(b"-bin") else value.decode("latin-1"))
        for name, value in headers
    ]


def is_valid(name: str, value: str | bytes) -> bool:
    """Whether gRPC would send this metadata entry. It receives some that it refuses to send."""
    is_text = isinstance(value, str) and value.isascii() and value.isprintable()
    return _NAME.fullmatch(name) is not None and (is_text or name.endswith("-bin"))


def response_metadata(metadata: Iterable[Any] | None) -> tuple[Metadata, list[bytes]]:
    """The service's metadata that go on to the caller, and its values of semel-outcome.

    An invalid entry is left out. To fail on it would lose the answer to work that ran.
    """
    entries = list(metadata or ())
    kept = [(name, value) for name, value in entries if name != _OUTCOME and is_valid(name, value)]
    return kept, [_bytes(value) for name, value in entries if name == _OUTCOME]


def peer_address(peer: str) -> str:
    """The IP address in one of gRPC's names for a peer, such as `ipv6:%5B::1%5D:50000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _bytes(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.encode(errors="replace")
