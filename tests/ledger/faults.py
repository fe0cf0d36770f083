"""The faults. Each runs in a thread, and mends what it broke before it returns."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import ClassVar

from tests.ledger.apps import App
from tests.ledger.timings import LEASE, OUTAGE, RECORD_TIMEOUT, TIMEOUT
from tests.ledger.world import World
from tests.support.daemon import Daemon


class Fault(ABC):
    name: ClassVar[str]
    weight: ClassVar[float]
    """How often a long run draws it."""
    is_outage: ClassVar[bool] = False
    """It stops every payment, so it is rare."""
    breaks: ClassVar[set[str]]
    """Some of `store`, `semel`, `apps`, `provider` and `reconcilers`. No two faults share one."""

    def __init__(self, world: World, apps: list[App], chance: random.Random, sure: bool) -> None:
        """With `sure`, it takes the time to strike running work in each of `apps`."""
        self.world = world
        self.apps = apps
        self.chance = chance
        self.sure = sure

    @abstractmethod
    def strike(self) -> None: ...

    def parts(self) -> set[str]:
        each = self.breaks & {"apps", "provider"}
        return self.breaks - each | {f"{part} {app.name}" for part in each for app in self.apps}

    @contextmanager
    def work_running(self) -> Iterator[None]:
        """Keeps handlers waiting for the provider, so that they finish just after the block."""
        provider, deadline = self.world.provider, time.monotonic() + (10 if self.sure else 0.3)
        with provider.stalled({effect for app in self.apps for effect in app.waits_for}):
            while time.monotonic() < deadline:
                running = {step for step, *_ in provider.unanswered}
                if all(running & app.waits_for for app in self.apps):
                    break
                time.sleep(0.02)
            time.sleep(0.2)
            yield

    def in_each_app(self, act: Callable[[App, Daemon], None], *, together: bool = False) -> None:
        """Acts on all the applications at once, and on each one's replicas in turn or together."""

        def in_turn(app: App, replicas: list[Daemon]) -> None:
            for replica in replicas:
                act(app, replica)

        jobs = [(app, [it]) for app in self.apps for it in app.replicas]
        if not together:
            jobs = [(app, app.replicas) for app in self.apps]
        with ThreadPoolExecutor(len(jobs)) as threads:
            for job in [threads.submit(in_turn, *job) for job in jobs]:
                job.result()

    @contextmanager
    def frozen(self, daemons: list[Daemon], seconds: float) -> Iterator[None]:
        """For the block, and for at least that long."""
        with self.work_running():
            for daemon in daemons:
                daemon.freeze()
        until = time.monotonic() + seconds
        yield
        time.sleep(max(0, until - time.monotonic()))
        for daemon in daemons:
            daemon.thaw()

    def kill_servers(self) -> None:
        with self.work_running():
            for server in self.world.servers:
                self.world.signals.kill(server)

    def start_servers(self) -> None:
        for wait in (False, True):
            for server in self.world.servers:
                server.start(wait=wait)


class PostgresAway(Fault):
    name, weight, breaks = "postgres_away", 1.5, {"store"}
    is_outage = True

    def strike(self) -> None:
        with self.work_running():
            self.world.primary.crash()
        time.sleep(OUTAGE)
        self.world.primary.start()


class StandbyAway(Fault):
    """Commits wait, and then take effect after their callers have gone."""

    name, weight, breaks = "standby_away", 1.5, {"store"}
    is_outage = True

    def strike(self) -> None:
        with self.frozen([self.world.standby], OUTAGE):
            pass


class SemelRestarted(Fault):
    name, weight, breaks = "semel_restarted", 6, {"semel"}

    def strike(self) -> None:
        server = self.chance.choice(self.world.servers)
        self.world.signals.stop(server)
        server.start()


class SemelKilled(Fault):
    name, weight, breaks = "semel_killed", 5, {"semel"}

    def strike(self) -> None:
        server = self.chance.choice(self.world.servers)
        self.world.signals.kill(server)
        server.start()


class SemelPaused(Fault):
    """One server, for less than a lease: nobody can wait for ever for a process that is paused."""

    name, weight, breaks = "semel_paused", 6, {"semel"}

    def strike(self) -> None:
        server = self.chance.choice(self.world.servers)
        with self.frozen([server], self.chance.uniform(TIMEOUT, LEASE - 1)):
            pass


class AllSemelPaused(Fault):
    name, weight, breaks = "all_semel_paused", 0.7, {"semel"}
    is_outage = True

    def strike(self) -> None:
        with self.frozen([*self.world.servers], OUTAGE):
            pass


class SemelAway(Fault):
    """Only the clients know the results."""

    name, weight, breaks = "semel_away", 0.7, {"semel"}
    is_outage = True

    def strike(self) -> None:
        self.kill_servers()
        time.sleep(OUTAGE)
        self.start_servers()


class RollingDeploy(Fault):
    name, weight, breaks = "rolling_deploy", 8, {"apps"}

    def strike(self) -> None:
        self.in_each_app(lambda app, replica: app.deploy(replica))


class WorkerRecycled(Fault):
    name, weight, breaks = "worker_recycled", 20, {"apps"}

    def strike(self) -> None:
        chosen = [self.chance.choice(app.replicas) for app in self.apps]
        self.in_each_app(lambda app, replica: app.recycle(replica) if replica in chosen else None)


class SlowService(Fault):
    """Handlers take longer than the gateway, their customers and their first lease wait."""

    name, weight, breaks = "slow_service", 14, {"provider"}

    def strike(self) -> None:
        with self.work_running():
            time.sleep(LEASE)


class Killed(Fault):
    """Some handlers are running, or have just finished."""

    name, weight, breaks = "killed", 34, {"apps"}

    def strike(self) -> None:
        with self.work_running():
            if at_once := self.sure or self.chance.random() < 0.5:
                self._kill()
        if not at_once:
            time.sleep(self.chance.uniform(0, 0.02))
            self._kill()
        self.in_each_app(lambda app, replica: app.start(replica), together=True)

    def _kill(self) -> None:
        for app in self.apps:
            for replica in app.replicas if self.sure else [self.chance.choice(app.replicas)]:
                app.kill(replica, self.chance)


class KilledInOutage(Fault):
    """Only the servers know the results."""

    name, weight, breaks = "killed_in_outage", 0.8, {"store", "apps"}
    is_outage = True

    def strike(self) -> None:
        with self.frozen([self.world.primary], LEASE):
            time.sleep(TIMEOUT)
            self.in_each_app(lambda app, replica: app.kill(replica, self.chance))
            self.in_each_app(lambda app, replica: app.start(replica, wait=False))
        self.in_each_app(lambda app, replica: app.start(replica))


class RecycledInOutage(Fault):
    """Only the workers know the results, and Semel is back soon after they are told to stop."""

    name, weight, breaks = "recycled_in_outage", 0.8, {"semel", "apps"}
    is_outage = True

    def strike(self) -> None:
        self.kill_servers()
        time.sleep(RECORD_TIMEOUT - TIMEOUT)
        with ThreadPoolExecutor(1) as thread:
            recycled = thread.submit(self.in_each_app, _recycle, together=True)
            time.sleep(RECORD_TIMEOUT / 2)
            self.start_servers()
            recycled.result()


class ReconcilersKilled(Fault):
    """Some are waiting for the provider, or are between a receipt and its `after=`."""

    name, weight, breaks = "reconcilers_killed", 4, {"reconcilers"}

    def strike(self) -> None:
        with self.work_running():
            for reconciler in self.world.reconcilers:
                self.world.signals.kill(reconciler)
        for reconciler in self.world.reconcilers:
            reconciler.start()


def _recycle(app: App, replica: Daemon) -> None:
    app.recycle(replica)


FAULTS: dict[str, type[Fault]] = {
    fault.name: fault
    for fault in [
        Killed,
        SemelRestarted,
        SlowService,
        SemelKilled,
        WorkerRecycled,
        SemelPaused,
        PostgresAway,
        RollingDeploy,
        StandbyAway,
        AllSemelPaused,
        SemelAway,
        KilledInOutage,
        RecycledInOutage,
        ReconcilersKilled,
    ]
}
