"""PgBouncer in transaction mode, in front of a private Postgres."""

from pathlib import Path

import psycopg

from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port
from tests.support.postgres import Postgres
from tests.support.programs import program


class PgBouncer(Daemon):
    """Hands each transaction to the next server connection, so that session state shows."""

    refuses_root = True

    def __init__(self, postgres: Postgres) -> None:
        super().__init__("pgbouncer")
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self._postgres = postgres
        self._config = self.directory / "pgbouncer.ini"
        self._config.write_text(
            f"[databases]\n* = host={HOST} port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
            "default_pool_size = 8\nserver_idle_timeout = 5\n"
        )

    def reroute(self, url: str) -> str:
        """The URL of the same database through the pooler."""
        return url.replace(self._postgres.address, self.address)

    def command(self) -> list[str | Path]:
        return [program("pgbouncer"), self._config]

    def ready(self) -> bool:
        try:
            psycopg.connect(self.reroute(self._postgres.url()), connect_timeout=10).close()
        except psycopg.OperationalError:
            return False
        return True
