"""The templates, and how they show times, sizes and addresses."""

import re
import time
from urllib.parse import urlencode

from google.protobuf.timestamp_pb2 import Timestamp
from jinja2 import Environment, PackageLoader, StrictUndefined

from semel.v1 import admin_pb2 as pb
from semel_server import verdict, wording
from semel_server.console import story
from semel_server.wording import counted

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60))
_OWN_ADDRESS = re.compile(r"/[a-z/-]*(\?[!-~]*)?")


def link(path: str, **query: object) -> str:
    """An address on this console. Empty values are left out."""
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


def own_address(given: str) -> str:
    """The address if it is on this console. A browser reads "//host" as another site."""
    return given if _OWN_ADDRESS.fullmatch(given) and not given.startswith("//") else "/"


def record_link(entry: pb.Entry, path: str = "/record", **query: object) -> str:
    return link(path, namespace=entry.namespace, scope=entry.scope, key=entry.key, **query)


def span(seconds: float) -> str:
    whole = max(int(seconds), 0)
    unit, size = next((it for it in _UNITS if whole >= 2 * it[1]), ("second", 1))
    return counted(whole // size, unit)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _age(instant: Timestamp) -> str:
    return span(time.time() - instant.seconds)


def _size(length: int) -> str:
    return counted(length, "byte") if length < 10_240 else f"{length / 1024:,.0f} KiB"


TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals |= {"link": link, "record_link": record_link, "story": story, "verdict": verdict}
TEMPLATES.filters |= {
    "account": wording.account,
    "age": _age,
    "bare": wording.bare,
    "counted": counted,
    "number": "{:,}".format,
    "plain": wording.plain,
    "sentence": sentence,
    "size": _size,
    "span": span,
    "unreached": wording.unreached,
    "utc": wording.utc,
}
