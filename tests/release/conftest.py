import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import janitor, release
from tests.support.proxy import Proxy
from tests.support.server import SemelServer


@contextmanager
def start_shop(python, books, directory):
    """Runs shop.py. Yields what makes a group of its calls through a given server."""
    script = Path(__file__).with_name("shop.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Proxy("127.0.0.1:0") as proxy:
        env = os.environ | {"SEMEL_ADDRESS": proxy.address}
        command = [*python, "-P", script, books]
        with subprocess.Popen(
            command, cwd=directory, env=env, start_new_session=True, **pipes
        ) as process:
            janitor.watch(process.pid)

            def run(group, key="", cents=1, *, via=None):
                if via is not None and via.address != proxy.target:
                    proxy.target = via.address
                    proxy.disconnect()
                print(json.dumps([group, key, cents]), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            try:
                yield run
            finally:
                process.kill()


@pytest.fixture(scope="module")
def books(postgres):
    return postgres.create_database()


@pytest.fixture(scope="module")
def shops(books, tmp_path_factory):
    """One program on the released client and on today's. The release makes its tables."""
    directory = tmp_path_factory.mktemp("shops")
    with (
        start_shop(release.FIRST.python(), books, directory) as released,
        start_shop([sys.executable], books, directory) as current,
    ):
        assert released("set_up")["source"].startswith(str(release.FIRST.checkout()))
        yield SimpleNamespace(released=released, current=current, directory=directory)


@pytest.fixture(scope="module")
def forgetful():
    """A server with a store of its own, which has seen none of the keys."""
    with SemelServer() as server:
        yield server
