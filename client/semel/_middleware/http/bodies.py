"""Reads the fields of a form, and the members of a JSON document."""

from typing import Any, NamedTuple

from python_multipart.multipart import MultipartParser, parse_options_header

URLENCODED = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"


def media_type(content_type: str) -> str:
    # Parsed here, since only some versions of python-multipart give it in lower case.
    return content_type.partition(";")[0].strip(" \t").lower()


def is_json(content_type: str) -> bool:
    return media_type(content_type).endswith(("/json", "+json"))


def member(document: Any, steps: tuple[str, ...]) -> object:
    """Return what the steps of a JSON Pointer lead to, or None if the document lacks it."""
    try:
        for step in steps:
            document = document[int(step)] if isinstance(document, list) else document[step]
    except (ValueError, LookupError, TypeError):
        return None
    return document


class Part(NamedTuple):
    """One field of a multipart form. Text holds bytes as Latin-1."""

    name: str
    headers: list[tuple[str, str]]
    content: bytearray


def multipart_parts(content_type: str, body: bytes) -> list[Part]:
    """Raises ValueError unless the body is whole."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if boundary is None:
        raise ValueError("the boundary is not named")
    return _Multipart(boundary, body).parts


class _Multipart:
    """Parses a multipart body into `parts`, through python-multipart's callbacks."""

    def __init__(self, boundary: bytes, body: bytes) -> None:
        self.parts: list[Part] = []
        self._ended = False
        self._name, self._value, self._content = bytearray(), bytearray(), bytearray()
        self._headers: list[tuple[str, str]] = []
        MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._content.extend(data[start:end]),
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
        self.parts.append(Part(name, self._headers, self._content))
        self._headers, self._content = [], bytearray()

    def _end(self) -> None:
        self._ended = True
