"""Derives wire scopes, key hashes and downstream keys. They are stored, so they never change."""

import hashlib
import uuid
from typing import TypeVar

from semel.errors import InvalidArgumentError

Key = str | int | uuid.UUID
T = TypeVar("T")


def require_scope(scope: T | None) -> T:
    """Raises TypeError if `scope=` was left out, so that no key lacks an account by accident."""
    if scope is None:
        raise TypeError(
            "scope= is required: give the account that the key belongs to, so that nobody gets "
            'another\'s result. scope="" says that keys are unique across all accounts, and keeps '
            "the keys of code that gave no scope"
        )
    return scope


def wire_scope(operation: str, scope: str = "") -> str:
    """Returns the scope that the service sees: `operation`, or `operation:scope`.

    `%` and `:` in the operation are percent-escaped, so no two pairs give the same text.
    """
    if not operation:
        raise InvalidArgumentError("operation must not be empty")
    name = operation.replace("%", "%25").replace(":", "%3A")
    return name + ":" + scope if scope else name


def key_text(name: str, value: object) -> str:
    """Converts a key or a scope to text.

    It takes a str, an int or a UUID. Anything else, such as None, would put strangers on one
    record.
    """
    if type(value) is str:
        return value
    if isinstance(value, str):
        return "".join(value)  # A member of a str enum formats and hashes as its name.
    if isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    if isinstance(value, uuid.UUID):
        return str(value)
    raise InvalidArgumentError(f"{name} must be a str, int or UUID, not {type(value).__name__}")


def key_hash(key: str) -> str:
    """The hash that errors and logs show in place of a key.

    The server's logs and `semel hash` give the same one.
    """
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:16]


def digest(*parts: str) -> bytes:
    """SHA-256 over each part's UTF-8, prefixed by its length in four big-endian bytes."""
    framed = [len(part).to_bytes(4) + part for part in map(str.encode, parts)]
    return hashlib.sha256(b"".join(framed)).digest()


def downstream_key(namespace: str, scope: str, key: Key, step: str) -> str:
    """Returns the UUID (version 8) for one step of one record. `scope` is the wire scope."""
    key = key_text("key", key)
    raw = bytearray(digest("semel.downstream.v1", namespace or "default", scope, key, step)[:16])
    raw[6] = raw[6] & 0x0F | 0x80
    raw[8] = raw[8] & 0x3F | 0x80
    text = raw.hex()
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"
