"""A private MariaDB server."""

import uuid
from pathlib import Path
from typing import Any, Self

import pymysql

from tests.support.daemon import Daemon, run
from tests.support.ports import HOST, free_port
from tests.support.programs import program


class MariaDB(Daemon):
    """Lets `root` in with no password. Isolation and durability are MariaDB's own defaults."""

    refuses_root = True

    def __init__(self) -> None:
        super().__init__("mariadb")
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self._files = ["--no-defaults", f"--datadir={self.directory}/data"]
        self._sizes = ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M"]

    def create_database(self) -> str:
        """Make an empty database and return its URL."""
        name = f"test_{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name}")
        return f"mysql://root@{self.address}/{name}"

    def sql(self, query: str) -> list[tuple[Any, ...]]:
        connection = pymysql.connect(host=HOST, port=self.port, user="root", autocommit=True)
        with connection, connection.cursor() as cursor:
            cursor.execute(query)
            return list(cursor.fetchall())

    def start(self, *, wait: bool = True) -> Self:
        if not (self.directory / "data").exists():
            options = [*self._files, *self._sizes, "--auth-root-authentication-method=normal"]
            run(*self.as_user, program("mariadb-install-db"), *options, cwd=self.directory)
        return super().start(wait=wait)

    def command(self) -> list[str | Path]:
        return [
            program("mariadbd"),
            *self._files,
            *self._sizes,
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            "--max-connections=300",
        ]

    def ready(self) -> bool:
        try:
            return bool(self.sql("SELECT 1"))
        except pymysql.OperationalError:
            return False
