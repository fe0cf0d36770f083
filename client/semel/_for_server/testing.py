"""The parts of the transport that the `semel_sandbox` fixture replaces."""

from semel._transport import wire
from semel._transport.call import Call
from semel._transport.scheduler import Scheduler
from semel._transport.sender import Transport
from semel._transport.session import Session, redirect
from semel._transport.sync_async import finish
from semel.receipts._receipt import isolated as isolated_receipts

__all__ = [
    "Call",
    "Scheduler",
    "Session",
    "Transport",
    "finish",
    "isolated_receipts",
    "redirect",
    "wire",
]
