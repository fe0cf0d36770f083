"""`semel doctor` against real deployments, sound and unsound."""

import asyncio
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from semel_server.app import doctor as checks
from semel_server.app.doctor import examine
from semel_server.config import Config
from semel_server.stores.postgres import checkup
from tests.support import faketime
from tests.support.patient import patient_timings
from tests.support.ports import HOST, free_port
from tests.support.postgres import Postgres
from tests.support.programs import program
from tests.support.waiting import eventually


def complaints(**settings):
    report = asyncio.run(examine(Config(**settings), patient_timings()))
    found = {
        (s, f.check): f for s, findings in report.items() for f in findings if f.status != "ok"
    }
    assert all(finding.advice for finding in found.values())
    return {
        f"{subject}, {check}": f"{f.status}: {f.detail}" for (subject, check), f in found.items()
    }


def doctor(*arguments):
    command = [sys.executable, "-m", "semel_server", "doctor", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_it_follows_a_deployment_from_unsound_to_sound_and_back(
    make_postgres, make_redis, closing, semel
):
    primary, redis = make_postgres({"fsync": "on"}), make_redis()
    url = primary.url()
    assert set(complaints(store=url)) == {"store main, standby", "store main, migrations"}
    assert primary.sql("SELECT to_regclass('semel_migrations')") == [(None,)]

    semel("migrate", "--store", url)
    primary.sql("CREATE ROLE plain LOGIN; GRANT SELECT ON semel_migrations TO plain")
    standby = closing(primary.standby())
    done = doctor("--store", url, "--redis", redis.url)
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 synchronous" in done.stdout
    assert "is a standby" in complaints(store=standby.url())["store main, connection"]
    assert (
        "may not see" in complaints(store=url.replace("postgres@", "plain@"))["store main, standby"]
    )

    standby.stop()
    redis.stop()
    eventually(lambda: complaints(store=url))
    done = doctor("--store", url, "--redis", redis.url, "--json")
    assert (done.returncode, done.stderr) == (1, "")
    assert {
        (it["subject"], it["check"], it["status"]) for it in json.loads(done.stdout) if it["advice"]
    } == {("store main", "standby", "failure"), ("redis", "connection", "warning")}

    primary.stop()
    assert "cannot connect" in complaints(store=url)["store main, connection"]


def test_unsafe_settings_are_found_in_every_store(make_postgres, semel):
    safe = make_postgres({"fsync": "on"})
    unsafe = make_postgres({"fsync": "off", "full_page_writes": "off", "autovacuum": "off"})
    semel("migrate", "--store", unsafe.url())
    unsafe.sql("ALTER TABLE semel_records SET UNLOGGED")
    found = complaints(store=safe.url(), namespaces={"refunds": {"store": unsafe.url()}})
    assert found["store refunds, fsync"].startswith("failure: off")
    for check in ("fsync", "full_page_writes", "autovacuum", "table"):
        assert f"store refunds, {check}" in found
        assert f"store main, {check}" not in found


def test_a_table_without_its_key_is_found_in_a_store_and_in_a_shard(
    postgres, database, semel, tmp_path
):
    (tmp_path / "semel.toml").write_text("[namespaces.events]\nshards = 2")
    semel("migrate", "--store", database, "--config", tmp_path / "semel.toml")
    for schema in ("public", "semel_events_1_of_2"):
        drop = f"ALTER TABLE {schema}.semel_records DROP CONSTRAINT semel_records_pkey"
        postgres.sql(drop, url=database)
    found = complaints(store=database, namespaces={"events": {"shards": 2}})
    assert found["store main, table"].startswith("failure: semel_records has no unique key")
    assert found["store events, table"].startswith("failure: in semel_events_1_of_2, semel_records")


def test_a_connection_that_leaves_the_machine_without_verified_tls(
    make_postgres, make_redis, certificates, monkeypatch
):
    postgres, port, server = make_postgres(), free_port(), certificates.server
    ((data,),) = postgres.sql("SHOW data_directory")
    for source, name in ((server.cert, "server.crt"), (server.key, "server.key")):
        copy = Path(shutil.copy(source, Path(data, name)))
        copy.chmod(0o600)
        shutil.chown(copy, Path(data).stat().st_uid)
    postgres.sql("ALTER SYSTEM SET ssl = on")
    postgres.restart()
    files = {"tls-cert-file": server.cert, "tls-key-file": server.key}
    redis = make_redis({"tls-port": port, "tls-auth-clients": "no", **files})

    def exposed(**settings):
        return {name for name in complaints(**settings) if name.endswith(", tls")}

    assert exposed(store=postgres.url(), redis=redis.url) == set()
    monkeypatch.setattr(checks, "is_loopback_host", lambda _: False)
    assert exposed(store=postgres.url(), redis=redis.url) == {"store main, tls", "redis, tls"}
    assert exposed(store=redis.url) == {"store main, tls"}
    verified = {
        "store": f"{postgres.url()}?sslmode=verify-full&sslrootcert={certificates.ca}",
        "redis": f"rediss://{HOST}:{port}?ssl_ca_certs={certificates.ca}",
    }
    assert not [name for name in complaints(**verified) if name.endswith(("tls", "connection"))]


@pytest.mark.parametrize(("offset", "word"), [(-90, "ahead of"), (90, "behind")])
def test_clock_skew(database, monkeypatch, offset, word):
    monkeypatch.setattr(checkup, "time", SimpleNamespace(time=lambda: time.time() + offset))
    assert f"s {word} this machine" in complaints(store=database)["store main, clock"]


@pytest.mark.extended
def test_a_standby_whose_clock_is_ahead_of_the_primarys(closing):
    primary = Postgres()
    # After any change of user: the library's semaphore belongs to whoever first loads it.
    primary.as_user += [program("env"), f"LD_PRELOAD={faketime.library()}", "FAKETIME=-90s"]
    closing(primary)
    assert "behind this machine" in complaints(store=primary.url())["store main, clock"]
    closing(primary.standby(synchronous=False))
    eventually(lambda: "a standby is" in complaints(store=primary.url())["store main, clock"])


def test_redis_as_the_store_is_called_what_it_is(make_redis):
    assert "only as durable" in complaints(store=make_redis().url)["store main, durability"]


def test_a_wrong_redis_password_is_a_failure(database, make_redis):
    url = make_redis({"requirepass": "right"}).url.replace("right", "mistaken")
    assert complaints(store=database, redis=url)["redis, connection"].startswith("failure")


def test_an_open_port_and_a_missing_file(tmp_path, certificates):
    store = f"sqlite:///{tmp_path}/semel.db"
    found = complaints(store=store, listen="0.0.0.0:50051", insecure=True)  # nothing listens
    assert set(found) == {"store main, file", "server, callers", "server, tls"}
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "semel.db").write_text("some other file")
    assert complaints(store=store)["store main, file"].startswith("failure")
    mismatched = {"tls_cert": certificates.server.cert, "tls_key": certificates.client.key}
    assert complaints(store=store, **mismatched)["server, tls"].startswith("failure")
