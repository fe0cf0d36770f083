"""The Python client's driver."""

import asyncio
import json
import logging
import os
import sys
from typing import Any

import psycopg

import semel

Message = dict[str, Any]


class CardDeclined(Exception):
    data: dict[str, Any]


class NotSent(Exception):
    pass


def say(call: str, event: str, **fields: object) -> None:
    print(json.dumps({"call": call, "event": event, **fields}), flush=True)


class Driver:
    """Reads commands, and runs each call as a task whose work does what later commands say."""

    def __init__(self) -> None:
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self.inboxes: dict[str, asyncio.Queue[Message]] = {}

    async def serve(self) -> None:
        while line := await asyncio.to_thread(sys.stdin.readline):
            command = json.loads(line)
            call = command["call"]
            match command["do"]:
                case "open":
                    self.open(command)
                case "close":
                    await self.client.close()
                    say(call, "closed")
                case "once":
                    self.inboxes[call] = asyncio.Queue()
                    self.tasks[call] = asyncio.create_task(self.report(call, command))
                case "derive_key":
                    names = (command[name] for name in ("namespace", "scope", "key", "step"))
                    say(call, "downstream_key", key=semel.downstream_key(*names))
                case "cancel":
                    self.tasks[call].cancel()
                    await asyncio.sleep(0)
                case _:
                    self.inboxes[call].put_nowait(command)

    def open(self, command: Message) -> None:
        for name in [name for name in os.environ if name.startswith("SEMEL_")]:
            del os.environ[name]
        os.environ.update(command["env"])
        self.client = semel.AsyncClient(
            timeout=command["timeout_ms"] / 1000, record_timeout=command["record_timeout_ms"] / 1000
        )

    async def report(self, call: str, command: Message) -> None:
        try:
            say(call, "returned", value=json.dumps(await self.once(call, command), default=repr))
        except asyncio.CancelledError:
            say(call, "raised", error="Cancelled")
        except semel.StoredError as error:
            stored = {"type": error.type_name, "message": error.message}
            say(call, "raised", error="StoredError", data=json.dumps(error.data), **stored)
        except semel.SemelError as error:
            value = json.dumps(error.value) if error.unrecorded else None
            say(
                call, "raised", error=type(error).__name__, unrecorded=error.unrecorded, value=value
            )
        except (CardDeclined, NotSent, TimeoutError):
            say(call, "raised", error="WorkError")

    async def once(self, call: str, command: Message) -> Any:
        async def reconcile() -> Any:
            return await self.work(call, "reconcile", semel.current())

        options: dict[str, Any] = {
            name: command[f"{name}_ms"] / 1000
            for name in ("lease", "wait")
            if f"{name}_ms" in command
        }
        if "labels" in command:
            options["labels"] = command["labels"]
        if "receipt" in command:
            options["receipt"] = "database"
        elif command["on_unknown"] == "reconcile":
            options["reconcile"] = reconcile
        else:
            options["on_unknown"] = command["on_unknown"]

        @self.client.idempotent(
            command["operation"],
            key=lambda: command["key"],
            scope=command["scope"],
            payload=lambda: json.loads(command["payload"]),
            retry_on=NotSent,
            final_on=CardDeclined,
            error_data=lambda error: error.data,
            **options,
        )
        async def protected(database: Any) -> Any:
            return await self.work(call, "work", semel.current(), database)

        if "receipt" not in command:
            return await protected(None)
        async with await psycopg.AsyncConnection.connect(command["receipt"]) as database:
            return await protected(database)

    async def work(self, call: str, event: str, attempt: Any, database: Any = None) -> Any:
        saved = attempt.checkpoint and json.dumps(attempt.load_checkpoint())
        doubt = attempt.previous_unknown
        say(call, event, attempt=attempt.attempt, previous_unknown=doubt, checkpoint=saved)
        while True:
            try:
                command = await self.inboxes[call].get()
            except asyncio.CancelledError:
                continue  # The runner says whether the work stops.
            match command["do"]:
                case "return":
                    return json.loads(command["value"])
                case "return_unstorable":
                    return object()
                case "nothing_happened":
                    return semel.NOTHING_HAPPENED
                case "raise":
                    raise _error(command)
                case "stop":
                    raise asyncio.CancelledError
                case "sql":
                    await database.execute(command["statement"])
                    say(call, "executed")
                case "downstream_key":
                    say(call, "downstream_key", key=attempt.downstream_key(command["step"]))
                case "await_lease_lost":
                    while not attempt.lease_lost:
                        await asyncio.sleep(0.01)
                    say(call, "lease_lost")
                case "checkpoint":
                    try:
                        await attempt.asave_checkpoint(json.loads(command["value"]))
                        say(call, "saved")
                    except semel.SemelError as error:
                        say(call, "not_saved", error=type(error).__name__)


def _error(command: Message) -> Exception:
    if command["kind"] != "final":
        return NotSent() if command["kind"] == "retryable" else TimeoutError("a secret")
    error = CardDeclined(command["message"])
    error.data = json.loads(command["data"])
    return error


if __name__ == "__main__":
    logging.getLogger("semel").disabled = True
    asyncio.run(Driver().serve())
