"""The stores that the harness can run on. All that one starts is closed by `cleanup`."""

from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from tests.support import janitor
from tests.support.citus import Citus
from tests.support.daemon import run
from tests.support.faketime import SteppingClock
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.programs import program
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.waiting import eventually

DATABASE = "semel"

_POSTGRES = {
    "max_connections": 50,
    # These only shorten the faults: recovery from a crash, and the standby's return.
    "checkpoint_timeout": "30s",
    "wal_retrieve_retry_interval": "100ms",
    "wal_keep_size": "512MB",
}


class StoreSetup:
    """A store that servers reach at `url`, each through a proxy of its own if it has an address."""

    url: str
    address = ""
    # How many each namespace has.
    shards = 1

    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.proxies: list[Proxy] = []

    def url_for_a_server(self) -> str:
        if not self.address:
            return self.url
        self.proxies.append(self.cleanup.enter_context(Proxy(self.address)))
        return self.proxies[-1].reroute(self.url)

    def mend(self) -> None:
        """Replace whatever the last fault used up."""


class OnSqlite(StoreSetup):
    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        self.path = janitor.scratch_directory("sqlite") / "semel.db"
        self.url = f"sqlite:///{self.path}"


class OnRedis(StoreSetup):
    """It writes its log before it answers, so killing it loses nothing."""

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        self.primary = cleanup.enter_context(Redis({"appendonly": "yes", "appendfsync": "always"}))
        self.url, self.address = self.primary.url, self.primary.address


class OnPostgres(StoreSetup):
    """A primary with a synchronous standby. A failover moves the proxies, as an endpoint would."""

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        self.clock = SteppingClock()
        self.primary = cleanup.enter_context(self._postgres(None))
        self.primary.sql(f"CREATE DATABASE {DATABASE}")
        self.standby: Postgres | None = None
        self.address = self.primary.address

    @property
    def url(self) -> str:
        # Without a handshake for TLS, a copy of the connection's bytes is a valid session.
        return f"postgresql://postgres@{self.address}/{DATABASE}?sslmode=disable"

    def mend(self) -> None:
        if self.standby is None:
            self.standby = self.cleanup.enter_context(self._postgres(self.primary))
            self.primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
            self.primary.sql("SELECT pg_reload_conf()")
            synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
            eventually(lambda: self.primary.sql(synchronous), what="the standby to stream")

    def fail_over(self) -> None:
        """End the primary, and promote the standby, which has been killed, with what it has."""
        standby = self.standby
        assert standby is not None
        self.primary.close()
        # Replaying the log can cancel any query on a standby, even a call to pg_promote().
        promote = [postgres_program("pg_ctl"), "promote", "-D", standby.start().data]
        run(*standby.as_user, *promote, cwd=standby.directory)
        self.primary, self.standby = standby, None
        self._lead_to(standby.address)

    def _lead_to(self, address: str) -> None:
        self.address = address
        for proxy in self.proxies:
            proxy.target = address

    def _postgres(self, primary: Postgres | None) -> Postgres:
        server = Postgres(_POSTGRES, primary=primary)
        self.clock.give_to(server)
        return server


class BehindPgBouncer(OnPostgres):
    """The servers keep their connections to the pooler, whatever happens behind it."""

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        behind = self._behind = cleanup.enter_context(Proxy(self.primary.address))
        url = behind.reroute(self.primary.url())
        pooler = PgBouncer(
            SimpleNamespace(port=behind.port, address=behind.address, url=lambda: url)
        )
        with (pooler.directory / "pgbouncer.ini").open("a") as settings:
            settings.write("server_login_retry = 0\n")
        self.address = cleanup.enter_context(pooler).address

    def _lead_to(self, address: str) -> None:
        self._behind.target = address


class OnCitus(StoreSetup):
    """A coordinator, which has the main store, and two workers."""

    shards = 2

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        self.citus = cleanup.enter_context(Citus(2, {"checkpoint_timeout": "30s"}))
        self.primary = self.citus.coordinator
        self.url, self.address = f"{self.citus.url}?sslmode=disable", self.primary.address


def postgres_program(name: str) -> Path:
    return Path(program("postgres")).resolve().with_name(name)


# With "regions", the last server is in another region than the store, and forwards to the others.
SETUPS: dict[str, type[StoreSetup]] = {
    "postgres": OnPostgres,
    "pgbouncer": BehindPgBouncer,
    "sqlite": OnSqlite,
    "redis": OnRedis,
    "regions": OnPostgres,
    "citus": OnCitus,
}
