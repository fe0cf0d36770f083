"""The how-to on receipts, with its worker killed between the commit and the Complete."""

import signal
import subprocess
import sys

import pytest

from tests.client import receipt_howto
from tests.client.ledgers import committed
from tests.support.programs import ROOT


@pytest.mark.parametrize(
    ("library", "database"),
    [
        ("sqlalchemy", "sqlite"),
        ("sqlalchemy", "postgres"),
        pytest.param("sqlalchemy", "mariadb", marks=pytest.mark.extended),
        pytest.param("django", "mariadb", marks=pytest.mark.extended),
    ],
)
def test_the_retry_gets_the_dead_workers_row(library, database, make_server, tmp_path, request):
    if database == "sqlite":
        url, number = f"sqlite:///{tmp_path}/shop.db", "integer"
    else:
        url, number = request.getfixturevalue(database).create_database(), "serial"
    committed(url, f"CREATE TABLE payments (id {number} PRIMARY KEY, cents integer NOT NULL)")
    server = make_server(config='[namespaces.default]\nlease = "500ms"')

    def pay(fate):
        command = [sys.executable, "-m", receipt_howto.__name__, library, server.address, url]
        return subprocess.run([*command, "order-1", fate], cwd=ROOT, capture_output=True, text=True)

    died = pay("killed")
    assert died.returncode == -signal.SIGKILL, died.stderr
    assert committed(url, "SELECT id, cents FROM payments") == [(1, 1000)]
    retried = pay("spared")
    assert retried.stdout == "1\n", retried.stderr
    assert committed(url, "SELECT id, cents FROM payments") == [(1, 1000)]
