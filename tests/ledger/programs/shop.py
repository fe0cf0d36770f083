"""What the Python applications share: their settings, their notes and the provider's client."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import semel
from tests.ledger.programs.taps import names, note, tap_client
from tests.ledger.timings import RECORD_TIMEOUT, TIMEOUT

TIMEOUTS = {"timeout": TIMEOUT, "record_timeout": RECORD_TIMEOUT}
UNATTENDED = bool(os.environ["LEDGER_UNATTENDED"])
"""No customer asks twice, so a queue must not drop a message whose key is held."""
_PROVIDER = os.environ["LEDGER_PROVIDER"]

tap_client()


class ProviderError(Exception):
    pass


@contextmanager
def noted() -> Iterator[None]:
    """Goes around a handler's work."""
    work = semel.current()
    about = *names(work.scope, work.key), work.attempt
    note("reran" if work.previous_unknown else "began", *about)
    try:
        yield
    except ProviderError:
        note("failed", *about)
        raise
    note("finished", *about)


def call_provider(step: str, payment: str, key: str = "-") -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_PROVIDER)
        connection.sendall(f"{step} {payment} {key}\n".encode())
        return _effect(connection.recv(100))


async def acall_provider(step: str, payment: str, key: str = "-") -> str:
    reader, writer = await asyncio.open_unix_connection(_PROVIDER)
    try:
        writer.write(f"{step} {payment} {key}\n".encode())
        return _effect(await reader.read(100))
    finally:
        writer.close()


def _effect(answer: bytes) -> str:
    if answer == b"error":
        raise ProviderError
    return answer.decode()
