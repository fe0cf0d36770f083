"""What the applications share: two Semel servers, their Postgres with a standby, and Redis."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from tests.ledger.journal import Journal
from tests.ledger.processes import SEMEL_COMMAND, Signals, python_path
from tests.ledger.provider import Provider
from tests.ledger.timings import LEASE
from tests.support.daemon import Daemon
from tests.support.postgres import Postgres
from tests.support.programs import ROOT
from tests.support.redis import Redis
from tests.support.server import SemelServer

D = TypeVar("D", bound=Daemon)

_POSTGRES = {
    # The faults end processes and never the machine, so no commit depends on the disk.
    "fsync": "off",
    "shared_preload_libraries": "",
    # These only shorten the faults: recovery from a crash, and the standby's return.
    "checkpoint_timeout": "30s",
    "wal_retrieve_retry_interval": "100ms",
    "wal_keep_size": "512MB",
}


class World:
    """All that it starts is closed by `cleanup`."""

    def __init__(
        self, cleanup: ExitStack, directory: Path, seed: int, mutant: str, unattended: bool
    ) -> None:
        self.unattended = unattended
        self.reconcile_url = ""
        """Set if reconcilers run."""
        self.reconcilers: list[Daemon] = []
        self.cleanup = cleanup
        self.daemons: list[Daemon] = []
        self.journal_path = directory / "journal"
        self.journal = Journal(self.journal_path)
        cleanup.callback(self.journal.close)
        self.signals = Signals(self.journal)
        self.provider = Provider(self.journal, seed)
        self.provider_path = directory / "provider"
        self.waiting: dict[str, asyncio.Future[str]] = {}
        """Customers of the queues, whose answers come through the journal."""
        self.env = {
            "PYTHONPATH": python_path(ROOT),
            "LEDGER_JOURNAL": str(self.journal_path),
            "LEDGER_PROVIDER": str(self.provider_path),
            "LEDGER_MUTANT": mutant,
            "LEDGER_UNATTENDED": "yes" * unattended,
        }

    def start(self) -> None:
        self.redis = self.own(Redis()).start()
        self.env["CELERY_BROKER_URL"] = self.redis.url.removesuffix("/0") + "/1"
        self.primary = self.own(Postgres(_POSTGRES)).start()
        store = self.primary.create_database()
        self.standby = self.own(self.primary.standby())
        self.servers = [self.own(self._server(store)).start(wait=False) for _ in range(2)]
        self.env["SEMEL_ADDRESS"] = ",".join(server.address for server in self.servers)

    def own(self, daemon: D) -> D:
        self.cleanup.callback(daemon.close)
        self.daemons.append(daemon)
        return daemon

    def _server(self, store: str) -> SemelServer:
        return SemelServer(
            store,
            self.redis.url,
            config=f'[namespaces.default]\nlease = "{LEASE}s"\n',
            flags=["--log-level", "warning"],
            env=self.env,
            launcher=SEMEL_COMMAND,
        )
