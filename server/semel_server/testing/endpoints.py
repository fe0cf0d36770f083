"""Sends one request in each of the ways that it gets repeated, and counts its effects."""

import asyncio
import inspect
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from semel.errors import InProgressError, OutcomeUnknownError
from semel_server.testing.faults import Faults

_SHOWN_CHARACTERS = 300
# What a duplicate may get while the first request runs, or after its outcome was lost.
_CONFLICT = 409


@dataclass
class EndpointResponse:
    """A test client's response, a function's value, or the error that either raised."""

    status: int | None = None
    body: object = None
    error: Exception | None = None

    @classmethod
    def of(cls, value: Any) -> "EndpointResponse":
        status = getattr(value, "status_code", None)
        if not isinstance(status, int):
            return cls(body=value)
        # Flask's, Django's and then httpx's. A streamed handler ends only once it has been read.
        for reader in ("get_data", "getvalue"):
            if hasattr(value, reader):
                return cls(status, getattr(value, reader)())
        return cls(status, value.content)

    @property
    def succeeded(self) -> bool:
        return self.error is None and (self.status is None or self.status < 400)

    def __str__(self) -> str:
        shown = repr(self.body if self.error is None else self.error)[:_SHOWN_CHARACTERS]
        return shown if self.status is None else f"{self.status} {shown}"


class EndpointCheck:
    """Checks that an endpoint has one effect for each key, however a request is repeated.

    Requests go one at a time from the test's own thread, which every test client allows, and which
    keeps a Django TestCase's rows in view. The sandbox makes two overlap by holding back the first
    one's ending.
    """

    def __init__(
        self,
        send: Callable[[str, Any], object],
        count: Callable[[], int | Awaitable[int]],
        faults: Faults,
        settle: Callable[[], None],
        *,
        awaits: bool,
    ) -> None:
        self._send = send
        self._count = count
        self._faults = faults
        self._block_until_settled = settle
        self._awaits = awaits

    async def run(self, body: object, changed: object) -> None:
        if changed == body:
            raise ValueError("changed= must differ from body=, or be None")
        await self._repeat(body, changed)
        await self._overlap(body)
        await self._lose_response(body)

    async def _repeat(self, body: object, changed: object) -> None:
        await self._new_key()
        first = await self._first(body)
        await self._settle()
        duplicate = await self._again("a duplicate", body)
        if not self._claimed:
            raise AssertionError("the endpoint is not protected: it never asked Semel for a key")
        _expect(duplicate == first, "a duplicate", duplicate, f"the first answer, {first}")
        if changed is not None:
            answer = await self._again("a changed body", changed)
            _expect(not answer.succeeded, "a changed body", answer, "a refusal")

    async def _overlap(self, body: object) -> None:
        case = "a concurrent duplicate"
        await self._new_key()
        with self._faults.endings_withheld():
            first = await self._first(body)
            duplicate = await self._ask(body)
        await self._expect_one_effect(case)
        allowed = duplicate == first or _is_conflict(duplicate)
        _expect(allowed, case, duplicate, f"a conflict or the first answer, {first}")
        case = "a retry after a concurrent duplicate"
        retry = await self._again(case, body)
        _expect(retry == first, case, retry, f"the first answer, {first}")

    async def _lose_response(self, body: object) -> None:
        case = "a retry after a lost response"
        await self._new_key()
        with self._faults.results_lost():
            await self._ask(body)
            await self._expect_one_effect("a request with a new key")
        advice = 'Give the provider a downstream key, or use receipt= or on_unknown="hold"'
        retry = await self._again(case, body, advice)
        _expect(retry.succeeded or _is_conflict(retry), case, retry, "a success or a conflict")

    async def _new_key(self) -> None:
        self._key = str(uuid.uuid4())
        self._before = await self._effects()
        self._claims_before = self._faults.claims

    @property
    def _claimed(self) -> bool:
        return self._faults.claims > self._claims_before

    async def _first(self, body: object) -> EndpointResponse:
        answer = await self._ask(body)
        if answer.error is not None:
            raise answer.error
        _expect(answer.succeeded, "a request with a new key", answer, "a success")
        if (effects := await self._effects() - self._before) != 1:
            raise AssertionError(f"a request with a new key changed count() by {effects}, not 1")
        return answer

    async def _again(self, case: str, body: object, advice: str = "") -> EndpointResponse:
        answer = await self._ask(body)
        await self._expect_one_effect(case, advice)
        return answer

    async def _ask(self, body: object) -> EndpointResponse:
        try:
            value = await self._invoke(self._send, self._key, body)
        except Exception as error:
            return EndpointResponse(error=error)
        return EndpointResponse.of(value)

    async def _effects(self) -> int:
        return int(await self._invoke(self._count))

    async def _invoke(self, function: Callable[..., Any], *arguments: object) -> Any:
        value = function(*arguments)
        if self._awaits and inspect.isawaitable(value):
            return await value
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError("an async test client or counter needs `await acheck_endpoint(...)`")
        return value

    async def _settle(self) -> None:
        if self._awaits:
            await asyncio.to_thread(self._block_until_settled)
        else:
            self._block_until_settled()

    async def _expect_one_effect(self, case: str, advice: str = "") -> None:
        await self._settle()
        if (effects := await self._effects() - self._before) != 1:
            if not self._claimed:
                advice = "The endpoint is not protected: it never asked Semel for a key"
            problem = f"after {case}, one key had {effects} effects"
            raise AssertionError(f"{problem}. {advice}" if advice else problem)


def _is_conflict(answer: EndpointResponse) -> bool:
    return answer.status == _CONFLICT or isinstance(
        answer.error, InProgressError | OutcomeUnknownError
    )


def _expect(holds: bool, case: str, answer: EndpointResponse, wanted: str) -> None:
    if not holds:
        raise AssertionError(f"{case} got {answer}, and should get {wanted}") from answer.error
