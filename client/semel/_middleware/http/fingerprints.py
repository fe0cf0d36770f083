"""An HTTP request's two fingerprints. Both are stored formats (client-formats.md)."""

from collections.abc import Collection, Sequence
from hashlib import sha256
from urllib.parse import parse_qsl

import msgspec
from python_multipart.multipart import MultipartParser, parse_options_header

from semel._middleware.http.codings import codings
from semel._middleware.http.request import Field, Request, by_name
from semel._values.fingerprints import Fingerprints
from semel.fingerprint import canonical_json, parse_pointers

COMPARED_HEADERS = frozenset({"content-range", "content-type", "host", "x-http-method-override"})
KEY_ONLY = Fingerprints("http-key")

_encode = msgspec.json.Encoder(order="sorted").encode


def fingerprints(
    request: Request,
    body: bytes,
    content: bytes | None,
    compared_headers: Collection[str],
    ignore_fields: Sequence[str],
) -> Fingerprints:
    """`body` is as it was sent. `content` has its encoding undone, or is None if that failed."""
    content_type = request.header("content-type") or ""
    line = [request.method, *request.target()]
    sent = decoded = _body_value(content_type, body, ignore_fields)
    if content is None:
        layers = ",".join(codings(request.header("content-encoding") or ""))
        decoded = (f"encoded:{layers}", sha256(body).hexdigest())
    elif content is not body:
        decoded = _body_value(content_type, content, ignore_fields)
    headers = {name: value for name in compared_headers if (value := _header_value(request, name))}
    if request.credential:
        headers.setdefault("authorization", request.credential)
    return Fingerprints(
        "http-" + text_fingerprint([*line, sent]),
        "http2-" + text_fingerprint([*line, decoded, headers]),
    )


def text_fingerprint(value: object) -> str:
    """`value_fingerprint` for a value with only text in it, which needs no copy to be canonical."""
    return "v1:" + sha256(_encode(value)).hexdigest()


def _header_value(request: Request, name: str) -> str:
    if name == "host":
        return request.host_name()
    if not (value := request.header(name)):
        return ""
    if name == "content-type":
        return _media_type(value)
    # Servers differ in the spaces with which they join repeated headers.
    value = ",".join(part.strip(" \t") for part in value.split(","))
    return value.lower() if name in COMPARED_HEADERS else value


def _media_type(content_type: str) -> str:
    # Not from python-multipart, where only some versions give it in lower case.
    return content_type.partition(";")[0].strip(" \t").lower()


def _body_value(content_type: str, body: bytes, ignore_fields: Sequence[str]) -> Field:
    try:
        parsed = _parsed_body(content_type, body, ignore_fields) if body else None
    except ValueError:
        parsed = None  # Malformed content is the app's to judge. Its bytes still identify it.
    return parsed or ("bytes", sha256(body).hexdigest())


def _parsed_body(content_type: str, body: bytes, ignore_fields: Sequence[str]) -> Field | None:
    media_type = _media_type(content_type)
    if media_type.endswith(("/json", "+json")):
        canonical = canonical_json(body, ignore_fields, max_bytes=len(body))
        return "json", sha256(canonical).hexdigest()
    fields: Sequence[Field]
    if media_type == "application/x-www-form-urlencoded":
        text = body.decode("latin-1")
        fields = parse_qsl(text, keep_blank_values=True, strict_parsing=True, encoding="latin-1")
    elif media_type == "multipart/form-data":
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if boundary is None:
            return None
        fields = _Multipart(boundary, body).fields
    else:
        return None
    paths = parse_pointers(ignore_fields)
    ignored = {path[0].encode().decode("latin-1") for path in paths if len(path) == 1}
    return "form", by_name([field for field in fields if field[0] not in ignored])


class _Multipart:
    """The fields of a multipart body. Raises ValueError unless the body is whole."""

    def __init__(self, boundary: bytes, body: bytes) -> None:
        self.fields: list[Field] = []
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
        self.fields.append((name, (by_name(self._headers), self._content.hexdigest())))
        self._headers, self._content = [], sha256()

    def _end(self) -> None:
        self._ended = True
