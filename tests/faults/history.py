"""What callers asked and what they were told.

A caller writes each call down before it sends it, so the history of a killed caller is whole.
Times are seconds on the machine's monotonic clock, which all its processes share.
"""

import math
import time
from collections.abc import Iterable
from enum import StrEnum, auto
from pathlib import Path

import msgspec
from msgspec import Struct


class Kind(StrEnum):
    CLAIM = auto()
    COMPLETE = auto()
    FAIL_FINAL = auto()
    FAIL_RETRYABLE = auto()
    FAIL_UNKNOWN = auto()
    RENEW = auto()
    LOOKUP = auto()
    # An operator replaces a finished key's result with `result`, which may be ERASED.
    EDIT = auto()
    # An operator gives `result` to the `attempt` that is in doubt.
    RESOLVE = auto()
    # A caller takes back the Claim with `attempt_id`, whose answer it never heard.
    WITHDRAW = auto()


class Status(StrEnum):
    # Answers to a Claim. EXPIRED answers a Lookup too.
    ACQUIRED = auto()
    REPLAY = auto()
    IN_PROGRESS = auto()
    MISMATCH = auto()
    EXPIRED = auto()
    HELD = auto()
    # Answers to a Lookup.
    ABSENT = auto()
    STARTED = auto()
    COMPLETED = auto()
    FAILED = auto()
    UNKNOWN = auto()
    # Answers to an owner.
    OK = auto()
    LEASE_LOST = auto()
    ALREADY_FINISHED = auto()
    # The server refused to run it.
    OVERLOADED = auto()
    # It may have taken effect, may do so later, or may never.
    NO_ANSWER = auto()
    # An error that no fault excuses. `result` holds its reason.
    ERROR = auto()


class Key(Struct, frozen=True, array_like=True, gc=False):
    namespace: str
    scope: str
    key: str


class Request(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    kind: Kind
    key: Key
    token: str = ""
    result: str = ""
    lease: float = 0.0
    # A checkpoint's sequence. Zero is none.
    checkpoint: int = 0
    fingerprint: str = ""
    attempt_id: str = ""
    on_unknown: str = "retry"
    wait: float = 0.0
    attempt: int = 0


class Answer(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    status: Status
    attempt: int = 0
    result: str = ""
    token: str = ""
    previous_unknown: bool = False
    checkpoint: int = 0


class Operation(Struct, gc=False):
    request: Request
    answer: Answer
    sent: float
    # Infinite without an answer.
    received: float
    server: int = 0


NO_ANSWER = Answer(Status.NO_ANSWER)
# Stands for a result whose body is gone.
ERASED = "erased"


class _Sent(Struct, tag="sent", array_like=True):
    call: int
    at: float
    server: int
    requests: list[Request]


class _Answered(Struct, tag="answered", array_like=True):
    call: int
    at: float
    answers: list[Answer]


class Recorder:
    """Appends one process's calls to a file of JSON lines."""

    def __init__(self, path: Path) -> None:
        self.answered = 0
        self._file = path.open("xb", buffering=0)
        self._calls = 0

    def sending(self, server: int, requests: list[Request]) -> int:
        self._calls += 1
        self._write(_Sent(self._calls, time.monotonic(), server, requests))
        return self._calls

    def received(self, call: int, answers: list[Answer]) -> None:
        self._write(_Answered(call, time.monotonic(), answers))
        self.answered += sum([is_decision(answer) for answer in answers])

    def close(self) -> None:
        self._file.close()

    def _write(self, line: _Sent | _Answered) -> None:
        self._file.write(msgspec.json.encode(line) + b"\n")


def is_decision(answer: Answer) -> bool:
    return answer.status not in (Status.NO_ANSWER, Status.OVERLOADED, Status.ERROR)


def read(paths: Iterable[Path]) -> list[Operation]:
    decode = msgspec.json.Decoder(_Sent | _Answered).decode
    operations: list[Operation] = []
    for path in paths:
        open_calls: dict[int, list[Operation]] = {}
        with path.open("rb") as file:
            # A kill can cut the last line short. Nothing was done on the strength of that line.
            for line in (decode(text) for text in file if text.endswith(b"\n")):
                if isinstance(line, _Sent):
                    open_calls[line.call] = [
                        Operation(request, NO_ANSWER, line.at, math.inf, line.server)
                        for request in line.requests
                    ]
                    operations += open_calls[line.call]
                    continue
                for operation, answer in zip(open_calls.pop(line.call), line.answers, strict=True):
                    if answer.status is not Status.NO_ANSWER:
                        operation.answer, operation.received = answer, line.at
    return operations
