"""Redis gives back the finished keys that a store has lost, and is waited for to say so."""

import base64

import pytest
from msgspec.structs import replace

from semel_server.core import codec
from semel_server.core.limits import DAY
from tests.service.core.harness import HOUR
from tests.stores.losses.deployment import LOST, TIMINGS, UNAVAILABLE, await_witness
from tests.support import losses, patient
from tests.support.waiting import eventually

KEYS = [f"lost {n}" for n in range(20)]
ACCEPT = ("recover", "--accept-loss", "--reason", "a drill")


def finish_and_await_copies(server, redis, keys):
    before = len(redis.copy_names())
    for key in keys:
        server.finish(key, key.encode())
    eventually(lambda: len(redis.copy_names()) >= before + len(keys))


def test_keys_that_had_a_copy_never_run_again(postgres, make_redis, tmp_path, deploy):
    """The dump goes into a new database, so the copies have another name than the store's."""
    store, redis = losses.RenamedDump(postgres), make_redis()
    deployment, config = deploy(store.url, redis.url), "[namespaces.private]"
    key = base64.b64encode(bytes(32)).decode()
    (tmp_path / "keys.toml").write_text(f'encryption_keys = ["{key}"]')
    sealing = ("env", f"SEMEL_ENCRYPTION_KEYS={key}", *patient.launcher(**TIMINGS))
    server = deployment.serve(config, sealing)
    token = server.start("running", lease=HOUR)
    go_back = store.save()
    server.complete("running", token)
    server.finish("redacted", b"secret", "private")
    finish_and_await_copies(server, redis, KEYS)
    eventually(lambda: len(redis.copy_names()) == len(KEYS) + 2)
    copies = {name: redis.client.get(name) for name in redis.copy_names()}
    redact = ("redacted", "--namespace", "private", "--reason", "asked")
    assert deployment.semel("redact", *redact, "--address", server.process.address).returncode == 0
    redis.client.mset(copies)  # as a failover of Redis may
    go_back()
    server.await_stop("new")

    assert "--without-redis" in deploy(store.url).semel(*ACCEPT).stderr
    assert "encryption_keys" in deployment.semel(*ACCEPT).stderr
    done = deployment.semel(*ACCEPT, "--config", tmp_path / "keys.toml")
    assert "Wrote 22 finished records back from Redis.\n  1 replay without" in done.stdout
    server.finish("new")
    redis.flush()
    assert [server.claim(key) for key in KEYS] == [key.encode() for key in KEYS]
    assert (server.claim("running"), server.claim("redacted", "private")) == (b"done", b"")
    rows = postgres.sql("SELECT body FROM semel_records", url=store.url)
    assert {body[:1] for (body,) in rows} == {b"\x02"}


@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
def test_a_server_that_starts_before_redis_waits_for_it(
    kind, postgres, make_redis, tmp_path, deploy
):
    redis, path = make_redis(), tmp_path / "semel.db"
    store = losses.RestoredDump(postgres) if kind == "postgres" else losses.SqliteBackup(path)
    deployment = deploy(store.url, redis.url)
    server = deployment.serve()
    go_back = store.save()
    finish_and_await_copies(server, redis, KEYS)
    server.process.stop()
    redis.client.save()
    redis.kill()
    # In place, so that nothing about the file shows it.
    go_back() if kind == "postgres" else path.write_bytes(path.with_name("backup").read_bytes())

    server = deployment.serve(witness_wait=3600, store_call=2)
    assert {server.claim(key) for key in KEYS} == {UNAVAILABLE}
    redis.start()
    server.await_stop(*KEYS)
    redis.kill()
    assert "--without-redis" in deployment.semel(*ACCEPT).stderr
    assert server.claim(KEYS[0]) == LOST
    assert deployment.semel(*ACCEPT, "--without-redis").returncode == 0


def test_an_old_export_is_noticed_like_any_restore(postgres, make_redis, tmp_path, deploy):
    redis, old = make_redis(), tmp_path / "old.jsonl"
    deployment = deploy(postgres.create_database(), redis.url)
    server = deployment.serve()
    server.finish("kept")
    old.write_text(deployment.semel("export").stdout)
    finish_and_await_copies(server, redis, KEYS)
    await_witness(redis)
    server.process.stop()
    (tmp_path / "whole.jsonl").write_text(deployment.semel("export").stdout)

    restored = deploy(f"sqlite:///{tmp_path}/restored.db", redis.url)
    assert restored.semel("import", old).returncode == 0
    server = restored.serve()
    assert {server.claim(key) for key in KEYS} == {LOST}
    assert "Wrote 20 finished" in restored.semel(*ACCEPT).stdout
    server.finish("new")
    assert server.claim(KEYS[0]) == KEYS[0].encode()

    # Neither a whole export nor a clone raises the alarm, even under a server that was running.
    for name, flags in (("whole", ()), ("old", ("--as-new-store",))):
        moved = deploy(
            postgres.create_database(), make_redis().url if name == "whole" else redis.url
        )
        server = moved.serve()
        assert moved.semel("import", tmp_path / f"{name}.jsonl", *flags).returncode == 0
        server.finish("newer")
        assert server.claim("kept") == b"done"
        server.assert_no_alarm()


def test_a_new_password_does_not_hide_an_emptied_database(postgres, database, make_redis, deploy):
    redis = make_redis()
    server = deploy(database.replace("@", ":old@"), redis.url).serve()
    finish_and_await_copies(server, redis, KEYS)
    server.process.stop()
    postgres.rename_into_place(postgres.create_database(), database)
    assert deploy(database.replace("@", ":new@"), redis.url).serve().claim(KEYS[0]) == LOST


@pytest.mark.parametrize("trouble", ["lost writes", "down"])
def test_copies_do_not_expire_before_the_loss_is_accepted(
    trouble, postgres, make_redis, make_proxy, deploy
):
    store, redis, proxy = losses.RestoredDump(postgres), make_redis(), make_proxy(postgres.address)
    deployment = deploy(store.url.replace(postgres.address, proxy.address), redis.url)
    # Copies last an hour, and are prolonged to two.
    server = deployment.serve(long_outage=0 if trouble == "down" else 3600, prolonged_copy=7200)
    go_back = store.save()
    finish_and_await_copies(server, redis, KEYS)
    too_old, too_new, forgotten, *kept = own = redis.copy_names()
    other = deploy(postgres.create_database(), redis.url).serve()
    finish_and_await_copies(other, redis, ["another deployment's"])
    (anothers,) = set(redis.copy_names()) - set(own)

    def rewrite(name, change):
        copy = codec.decode_copy(name, redis.client.get(name))
        redis.client.set(name, codec.encode(name, replace(copy, **change(copy))), ex=3600)

    rewrite(too_old, lambda copy: {"copied_at": copy.copied_at - 8 * DAY})
    rewrite(too_new, lambda copy: {"copied_at": copy.copied_at + DAY})
    rewrite(forgotten, lambda copy: {"record": replace(copy.record, forget_at=1)})
    for name in kept:  # as if their hour had passed
        rewrite(name, lambda copy: {"valid_until": copy.copied_at})

    if trouble == "down":
        proxy.cut()
    else:
        go_back()
    eventually(lambda: min(map(redis.client.ttl, kept)) > 3600)
    assert max(map(redis.client.ttl, (too_old, too_new, forgotten, anothers))) <= 3600

    if trouble == "down":
        go_back()
        proxy.heal()
    server.await_stop("new")
    assert f"Wrote {len(KEYS) - 1} finished" in deployment.semel(*ACCEPT).stdout
