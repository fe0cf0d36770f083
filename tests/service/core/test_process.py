"""`semel serve` and `semel migrate`, as processes."""

import os
import socket
import subprocess
import sys

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import HOUR, Key, begin
from tests.support.ports import HOST, free_port
from tests.support.server import SemelServer
from tests.support.waiting import eventually

ANY_PORTS = ["--listen", f"{HOST}:0", "--ops-listen", f"{HOST}:0"]
SLOW_UPDATES = """
    CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(1); RETURN NEW; END';
    CREATE TRIGGER dawdle BEFORE UPDATE ON semel_records FOR EACH ROW EXECUTE FUNCTION dawdle()
"""


@pytest.fixture
def semel(tmp_path):
    def run(*arguments, **variables):
        environ = {k: v for k, v in os.environ.items() if not k.startswith("SEMEL_")}
        return subprocess.run(
            [sys.executable, "-m", "semel_server", *arguments],
            cwd=tmp_path,
            env=environ | variables,
            capture_output=True,
            text=True,
            timeout=90,
            check=False,
        )

    return run


def only_line(done):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert "hunter2" not in line
    return line


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('[namespaces.a]\nretension = "1h"', "namespaces.a.retension: unknown setting"),
        ('[namespaces.a]\nlease = "soon"', "namespaces.a.lease: 'soon' is not a duration"),
        ('"two\\nlines" = 1', "two\\nlines: unknown setting"),
        ('store = "postgresql://me:hunter2@{postgres}/x"', 'role "me" does not exist'),
        ('store = "mysql://me:hunter2@{closed}/x"', "store: the URL must start with"),
        ('store = ""', "store: the URL must start with"),
        ('store = "sqlite:///absent/semel.db"', "store: cannot open"),
        ('store = "sqlite:///semel.db?timeout=30"', "no parameters"),
        ('store = "sqlite:///~nobody-at-all/semel.db"', "home directory"),
        (
            'region = "us"\nnamespaces.a.regional = true\n'
            '[regions.eu]\naddress = "{closed}"\ntls_ca = "semel.toml"',
            "regions.eu: tls_ca is not a PEM file",
        ),
        ('store = "sqlite:///semel.toml"', "not a database"),
        (
            '[namespaces.a]\nstore = "postgresql://postgres@{postgres}/x"',
            "namespaces.a.store: cannot",
        ),
        ('redis = "me:hunter2@{closed}"', "redis: "),
        ('tls_cert = "absent.pem"\ntls_key = "absent.key"', "absent."),
    ],
)
def test_a_mistake_gives_one_line(semel, tmp_path, postgres, text, named):
    text = text.format(closed=f"{HOST}:{free_port()}", postgres=postgres.address)
    (tmp_path / "semel.toml").write_text(text)
    assert named in only_line(semel("serve", *ANY_PORTS, "--config", "semel.toml"))


@pytest.mark.parametrize("words", [["{url}"], ["migrate", "--store {url}"]])
def test_a_misplaced_url_is_not_echoed(semel, words):
    url = "postgresql://me:hunter2@127.0.0.1:1/x"
    line = only_line(semel(*(word.format(url=url) for word in words)))
    assert "two arguments" in line
    assert "hunter2" not in line


@pytest.mark.parametrize("setting", ["listen", "ops_listen"])
def test_a_taken_port_gives_one_line_and_creates_nothing(semel, tmp_path, setting):
    with socket.create_server((HOST, 0)) as taken:
        address = f"{HOST}:{taken.getsockname()[1]}"
        line = only_line(semel("serve", *ANY_PORTS, f"--{setting.replace('_', '-')}", address))
    assert line == f"semel: {setting}: cannot listen on {address}: Address already in use"
    assert list(tmp_path.iterdir()) == []


def test_flags_beat_variables_which_beat_the_file(semel, tmp_path):
    (tmp_path / "semel.toml").write_text('store = "sqlite:///file.db"')
    variables = {"SEMEL_CONFIG": "semel.toml"}
    for name, flags, more in [
        ("flag", ["--store", "sqlite:///flag.db"], {"SEMEL_STORE": "sqlite:///variable.db"}),
        ("variable", [], {"SEMEL_STORE": "sqlite:///variable.db"}),
        ("file", [], {}),
    ]:
        assert semel("migrate", *flags, **variables, **more).returncode == 0
        (made,) = tmp_path.glob("*.db")
        assert made.stem == name
        made.unlink()


def test_after_migrate_a_role_that_cannot_change_the_schema_serves(
    semel, postgres, database, start
):
    for _ in range(2):
        assert semel("migrate", "--store", database).returncode == 0
    role = f"role_{database.rpartition('_')[2]}"
    postgres.sql(f"CREATE ROLE {role} LOGIN")
    rights = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    postgres.sql(rights, url=database)
    key = Key(start(database.replace("postgres@", f"{role}@")).stub)
    key.finish()
    assert key.replay() == b"charged"


def test_a_schema_from_a_later_release_is_refused(semel, postgres, database):
    semel("migrate", "--store", database)
    postgres.sql("INSERT INTO semel_migrations VALUES (9999)", url=database)
    assert "upgrade Semel" in only_line(semel("serve", *ANY_PORTS, "--store", database))


@pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
def test_servers_that_start_together_share_one_schema(own_storage, request, stub_for):
    servers = [SemelServer(**own_storage) for _ in range(3)]
    for server in servers:
        request.addfinalizer(server.close)
        server.start(wait=False)
    for server in servers:
        server.wait_until_ready()
    first, second, third = map(stub_for, servers)
    key = Key(first)
    key.via(second).complete(key.acquire())
    assert key.via(third).replay() == b"charged"


def test_sigterm_lets_a_commit_finish_and_releases_waiters(
    postgres, database, make_server, stub_for
):
    server = make_server(database)
    stub = stub_for(server)
    awaited, finishing = Key(stub), Key(stub)
    awaited.acquire(lease=HOUR)
    token = finishing.acquire()
    waiter = begin(stub, awaited.op.claim(wait=60), timeout=120)
    # Calls on one connection start in order, so the waiter has arrived once this is answered.
    awaited.claim()

    postgres.sql(SLOW_UPDATES, url=database)
    complete = begin(stub, finishing.op.complete(token))
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    eventually(lambda: complete.done() or postgres.sql(sleeping))
    server.terminate()
    assert complete.result().HasField("expires_at")
    assert waiter.result(30).outcome == pb.OUTCOME_IN_PROGRESS
    assert server.wait() == 0
    assert len(server.events()) == len(server.log().splitlines())
