"""An HTTP request as the rules see it, whichever framework received it."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any
from urllib.parse import parse_qsl

import http_sf

from semel._middleware.refusals import Problem, Refusal
from semel.limits import KEY_CHARACTERS

# No comma or quote: servers join repeated headers with a comma, and two keys are not one key.
_BARE_KEY = re.compile(r"[ !#-+\--~]+")
_PORT = re.compile(r":[0-9]*$")
_ADDRESS = re.compile(r"[0-9.]+|\[.*\]|localhost")

Field = tuple[str, object]


@dataclass(slots=True)
class Request:
    """An HTTP request without its body. Text holds bytes as Latin-1, as in WSGI."""

    method: str
    path: str
    query: str
    header: Callable[[str], str | None]
    """Returns a header's value, given its name in lower case. Repeats are joined with commas."""
    header_names: Callable[[str], Iterable[str]]
    """Returns the header names, in lower case, that start with a prefix."""
    native: Any = None
    """What the user's callbacks take: the scope, the environ or the framework's request."""
    credential: str = ""
    """A keyed digest of an Authorization header that may name another account than `caller` did."""
    path_varies: bool = False
    """The route is known, and its pattern has a variable."""
    json_rpc_id: bytes | None = None
    """The JSON text of its id, once the body has been read and found to be a JSON-RPC request."""

    @property
    def route_path(self) -> str:
        """The path as it is compared."""
        return self.path.rstrip("/")

    def target(self) -> tuple[str, list[Field]]:
        if not self.query:
            return self.route_path, []
        fields = parse_qsl(self.query, keep_blank_values=True, encoding="latin-1")
        return self.route_path, by_name(fields)

    def host_name(self) -> str:
        """Return the name that the client asked for, or nothing if it is a machine's address."""
        return _host_name(self.header("x-forwarded-host") or self.header("host") or "")


@lru_cache(64)
def _host_name(host: str) -> str:
    name = _PORT.sub("", host.partition(",")[0].strip()).lower().rstrip(".")
    return "" if _ADDRESS.fullmatch(name) else name


def by_name(fields: Sequence[Field]) -> list[Field]:
    """Sort fields by name. Values of one name keep their order: apps read them as a list."""
    return sorted(fields, key=itemgetter(0))


def latin1(text: str) -> str:
    """Convert a path that the server decoded as UTF-8 to its bytes as Latin-1, as in WSGI."""
    return text.encode(errors="surrogatepass").decode("latin-1")


def parse_key(value: str, header: str = "Idempotency-Key") -> str:
    """Return the key in a header: a Structured Field string, or bare text."""
    value = value.strip(" \t")
    key: object = None
    if _BARE_KEY.fullmatch(value):
        key = value
    elif value.startswith('"'):
        with contextlib.suppress(ValueError):
            item: Any = http_sf.parse(value.encode(), tltype="item")
            key, _parameters = item
    if not isinstance(key, str) or not key.strip() or len(key) > KEY_CHARACTERS:
        raise Refusal(
            Problem.KEY_MALFORMED,
            f"Send one {header} header of 1 to {KEY_CHARACTERS} printable ASCII "
            "characters, in double quotes if it contains a comma or a quote.",
        )
    return key
