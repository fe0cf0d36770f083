"""What makes load: a Python worker, several of them at once, or pgbench."""

import json
import re
import resource
import select
import statistics
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import psycopg

from benchmarks.daemons import python
from benchmarks.drivers import RESULT_BYTES
from benchmarks.rows import LANGUAGES, Load
from benchmarks.stacks import cpu_seconds
from sdks.builds import driver_command
from semel_server.loadgen import random_result
from tests.support import janitor
from tests.support.daemon import run
from tests.support.programs import program

T = TypeVar("T")

_PATIENCE = 120


class Callers(Protocol):
    def warm(self, load: Load, seconds: float) -> None: ...

    def measure(self, load: Load, seconds: float) -> dict[str, float]: ...

    def cpu_seconds(self) -> float: ...


@contextmanager
def callers(system: str, driver: str, address: str) -> Iterator[Callers]:
    """On a clean exit, checks that the system did the work that it was credited with."""
    if system == "pgbench":
        pgbench = _Pgbench(address)
        yield pgbench
        pgbench.verify()
    else:
        with ExitStack() as stack:
            workers = _Workers(lambda: stack.enter_context(_worker(system, driver, address)))
            yield workers
            workers.verify(shares_count=driver not in LANGUAGES)


@contextmanager
def _worker(system: str, driver: str, address: str) -> Iterator["_Worker"]:
    if driver in LANGUAGES:
        command = [*driver_command(driver, "benchmark"), system, address]
    else:
        command = [*python("benchmarks.worker", system), system, driver, address]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        janitor.watch(process.pid)
        try:
            yield _Worker(f"{system} {driver}", process)
        finally:
            process.kill()


class _Worker:
    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self._name = name
        self._process = process

    def warm(self, load: Load, seconds: float) -> None:
        self.ask("warm", load.callers, load.replay, seconds, seconds=seconds)

    def measure(self, load: Load, seconds: float) -> dict[str, float]:
        return dict(self.ask("measure", load.callers, load.replay, seconds, seconds=seconds))

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._process.pid)

    def ask(self, *request: object, seconds: float = 0) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=requests, flush=True)
        if not select.select([replies], [], [], seconds + _PATIENCE)[0]:
            raise TimeoutError(f"{self._name}: the callers stopped answering")
        if not (reply := replies.readline()):
            raise RuntimeError(f"{self._name}: the callers failed, as printed above")
        return json.loads(reply)


class _Workers:
    """As many worker processes as a load asks for. Each starts when it is first needed."""

    def __init__(self, start: Callable[[], _Worker]) -> None:
        self._start = start
        self._workers: list[_Worker] = []

    def warm(self, load: Load, seconds: float) -> None:
        if not self._workers and load.processes > 1:
            self.warm(replace(load, processes=1), 0.01)  # DBOS's first process makes its tables.
        self._workers += [self._start() for _ in range(load.processes - len(self._workers))]
        self._together(load, lambda worker: worker.warm(load, seconds))

    def measure(self, load: Load, seconds: float) -> dict[str, float]:
        samples = self._together(load, lambda worker: worker.measure(load, seconds))
        return {
            name: (statistics.median if name.endswith("_ms") else sum)([s[name] for s in samples])
            for name in samples[0]
        }

    def cpu_seconds(self) -> float:
        return sum(worker.cpu_seconds() for worker in self._workers)

    def verify(self, *, shares_count: bool) -> None:
        """With `shares_count`, each is told of all the keys: a service counts everyone's runs."""
        keys = [sum(worker.ask("keys") for worker in self._workers)] if shares_count else []
        for worker in self._workers:
            worker.ask("verify", *keys)

    def _together(self, load: Load, step: Callable[[_Worker], T]) -> list[T]:
        with ThreadPoolExecutor(load.processes) as pool:
            return list(pool.map(step, self._workers[: load.processes]))


class _Pgbench:
    def __init__(self, url: str) -> None:
        self._url = url
        self._calls = 0
        self._rate = 0.0
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE calls (id bigint PRIMARY KEY, result text)")

    def warm(self, load: Load, seconds: float) -> None:
        self._rate = 0.0
        for _ in range(2):
            self._rate = self.measure(load, seconds / 2)["rate"]

    def measure(self, load: Load, seconds: float) -> dict[str, float]:
        # A count, because --time takes whole seconds and spends part of them on connecting.
        return self._run(load, max(10, round(self._rate * seconds / load.callers)))

    def cpu_seconds(self) -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def verify(self) -> None:
        with psycopg.connect(self._url) as connection:
            [(stored,)] = connection.execute("SELECT count(result) FROM calls").fetchall()
        if stored < self._calls:
            raise RuntimeError(f"pgbench reported {self._calls} calls and stored {stored}")

    def _run(self, load: Load, transactions: int) -> dict[str, float]:
        output = run(
            Path(program("postgres")).resolve().with_name("pgbench"),
            "--no-vacuum",
            "--protocol=prepared",
            f"--file={Path(__file__).with_name('sql') / 'pgbench.sql'}",
            f"--define=result={random_result(RESULT_BYTES + 2)}",
            f"--client={load.callers}",
            f"--jobs={min(load.callers, 2)}",
            f"--transactions={transactions}",
            self._url,
        )
        [calls] = re.findall(r"actually processed: (\d+)", output)
        [rate] = re.findall(r"tps = ([\d.]+)", output)
        self._calls += int(calls)
        return {"calls": int(calls), "rate": float(rate)}
