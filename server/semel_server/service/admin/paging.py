"""The size limits and page tokens of the admin calls that scan a namespace."""

import re

from semel_server.core import limits
from semel_server.core.record import ID_BYTES, namespace_prefix
from semel_server.service.fields import invalid
from semel_server.service.survey import KEY_HASH, IdRange

# A page ends once it has read this much, whatever it has found.
PAGE_ROWS = 5000
PAGE_BYTES = 16 * limits.MIB

FOREIGN_TOKEN = "page_token must come from an earlier page of the same request"


def is_full(rows: int, size: int) -> bool:
    return rows >= PAGE_ROWS or size >= PAGE_BYTES


def remaining(spans: list[IdRange], namespace: str, token: str) -> list[IdRange]:
    """The id ranges that are left to read after a page token.

    A token is the last id that was read, so it can only narrow the ranges.
    """
    if token and not re.fullmatch(f"{namespace_prefix(namespace).hex()}[0-9a-f]{{56}}", token):
        raise invalid(FOREIGN_TOKEN)
    done = bytes.fromhex(token)
    return [IdRange(max(span.after, done), span.before) for span in spans if span.before > done]


def token_before(record_id: bytes) -> str:
    return (int.from_bytes(record_id) - 1).to_bytes(ID_BYTES).hex()


def progress(token: str) -> float:
    """The share of a scan that is done. Ids are hashes, so the last id read shows it."""
    return int.from_bytes(bytes.fromhex(token)[KEY_HASH]) / 2**64 if token else 1.0
