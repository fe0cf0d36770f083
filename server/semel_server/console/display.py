"""The templates, and how they show times, sizes and addresses."""

import time
from urllib.parse import urlencode

from google.protobuf.timestamp_pb2 import Timestamp
from jinja2 import Environment, PackageLoader, StrictUndefined

from semel.v1 import admin_pb2 as pb
from semel_server import wording
from semel_server.console import story

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60))


def link(path: str, **query: object) -> str:
    """An address on this console. Empty values are left out."""
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


def record_link(entry: pb.Entry, path: str = "/record", **query: object) -> str:
    return link(path, namespace=entry.namespace, scope=entry.scope, key=entry.key, **query)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    whole = max(int(seconds), 0)
    unit, size = next((it for it in _UNITS if whole >= 2 * it[1]), ("second", 1))
    return counted(whole // size, unit)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _age(instant: Timestamp) -> str:
    return span(time.time() - instant.seconds)


def _utc(instant: Timestamp) -> str:
    """Everyone who is sent a link reads the same time, and it is that of the logs."""
    moment = instant.ToDatetime()
    return f"{moment.day} {moment:%b %Y, %H:%M:%S} UTC"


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
TEMPLATES.globals |= {"link": link, "record_link": record_link, "story": story}
TEMPLATES.filters |= {
    "age": _age,
    "bare": wording.bare,
    "counted": counted,
    "number": "{:,}".format,
    "plain": wording.plain,
    "sentence": sentence,
    "size": _size,
    "span": span,
    "utc": _utc,
}
