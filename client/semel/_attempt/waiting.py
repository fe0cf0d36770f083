"""Waits for a call with a timeout. The call itself goes on after the timeout."""

import asyncio
from contextlib import suppress
from typing import Any

from semel._transport.call import Call
from semel._transport.sender import Transport
from semel._transport.sync_async import Driver


async def wait_at_most(
    driver: Driver, transport: Transport, call: Call[Any], seconds: float
) -> None:
    """Returns when a call that has started is done, or after `seconds`."""
    if driver.suspends:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await transport.wait_async(call)
    else:
        transport.wait(call, seconds)


async def run_at_most(transport: Transport, call: Call[Any], seconds: float) -> None:
    """Sends a call, and returns when it is done, or after `seconds`."""
    done = transport.run_async(call)

    def give_up() -> None:
        if not done.done():
            done.set_result(None)

    timer = done.get_loop().call_later(seconds, give_up)
    try:
        await done
    finally:
        timer.cancel()
