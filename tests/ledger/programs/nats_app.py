"""A JetStream consumer under `hold`. The provider gets no key, so a second run charges twice."""

import asyncio
import os
import signal
from contextlib import suppress

import nats
import uvloop

import semel
from tests.ledger.programs import shop
from tests.ledger.programs.taps import note

BATCH = 8
LANES = 4
"""How many batches are handled at once."""
client = semel.AsyncClient(**shop.TIMEOUTS)


async def pay(message):
    with shop.noted():
        await shop.acall_provider("nats", message.data.decode())


async def handle(messages, lane):
    for message in messages:
        note("queued", message.data.decode(), "nats", lane)
    deliveries = await client.consume(
        "nats",
        messages,
        pay,
        key=lambda message: message.data.decode().partition("/")[2],
        scope=lambda message: message.data.decode().partition("/")[0],
        payload=lambda message: message.data,
        labels=lambda message: {"order": message.data.decode().partition("/")[2]},
        on_unknown="hold",
    )
    for delivery in deliveries:
        message, payment = delivery.message, delivery.message.data.decode()
        if delivery.action == "redeliver" or (shop.UNATTENDED and delivery.status == "held"):
            await message.nak(delay=1)
        elif delivery.action == "ack":
            note("answered", payment)
            await message.ack()
        else:
            kind = "held" if delivery.status == "held" else "refused"
            note(kind, payment, "nats", delivery.status)
            await message.term()


async def keep_handling(subscription, lane, stop):
    while not stop.is_set():
        with suppress(TimeoutError):
            await handle(await subscription.fetch(BATCH, timeout=1), lane)


async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    broker = await nats.connect(os.environ["NATS_URL"])
    async with asyncio.TaskGroup() as lanes:
        for lane in range(LANES):
            subscription = await broker.jetstream().pull_subscribe_bind("shop", "payments")
            lanes.create_task(keep_handling(subscription, lane, stop))
        print("ready", flush=True)
    await broker.close()


uvloop.run(main())
