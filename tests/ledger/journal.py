"""One file to which every process of a run appends what it does, a line at a time.

Each line is one `write`, so lines never mix, and a killed process loses none.

| Kind | Written by | Means | Detail |
|---|---|---|---|
| opened | customer | a payment begins | the effects that it must have |
| accepted | customer | a queue has its message, which nobody will send again | |
| answered | customer, or a queue's app | it succeeded | its effects' ids, or `-` |
| held | the same | a retry was told that the key is held | |
| refused | the same | a retry was told that it is no true retry | the cause |
| closed | customer | the customer asks no more | `answered`, `held`, `refused` or `gave_up` |
| effect | provider | an effect happened | its id |
| repeat | provider | a call had a key that it knew, and so no effect | |
| granted | Semel's client | the process was given the key | the attempt |
| queued | consumer | the key waits for its turn in a batch | which of the process's batches |
| began, reran | handler | the work starts; `reran` if an earlier one is in doubt | the attempt |
| finished, failed | handler | the work ended | the attempt |
| owned | server | the store shows an open attempt, whose Claim came from `pid` | the attempt |
| heard | server | a Complete reached this server | |
| stopping | run, or a worker | `pid` was asked to stop | the seconds that it must keep trying |
| killed, exited | run | `pid` is about to get SIGKILL; it is gone | |
| serves | run | `pid` is now the service behind a gateway | the gateway's pid |
| fault | run | a fault starts or ends | which |
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Note(NamedTuple):
    time: float
    pid: int
    kind: str
    payment: str = "-"
    step: str = "-"
    """An operation's name, or an effect's."""
    detail: str = "-"


class Journal:
    def __init__(self, path: str | Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(
        self, kind: str, payment: str = "-", step: str = "-", detail: object = "-", pid: int = 0
    ) -> None:
        line = f"{time.monotonic():.4f} {pid or os.getpid()} {kind} {payment} {step} {detail}\n"
        os.write(self._file, line.encode())

    def close(self) -> None:
        os.close(self._file)


class Reader:
    """Follows a journal while it grows."""

    def __init__(self, path: str | Path) -> None:
        self._path = path
        self._offset = 0

    def new_notes(self) -> Iterator[Note]:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                at, pid, *rest = line[:-1].decode().split(" ", 5)
                yield Note(float(at), int(pid), *rest)
