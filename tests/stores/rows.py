"""Shorthand for writing to a store."""

from semel_server.core.limits import FOREVER
from semel_server.core.record import ID_BYTES
from semel_server.stores.base import Write

LOWEST, HIGHEST = b"", b"\xff" * (ID_BYTES + 1)


def rid(number):
    return number.to_bytes(ID_BYTES)


def insert(number, body=b"body", *, reap_at=FOREVER, open=False):
    return Write(rid(number), 0, body, reap_at, open)


def replace(number, expected, body=b"new", *, reap_at=FOREVER, open=False):
    return Write(rid(number), expected, body, reap_at, open)


def delete(number, expected):
    return Write(rid(number), expected, None, 0, False)


async def write(store, *writes, version=1):
    """The numbers of the ids that were not written."""
    _, lost = await store.write(writes, version, FOREVER)
    return {int.from_bytes(record_id) for record_id in lost}


async def read(store, *numbers):
    page = await store.read([rid(number) for number in numbers])
    return {int.from_bytes(record_id): tuple(row) for record_id, row in page.rows.items()}


def numbers(page):
    return [int.from_bytes(record_id) for record_id in page.rows]
