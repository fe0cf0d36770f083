"""Builds a key from the body fields and headers that `key=` names. This is a stored format."""

import json
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from urllib.parse import parse_qsl

from semel._middleware.headers import header_names
from semel._middleware.http import bodies
from semel._middleware.http.request import Request, parse_key
from semel._middleware.refusals import Problem, Refusal
from semel._values.keys import key_text
from semel.fingerprint import parse_pointers
from semel.limits import KEY_CHARACTERS


class KeyFields:
    """Reads a key from a request, by one JSON Pointer or a list of pointers and header names.

    The values of a list are joined.
    """

    def __init__(self, key: object) -> None:
        names = [key] if isinstance(key, str) else key
        if not (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)):
            raise TypeError(
                "key must be a JSON Pointer, a list of pointers and header names, or a function "
                "of the request and its body"
            )
        if not names:
            raise ValueError("key must not be an empty list")
        self.names: Sequence[str] = names
        # A name on its own is likelier to be a pointer that lacks its slash than a header.
        pointers = names if isinstance(key, str) else [n for n in names if n.startswith("/")]
        self._steps = {pointer: _steps(pointer) for pointer in pointers}
        self.headers = header_names("key", [name for name in names if name not in self._steps])

    def read(self, request: Request, content: bytes) -> str | None:
        """Return the key, or None if the request lacks a part of it."""
        document = document_of(request, content) if self._steps else None
        parts = []
        for name in self.names:
            if name in self._steps:
                part = checked_key(bodies.member(document, self._steps[name]))
            else:
                value = request.header(name.lower())
                part = None if value is None else parse_key(value, name)
            if part is None:
                return None
            parts.append(part)
        return parts[0] if len(parts) == 1 else joined(parts)


def checked_key(found: object) -> str | None:
    """Spell what was found in a body as a key, or refuse it."""
    if found is None:
        return None
    try:
        key = key_text("key", found)
    except ValueError:
        key = ""
    if not key.strip() or len(key) > KEY_CHARACTERS or not key.isprintable():
        raise Refusal(
            Problem.KEY_MALFORMED,
            f"The body's key must be a whole number, or 1 to {KEY_CHARACTERS} printable "
            "characters.",
        )
    return key


def joined(parts: Sequence[str]) -> str:
    """Return one key that no other list of parts gives."""
    key = ":".join(part.replace("%", "%25").replace(":", "%3A") for part in parts)
    return key if len(key) <= KEY_CHARACTERS else sha256(key.encode()).hexdigest()


def _steps(pointer: str) -> tuple[str, ...]:
    try:
        return parse_pointers([pointer])[0]
    except ValueError:
        raise ValueError(f'key must be a JSON Pointer such as "/id", not {pointer!r}') from None


def document_of(request: Request, content: bytes) -> object:
    """Return the body as a JSON document. A form becomes an object with a member for each field."""
    if not content:
        return None
    # Whatever its Content-Type: Amazon SNS sends JSON as text, and `curl -d` sends it as a form.
    with suppress(ValueError, RecursionError):
        return json.loads(content)
    try:
        fields = _form_fields(request.header("content-type") or "", content)
    except ValueError:
        raise Refusal(
            Problem.BODY_UNREADABLE, "The key is in the body, which must be JSON or a form."
        ) from None
    form: dict[str, object] = {}
    for name, value in fields:
        text = value.decode(errors="surrogateescape")
        # Frameworks differ in which of two values they give the app, so those are no key.
        form[name] = text if form.get(name, text) == text else []
    return form


def _form_fields(content_type: str, content: bytes) -> Sequence[tuple[str, bytes | bytearray]]:
    match bodies.media_type(content_type):
        case bodies.URLENCODED:
            pairs = parse_qsl(content.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
            return [(_utf8(name), value.encode("latin-1")) for name, value in pairs]
        case bodies.MULTIPART:
            parts = bodies.multipart_parts(content_type, content)
            return [(_utf8(part.name), part.content) for part in parts]
    raise ValueError("it is not a form")


def _utf8(text: str) -> str:
    return text.encode("latin-1").decode(errors="surrogateescape")
