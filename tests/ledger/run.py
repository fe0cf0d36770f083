"""One run: starts everything, pays while faults strike, and checks each payment as it ends."""

import asyncio
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvloop

from tests.ledger.apps import App
from tests.ledger.audit import UNATTENDED_COUNTS, WRONG_VERDICT, Books, Record
from tests.ledger.checker import Checker, Problem
from tests.ledger.customers import Customers, CustomersWhoAskOnce
from tests.ledger.faults import FAULTS, Fault, ReconcilersKilled
from tests.ledger.journal import Note, Reader
from tests.ledger.provider import Connection
from tests.ledger.reconcilers import serve_findings, start_reconcilers
from tests.ledger.records import read_records
from tests.ledger.roster import APPS, UNATTENDED, WITH_RETRIES
from tests.ledger.world import World
from tests.support import janitor

OVERLAP = 4
FAULT_GAP = 1.7
"""The mean seconds between the starts of two faults, after the first of each kind."""
STORIES_SHOWN = 3
"""For each application and count. Up to `PROBLEMS_SHOWN` in all get one line."""
PROBLEMS_SHOWN = 100
STORY_LINES = 40


@dataclass
class Plan:
    payments: int = 1000
    faults: int | None = None
    """By default, each of `only` once."""
    seed: int = 1
    apps: Sequence[str] = ()
    only: Sequence[str] = ()
    unattended: bool = False
    """Each customer asks once."""
    reconcilers: bool = True
    """They run only in an unattended run."""
    settle_seconds: float = 180
    """How long an unattended run waits, after its last payment, for every order to be finished."""
    mutant: str = ""
    rate: float | None = None
    """The most payments to begin in a second. By default it grows with `payments`."""
    seconds: float = 1800
    """After this long, no payment or fault begins, and the run has failed."""
    keep: Path | None = None

    def __post_init__(self) -> None:
        self.reconcilers &= self.unattended
        self.apps = self.apps or (UNATTENDED if self.unattended else WITH_RETRIES)
        self.only = self.only or [
            n for n in FAULTS if self.reconcilers or n != ReconcilersKilled.name
        ]
        if "orders" in self.apps and not (self.unattended and "celery" in self.apps):
            raise ValueError("orders needs --unattended, and celery among --apps")


@dataclass
class Report:
    checker: Checker = field(default_factory=Checker)
    unattended: bool = False
    audited: Counter[str] = field(default_factory=Counter)
    """What the audit found."""
    verdicts: Counter[str] = field(default_factory=Counter)
    reconciled: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)
    """The first few."""
    payments: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    seconds: float = 0
    complete: bool = False

    @property
    def passed(self) -> bool:
        return self.complete and not (self.checker.counts.total() or self.audited.total())

    def __str__(self) -> str:
        checker = self.checker
        lines = [
            f"{self.payments.total():,} payments in {self.seconds:.0f} s: {_list(self.payments)}",
            f"{self.faults.total():,} faults: {_list(self.faults)}",
        ]
        of_checker = [
            f"They ended as: {_list(checker.endings)}",
            f"Held for a while, and then answered: {checker.held_for_a_while:,}",
            *(f"In doubt because {why}: {n:,}" for why, n in checker.good_reasons.items()),
            *(f"{n:,} {count}" for count, n in checker.counts.items()),
        ]
        lines += [f"Reconciled: {_list(self.reconciled)}"] if self.unattended else of_checker
        lines += [f"{n:,} {count}" for count, n in self.audited.items()]
        lines += [f"Verdicts: {_list(self.verdicts)}"]
        return "\n".join(lines + ["The run ran out of time."] * (not self.complete))


def run(plan: Plan, say: Callable[[str], None]) -> Report:
    return uvloop.run(_Run(plan, say).run())


class _Run:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._plan = plan
        self._say = say
        self._report = Report(unattended=plan.unattended)
        self._books = Books()
        self._chance = random.Random(plan.seed)
        self._fault_count = len(plan.only) if plan.faults is None else plan.faults
        self._shown: Counter[tuple[str, str]] = Counter()

    async def run(self) -> Report:
        plan = self._plan
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(OVERLAP + 8))
        with ExitStack() as daemons:
            directory = janitor.scratch_directory("ledger")
            daemons.callback(shutil.rmtree, directory)
            self._world = World(daemons, directory, plan.seed, plan.mutant, plan.unattended)
            self._apps = [APPS[name](self._world) for name in plan.apps]
            try:
                async with AsyncExitStack() as clients:
                    await self._start(clients)
                    await self._pay_under_faults()
                    await self._audit()
            finally:
                self._keep_files()
        return self._report

    async def _start(self, clients: AsyncExitStack) -> None:
        world, loop = self._world, asyncio.get_running_loop()
        listener = await loop.create_unix_server(
            lambda: Connection(world.provider), str(world.provider_path), backlog=1024
        )
        clients.callback(listener.close)
        world.start()
        if self._plan.reconcilers:
            await serve_findings(world, clients)
        for app in self._apps:
            app.prepare()
            await app.connect(clients)
            for replica in app.replicas:
                app.start(replica, wait=False)
        if self._plan.reconcilers:
            start_reconcilers(world, self._plan.apps)
        for daemon in world.daemons:
            await asyncio.to_thread(daemon.wait_until_ready)

    async def _pay_under_faults(self) -> None:
        plan, report = self._plan, self._report
        rate = plan.rate or min(max(60, plan.payments / 500), 150 if plan.unattended else 400)
        shares = sum(app.share for app in self._apps)
        kind = CustomersWhoAskOnce if plan.unattended else Customers
        self._customers = [kind(a, rate * a.share / shares, plan.seed) for a in self._apps]
        self._began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            self._paying = True
            tasks.create_task(self._keep_checking())
            faults = tasks.create_task(self._strike_all())

            def enough() -> bool:
                report.complete = self._started() >= plan.payments and faults.done()
                return report.complete or self._out_of_time()

            await asyncio.wait([tasks.create_task(c.pay_until(enough)) for c in self._customers])
            await faults
            self._paying = False
        report.complete &= report.faults.total() == self._fault_count
        report.payments.update({it.app.name: it.started for it in self._customers})
        report.seconds = time.monotonic() - self._began
        assert plan.unattended or report.checker.endings.total() == self._started()

    async def _audit(self) -> None:
        plan, report = self._plan, self._report
        deadline = time.monotonic() + plan.settle_seconds
        records, problems = await self._compare_with_books()
        # A request whose customer has left may still be on its way, so one clean look is too few.
        was_clean = False
        while plan.unattended and (problems or not was_clean) and time.monotonic() < deadline:
            was_clean = not problems
            await asyncio.sleep(2 + len(records) / 5000)
            records, problems = await self._compare_with_books()
        report.audited.update(
            dict.fromkeys(UNATTENDED_COUNTS if plan.unattended else [WRONG_VERDICT], 0)
        )
        report.audited.update(problem.count for problem in problems)
        report.verdicts.update(record.verdict for record in records)
        report.reconciled.update(
            f"{it.operation} ({'not run' if it.result is None else 'finished'})"
            for it in records
            if it.reconciled
        )
        stories: dict[str, list[Note]] = {problem.payment: [] for problem in problems}
        for note in Reader(self._world.journal_path).new_notes() if problems else ():
            stories.get(note.payment, []).append(note)
        for problem in problems:
            self._show(problem._replace(story=stories[problem.payment][:STORY_LINES]))
        for daemon in self._world.daemons:
            assert daemon.running, f"{daemon.name} died by itself:\n{daemon.log()[-2000:]}"

    async def _compare_with_books(self) -> tuple[list[Record], list[Problem]]:
        records = await asyncio.to_thread(read_records, self._world.servers[0].address)
        for app in self._apps:
            await app.note_effects()
        await self._check()
        problems = list(self._books.wrong_verdicts(records))
        if self._plan.unattended:
            problems += self._books.unfinished(records)
        return records, problems

    def _started(self) -> int:
        return sum(customers.started for customers in self._customers)

    def _out_of_time(self) -> bool:
        return time.monotonic() - self._began > self._plan.seconds

    async def _strike_all(self) -> None:
        running: dict[asyncio.Task[None], set[str]] = {}
        await self._wait_for_first_answers()
        due = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for fault, parts, gap in self._draw_faults():
                while len(running) >= OVERLAP or any(parts & busy for busy in running.values()):
                    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running = {task: busy for task, busy in running.items() if task not in done}
                if self._out_of_time():
                    return
                running[tasks.create_task(self._strike(fault))] = parts
                # A fault that had to wait does not delay those after it.
                due = due + gap if gap else time.monotonic()
                await asyncio.sleep(due - time.monotonic())

    async def _wait_for_first_answers(self) -> None:
        async with asyncio.timeout(60):
            while not all(customers.served for customers in self._customers):
                await asyncio.sleep(0.1)

    def _draw_faults(self) -> Iterator[tuple[Fault, set[str], float]]:
        """Gives each fault, the parts that it needs to itself, and the pause after its start.

        Each kind comes once, in every application. Then any kind may, in one application.
        """
        chance, kinds = self._chance, [FAULTS[name] for name in self._plan.only]
        for number in range(self._fault_count):
            own_chance = random.Random(chance.random())
            if number < len(kinds):
                fault = kinds[number](self._world, self._apps, own_chance, sure=True)
                # An outage within another would find no work to strike.
                yield fault, fault.parts() | ({"work"} if fault.is_outage else set()), 0
                continue
            [kind] = chance.choices(kinds, [kind.weight for kind in kinds])
            apps: list[App] = self._apps
            if kind.breaks & {"apps", "provider"}:
                apps = [chance.choice(apps)]
            fault = kind(self._world, apps, own_chance, sure=False)
            yield fault, fault.parts(), chance.uniform(0, 2 * FAULT_GAP)

    async def _strike(self, fault: Fault) -> None:
        name = f"{fault.name} in {','.join(app.name for app in fault.apps)}"
        self._world.journal.note("fault", detail=f"start {name}")
        await asyncio.to_thread(fault.strike)
        self._world.journal.note("fault", detail=f"end {name}")
        self._report.faults[fault.name] += 1

    async def _keep_checking(self) -> None:
        self._reader = Reader(self._world.journal_path)
        progress_due = time.monotonic() + 30
        while self._paying:
            await self._check()
            if time.monotonic() > progress_due:
                progress_due += 30
                self._say(
                    f"{time.monotonic() - self._began:.0f} s: {self._started():,} payments, "
                    f"{self._report.faults.total()} faults, "
                    f"{self._report.checker.counts.total():,} problems"
                )
            await asyncio.sleep(0.05)
        await self._check()

    async def _check(self) -> None:
        world = self._world
        world.signals.note_exits()
        for customers in self._customers:
            await customers.close_ended()
        for note in self._reader.new_notes():
            if note.kind == "stopping":
                world.signals.expect_exit(note.pid)
            elif note.kind in ("answered", "held", "refused") and note.payment in world.waiting:
                with suppress(asyncio.InvalidStateError):
                    world.waiting[note.payment].set_result(note.kind)
            self._books.read(note)
            for problem in () if self._plan.unattended else self._report.checker.read(note):
                self._show(problem)

    def _show(self, problem: Problem) -> None:
        kind = problem.count, problem.payment[2:].rstrip("0123456789")
        self._shown[kind] += 1
        if self._shown[kind] <= STORIES_SHOWN:
            self._say(str(problem))
        elif len(self._report.problems) < PROBLEMS_SHOWN:
            self._say(str(problem._replace(story=[])))
        else:
            return
        self._report.problems.append(problem)

    def _keep_files(self) -> None:
        if keep := self._plan.keep:
            keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._world.journal_path, keep)
            for number, daemon in enumerate(self._world.daemons):
                if daemon.log_file.exists():
                    shutil.copy(daemon.log_file, keep / f"{number}-{daemon.name}.log")


def _list(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {number:,}" for name, number in counts.items())
