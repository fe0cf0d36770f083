"""Reads and writes one key's receipt, and completes the key from it.

Routes and functions share this.

The receipt is written last in its transaction. So an owner that stalls in the middle of its work
does not block its successor, and finds the successor's receipt in its way when it wakes.
"""

import os
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from semel._attempt import after
from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._transport import wire
from semel._values import keys
from semel.errors import MismatchError, OutcomeUnknownError
from semel.model import Result
from semel.receipts import _format
from semel.receipts._database import Database, Row

REFUSED = Ending("retryable", message="its receipt refused it", unbind=True)
"""The ending when the receipt cannot be read before the work, or is for another payload.

A key that Semel had forgotten must not stay tied to a payload that its receipt does not match.
"""

_sandboxes: list[str] = []


@contextmanager
def isolated() -> Iterator[None]:
    """Receipts that are written inside the block are found only inside it. For test fixtures."""
    _sandboxes.append(name := str(uuid.uuid4()))
    try:
        yield
    finally:
        _sandboxes.remove(name)


def receipt_id(namespace: str, scope: str, key: str) -> bytes:
    return keys.digest("semel.receipt.v1", namespace, scope, key, *_sandboxes[-1:])


class Receipt:
    """Reads and writes the row of one attempt's key, in whatever transaction it is given.

    An open receipt has no result yet. It says that a route has committed, so must not run again.
    """

    def __init__(self, attempt: Lifecycle) -> None:
        self._attempt = attempt
        self._found = False
        self.id = receipt_id(attempt.namespace, attempt.scope, attempt.key)

    async def find(self, database: Database, *, latest: bool = False) -> Result | None:
        """Returns the stored result. `latest` looks past the snapshot of an open transaction."""
        row = await database.first("read_latest" if latest else "read", {"id": self.id})
        return None if row is None else self.result_in(row)

    async def await_predecessor(self, database: Database) -> Result | None:
        """`find`, after a trial insert that the caller must roll back.

        The insert waits for a receipt that is written but not yet committed. A read would miss
        that one, and the work would run for nothing.
        """
        if await self.insert(database, Result()):
            return None
        return await self.find(database, latest=True)

    def result_in(self, row: Row) -> Result:
        """Returns the result in a receipt's row.

        Raises MismatchError for another payload, and OutcomeUnknownError if the receipt is open.
        """
        fingerprints, result = _format.decode(*row)
        name = self._attempt.name
        if not fingerprints.matches(self._attempt.fingerprints):
            raise MismatchError(f"{name} has a receipt for another payload")
        if result is None:
            raise OutcomeUnknownError(f"{name} has committed, and its receipt has no response")
        self._found = True
        return result

    async def insert(
        self,
        database: Database,
        result: Result | None,
        *,
        row_id: bytes | None = None,
        transaction: int | None = None,
    ) -> bool:
        """Adds the row, as open if `result` is None. False means that one is there already, or
        that the Postgres `transaction` has been rolled back."""
        attempt = self._attempt
        row = {
            **self._columns(result),
            "id": row_id or self.id,
            "namespace": attempt.namespace,
            "scope": attempt.scope,
            "key": attempt.key,
            "fingerprint": attempt.fingerprints.basic,
            "transaction": transaction,
        }
        return bool(await database.query("insert_if_absent", row))

    async def update_own(self, database: Database, result: Result | None) -> bool:
        """Puts the result in the open receipt of this attempt. False means that there is none."""
        row = {**self._columns(result), "id": self.id, "own": self._open}
        return bool(await database.query("update_own", row))

    def _columns(self, result: Result | None) -> dict[str, object]:
        if result is None:
            return {"version": _format.OPEN, "result": self._open}
        encoded = _format.encode(wire.within_limits(result), self._attempt.fingerprints.strict)
        return {"version": _format.VERSION, "result": encoded}

    @cached_property
    def _open(self) -> bytes:
        """This attempt's open receipt, with random bytes to tell it from a rival's."""
        return _format.encode(Result(body=os.urandom(16)), self._attempt.fingerprints.strict)

    def needs_no_wait(self, seconds: float, *, enclosed: bool) -> bool:
        """Whether a caller may go on while its Complete is sent, and not wait `seconds` for it.

        Its receipt has committed, so no result can be lost. But a retry that overtakes the Complete
        finds the key in progress, so retries must wait at least as long as the caller would have.
        In a sandbox the caller always waits, so that a test's next line races with nothing.
        """
        if enclosed or self._found or _sandboxes:
            return False
        options = self._attempt.options
        return options.after is None and options.wait >= seconds

    async def complete(
        self,
        result: Result,
        record: Callable[[Ending], Awaitable[None]],
        *,
        enclosed: bool = False,
        value: Callable[[], object] | None = None,
    ) -> None:
        """Finishes the key, once its receipt has committed or was found. Every such path ends here.

        `enclosed` means that it was written in a transaction that the caller has yet to commit.
        The attempt holds a success back until then. `value` gives `after=` its argument, where that
        is not the result itself.
        """
        self._attempt.result_comes_from("receipt" if self._found else "work")
        if enclosed and result.failed and self._attempt.previous_unknown:
            # If the caller rolls back, nothing shuts out the earlier attempt.
            await record(Ending("unknown", message="an earlier attempt may still commit"))
        else:
            if not result.failed:
                await self._run_after(result, value or (lambda: result), record, enclosed)
            await record(Ending.of(result))

    async def _run_after(
        self,
        result: Result,
        value: Callable[[], object],
        record: Callable[[Ending], Awaitable[None]],
        enclosed: bool,
    ) -> None:
        attempt, function = self._attempt, self._attempt.options.after
        # Such a key finished long ago, and its receipt has nothing to give the function.
        forgotten = self._found and result.omitted and not attempt.previous_unknown
        if function is None or forgotten:
            return
        try:
            call = after.After(attempt.driver, attempt, partial(function, value()))
            if enclosed and attempt.writes is not None and attempt.writes.any_open():
                attempt.after = call
            else:
                await call.run()
        except Exception as error:
            await record(after.failed(error))
            raise
        except BaseException as error:  # Cancellation and exit do not wait.
            attempt.end_later(after.failed(error))
            raise
