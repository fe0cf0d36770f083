"""The applications: how each starts, is asked for a payment, and is stopped or killed."""

import asyncio
import random
import sys
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack, suppress
from typing import ClassVar

import aiohttp
import celery
import nats
import psycopg

import semel.receipts
from tests.gateway.daemons import Listener
from tests.ledger.processes import SEMEL_COMMAND, Worker, workers_of
from tests.ledger.timings import LEASE, OUTAGE, RECONCILE_AFTER, RECORD_TIMEOUT, UPSTREAM_TIMEOUT
from tests.ledger.world import World
from tests.support.daemon import Daemon
from tests.support.gateway import GatewayProcess
from tests.support.ports import HOST
from tests.support.postgres import Postgres
from tests.support.programs import ROOT, program

PROGRAMS = "tests.ledger.programs"


class App(ABC):
    name: ClassVar[str]
    effects: ClassVar[tuple[str, ...]]
    """What each payment must do once."""
    share: ClassVar[float]
    """Its part of the load. A cheap application gets more."""
    room: ClassVar[int]
    """It gets no new payment while this many customers wait for an answer."""
    replicas: list[Daemon]

    def __init__(self, world: World) -> None:
        self.world = world
        self.signals = world.signals

    @property
    def waits_for(self) -> set[str]:
        """Its handlers are kept running while the provider stalls these."""
        return set(self.effects)

    @abstractmethod
    def prepare(self) -> None:
        """Starts what the replicas need, and makes them."""

    @abstractmethod
    async def connect(self, cleanup: AsyncExitStack) -> None:
        """Makes the customers' client, before the replicas start."""

    @abstractmethod
    async def ask(self, payment: str, impatient: bool) -> str:
        """One try. Returns `answered`, `held` or `refused`, once noted, or else `again`."""

    async def ask_once(self, payment: str, impatient: bool) -> None:
        """For a customer who never asks again."""
        await self.ask(payment, impatient)

    async def note_effects(self) -> None:  # noqa: B027
        """Notes the effects so far that the provider does not see."""

    def start(self, replica: Daemon, wait: bool = True) -> None:
        replica.start(wait=wait)

    def deploy(self, replica: Daemon) -> None:
        self.signals.stop(replica)
        self.start(replica)

    def recycle(self, replica: Daemon) -> None:
        """Replaces the process that talks to Semel, gracefully."""
        self.deploy(replica)

    def kill(self, replica: Daemon, chance: random.Random) -> None:
        """Kills the replica, or one of its processes. `start` brings it back."""
        self.signals.kill(replica)


class HttpApp(App):
    async def connect(self, cleanup: AsyncExitStack) -> None:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=10)
        self._session = await cleanup.enter_async_context(
            aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        )

    async def ask(self, payment: str, impatient: bool) -> str:
        account, order = payment.split("/")
        url = f"http://{random.choice(self.replicas).address}/payments"
        headers = {"Idempotency-Key": order, "X-Account": account}
        try:
            async with (
                asyncio.timeout(random.uniform(0.001, 0.02) if impatient else LEASE),
                self._session.post(url, json={"order": order}, headers=headers) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError):
            return "again"
        problem = response.headers.get("Idempotency-Problem")
        if response.status == 201:
            kind, detail = "answered", body.decode().strip('"')
        elif response.status >= 500 or problem == "in-progress":
            return "again"
        else:
            kind, detail = "held" if problem == "held" else "refused", problem or response.status
        self.world.journal.note(kind, payment, self.name, detail)
        return kind


class UnderGunicorn(HttpApp):
    """The master loads the application, so a new worker costs only a fork."""

    def gunicorn(self, *flags: str, **env: str) -> list[Daemon]:
        command = [sys.executable, "-m", "gunicorn", f"{PROGRAMS}.{self.name}_app:app", "--preload"]
        # With no control socket, which would be one file in the home directory for all of them.
        command += ["--no-control-socket", "--keep-alive", "30", *flags, "--bind"]
        replicas = [Listener(self.name, lambda port: [*command, f"{HOST}:{port}"]) for _ in "12"]
        for replica in replicas:
            self.world.own(replica).env = self.world.env | env
        return [*replicas]

    def recycle(self, replica: Daemon) -> None:
        self.signals.stop_worker(workers_of(replica)[0])

    def kill(self, replica: Daemon, chance: random.Random) -> None:
        if chance.random() < 0.2:
            self.signals.kill(replica)
        else:
            self.signals.kill_worker(workers_of(replica)[0])


class FastApi(UnderGunicorn):
    name, effects, share, room = "fastapi", ("fastapi", "row"), 0.05, 30

    def prepare(self) -> None:
        self._url = self.world.own(Postgres({"fsync": "off"})).start().url()
        with psycopg.connect(self._url) as db:
            db.execute("CREATE TABLE payments (id bigserial, name text)")
            semel.receipts.create_table(db)
        worker = "uvicorn.workers.UvicornWorker"
        self.replicas = self.gunicorn("--worker-class", worker, DATABASE_URL=self._url)

    async def connect(self, cleanup: AsyncExitStack) -> None:
        await super().connect(cleanup)
        connection = await psycopg.AsyncConnection.connect(self._url, autocommit=True)
        self._db = await cleanup.enter_async_context(connection)

    async def note_effects(self) -> None:
        async for row, payment in await self._db.execute("DELETE FROM payments RETURNING *"):
            self.world.journal.note("effect", payment, "row", f"row_{row}")


class Orders(FastApi):
    """It sends its tasks to the `celery` application's worker."""

    name, effects, share, room = "orders", ("row", "charge", "ship"), 0.05, 30

    def prepare(self) -> None:
        super().prepare()
        self.world.env["DATABASE_URL"] = self._url

    @property
    def waits_for(self) -> set[str]:
        return {"row"}


class Django(UnderGunicorn):
    name, effects, share, room = "django", ("django",), 0.08, 48

    def prepare(self) -> None:
        self.replicas = self.gunicorn("--threads", "12")


class BehindGateway(App):
    """Each replica is a gateway with a service of its own, as in a pod."""

    scheme: ClassVar[str]

    @abstractmethod
    def command(self) -> list[str]:
        """The service's command, without its port."""

    def prepare(self) -> None:
        command = self.command()
        flags = ["--operation", self.name, "--on-unknown", "hold", "--required"]
        flags += ["--caller-header", "X-Account", "--upstream-timeout", f"{UPSTREAM_TIMEOUT}s"]
        flags += ["--record-timeout", f"{RECORD_TIMEOUT}s", "--log-level", "warning"]
        config = 'labels.order = "{/order}"\n'
        if url := self.world.reconcile_url:
            config += f'reconcile_url = "{url}"\nreconcile_older_than = "{RECONCILE_AFTER}s"\n'
        self._services = {}
        for _ in range(2):
            service = self.world.own(Listener(self.name, lambda port: [*command, str(port)]))
            gateway = self.world.own(
                GatewayProcess(
                    "--upstream", f"{self.scheme}://{service.address}", *flags, config=config
                )
            )
            gateway.launcher = SEMEL_COMMAND
            gateway.env = service.env = self.world.env
            self._services[gateway] = service
        self.replicas = list(self._services)

    def start(self, replica: Daemon, wait: bool = True) -> None:
        service = self._services[replica].start(wait=False)
        replica.start(wait=False)
        self.world.journal.note("serves", detail=replica.pid, pid=service.pid)
        service.start(wait=wait)
        replica.start(wait=wait)

    def deploy(self, replica: Daemon) -> None:
        self.signals.stop(replica)
        self.signals.stop(self._services[replica])
        self.start(replica)

    def recycle(self, replica: Daemon) -> None:
        super().deploy(replica)

    def kill(self, replica: Daemon, chance: random.Random) -> None:
        self.signals.kill(chance.choice([replica, self._services[replica]]))


class Node(BehindGateway, HttpApp):
    name, effects, share, room, scheme = "node", ("node",), 0.72, 260, "http"

    def command(self) -> list[str]:
        return [str(program("node")), str(ROOT / "tests/ledger/programs/node_app.js")]


class QueueApp(App):
    """Its customers send a message again if nothing comes of it, as a redrive does."""

    @abstractmethod
    async def send(self, payment: str) -> None: ...

    async def ask_once(self, payment: str, impatient: bool) -> None:
        await self.send(payment)
        self.world.journal.note("accepted", payment)

    async def ask(self, payment: str, impatient: bool) -> str:
        answer = self.world.waiting[payment] = asyncio.get_running_loop().create_future()
        try:
            await self.send(payment)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if impatient else OUTAGE):
                    return await answer
            return "again"
        finally:
            del self.world.waiting[payment]


class Celery(QueueApp):
    name, effects, share, room = "celery", ("charge", "ship"), 0.005, 8

    def prepare(self) -> None:
        self._broker = self.world.env["CELERY_BROKER_URL"]
        command = [sys.executable, "-m", "celery", "-A", f"{PROGRAMS}.celery_app", "worker"]
        command += ["--concurrency", "3", "--without-mingle", "--without-gossip"]
        command += ["--without-heartbeat"]
        self.replicas = [self.world.own(Worker(self.name, command, self.world.env))]

    async def connect(self, cleanup: AsyncExitStack) -> None:
        self._app = cleanup.enter_context(celery.Celery(broker=self._broker, set_as_current=False))

    async def send(self, payment: str) -> None:
        order = dict(zip(("account", "order"), payment.split("/"), strict=True))
        charge, ship = (self._app.signature(task, kwargs=order) for task in self.effects)
        await asyncio.to_thread((charge | ship).apply_async)

    def kill(self, replica: Daemon, chance: random.Random) -> None:
        # On Redis, the messages of a killed main process are lost or take minutes to come back.
        if chance.random() < 0.2 and not self.world.unattended:
            self.signals.kill(replica)
        else:
            self.signals.kill_worker(chance.choice(workers_of(replica)))


class Nats(QueueApp):
    name, effects, share, room = "nats", ("nats",), 0.145, 80

    def prepare(self) -> None:
        command = [program("nats-server"), "--jetstream", "--store_dir", ".", "--addr", HOST]
        broker = Listener("nats-server", lambda port: [*command, "--port", str(port)])
        self._url = f"nats://{self.world.own(broker).start().address}"
        consumer = [sys.executable, "-m", f"{PROGRAMS}.nats_app"]
        env = self.world.env | {"NATS_URL": self._url}
        self.replicas = [self.world.own(Worker(self.name, consumer, env)) for _ in range(2)]

    async def connect(self, cleanup: AsyncExitStack) -> None:
        self._broker = await cleanup.enter_async_context(await nats.connect(self._url))
        streams = self._broker.jetstream(timeout=30)
        await streams.add_stream(name="payments", retention="workqueue", storage="memory")
        await streams.add_consumer("payments", durable_name="shop", ack_wait=OUTAGE)

    async def send(self, payment: str) -> None:
        await self._broker.publish("payments", payment.encode())
