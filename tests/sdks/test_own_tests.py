"""What is particular to each language is tested in that language, against a real server."""

import os

import pytest

from sdks.builds import SDKS, make
from tests.support.daemon import run
from tests.support.programs import program

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]


def test_typescript(server, database):
    make("typescript")
    names = [path.stem for path in (SDKS / "typescript/test").glob("*.test.ts")]
    assert names
    files = [SDKS / f"typescript/build/test/{name}.js" for name in names]
    env = os.environ | {"SEMEL_ADDRESS": server.address, "POSTGRES_URL": database}
    run(program("node"), "--test", *files, env=env, timeout=600)


def test_go(server, database, mariadb):
    name = mariadb.create_database().rpartition("/")[2]
    databases = {"POSTGRES_URL": database, "MYSQL_DSN": f"root@tcp({mariadb.address})/{name}"}
    make("test-go", env={"SEMEL_ADDRESS": server.address, **databases})


def test_java(server):
    make("test-java", env={"SEMEL_ADDRESS": server.address})
