"""Reads an HTTP request's key and computes its fingerprint, which is a stored format."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from operator import itemgetter
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from semel._middleware.refusals import Problem, Refusal
from semel.fingerprint import canonical_json, parse_pointers, value_fingerprint
from semel.limits import KEY_CHARACTERS

try:
    import http_sf
    from python_multipart.multipart import MultipartParser, parse_options_header
except ModuleNotFoundError as error:
    error.add_note("Semel's HTTP middleware needs the extra `http`.")
    raise

# No comma or quote: servers join repeated headers with a comma, and two keys are not one key.
_BARE_KEY = re.compile(r"[ !#-+\--~]+")

_Field = tuple[str, object]


def parse_key(header: str) -> str:
    """Return the key in an Idempotency-Key header: a Structured Field string, or bare text."""
    header = header.strip(" \t")
    key: object = None
    if _BARE_KEY.fullmatch(header):
        key = header
    elif header.startswith('"'):
        with contextlib.suppress(ValueError):
            item: Any = http_sf.parse(header.encode(), tltype="item")
            key, _parameters = item
    if not isinstance(key, str) or not key.strip() or len(key) > KEY_CHARACTERS:
        raise Refusal(
            Problem.KEY_MALFORMED,
            f"Send one Idempotency-Key header of 1 to {KEY_CHARACTERS} printable ASCII "
            "characters, in double quotes if it contains a comma or a quote.",
        )
    return key


@dataclass(frozen=True, slots=True)
class Request:
    """The parts of a request that a retry must repeat. Text holds bytes as Latin-1, as in WSGI."""

    method: str
    path: str
    query: str
    content_type: str
    body: bytes
    host: str = ""  # Not compared: a retry may go to another replica or region.

    def is_at(self, location: str) -> bool:
        """Whether following a redirect to `location` would repeat this request."""
        try:
            url, host = urlsplit(location), urlsplit(f"//{self.host}").hostname
        except ValueError:
            return False
        target = _target(unquote(url.path, "latin-1"), url.query)
        return url.hostname in (None, host) and target == _target(self.path, self.query)

    def fingerprint(self, ignore_fields: Sequence[str]) -> str:
        try:
            body = self._parsed_body(ignore_fields)
        except ValueError:
            body = None  # Malformed content is the app's to judge. Its bytes still identify it.
        body = body or ("bytes", sha256(self.body).hexdigest())
        return "http-" + value_fingerprint([self.method, *_target(self.path, self.query), body])

    def _parsed_body(self, ignore_fields: Sequence[str]) -> tuple[str, object] | None:
        media_type, options = parse_options_header(self.content_type)
        media_type = media_type.strip()
        if not self.body:
            return None
        if media_type.endswith((b"/json", b"+json")):
            canonical = canonical_json(self.body, ignore_fields, max_bytes=len(self.body))
            return "json", sha256(canonical).hexdigest()
        fields: Sequence[_Field]
        if media_type == b"application/x-www-form-urlencoded":
            text = self.body.decode("latin-1")
            fields = parse_qsl(
                text, keep_blank_values=True, strict_parsing=True, encoding="latin-1"
            )
        elif media_type == b"multipart/form-data" and b"boundary" in options:
            fields = _Multipart(options[b"boundary"], self.body).fields
        else:
            return None
        paths = parse_pointers(ignore_fields)
        ignored = {path[0].encode().decode("latin-1") for path in paths if len(path) == 1}
        return "form", _by_name([field for field in fields if field[0] not in ignored])


def _target(path: str, query: str) -> tuple[str, list[_Field]]:
    return path.rstrip("/"), _by_name(parse_qsl(query, keep_blank_values=True, encoding="latin-1"))


def _by_name(fields: Sequence[_Field]) -> list[_Field]:
    """Sort fields by name. Values of one name keep their order: apps read them as a list."""
    return sorted(fields, key=itemgetter(0))


class _Multipart:
    """The fields of a multipart body. Raises ValueError unless the body is whole."""

    def __init__(self, boundary: bytes, body: bytes) -> None:
        self.fields: list[_Field] = []
        self._ended = False
        self._name, self._value = bytearray(), bytearray()
        self._headers: list[tuple[str, str]] = []
        self._content = sha256()
        MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._content.update(data[start:end]),
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        ).write(body)
        if not self._ended:
            raise ValueError("the closing boundary is missing")

    def _end_header(self) -> None:
        self._headers.append((self._name.decode("latin-1").lower(), self._value.decode("latin-1")))
        self._name, self._value = bytearray(), bytearray()

    def _end_part(self) -> None:
        _, options = parse_options_header(dict(self._headers).get("content-disposition"))
        name = options.get(b"name", b"").decode("latin-1")
        self.fields.append((name, (_by_name(self._headers), self._content.hexdigest())))
        self._headers, self._content = [], sha256()

    def _end(self) -> None:
        self._ended = True
