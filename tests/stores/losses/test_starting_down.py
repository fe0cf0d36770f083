"""A server starts while a store is down, serves what it can, and recovers by itself."""

import pytest

from semel_server.config import Config
from semel_server.core.errors import ConfigError
from semel_server.telemetry.recorder import NamespaceCounts
from tests.service.core.harness import NAMESPACES, Key, SteeredServer, refused
from tests.stores.losses.deployment import UNAVAILABLE, await_witness
from tests.support.ports import HOST, free_port
from tests.support.waiting import eventually


@pytest.fixture
def down(make_postgres):
    """A Postgres of the test's own, to stop."""
    return make_postgres()


def test_the_main_store_is_down(down, make_redis, tmp_path, deploy):
    redis = make_redis()
    deployment = deploy(down.url(), redis.url)
    config = f'[namespaces.own]\nstore = "sqlite:///{tmp_path}/own.db"\n'
    first = deployment.serve(config)
    first.finish("finished")
    eventually(redis.copy_names)
    await_witness(redis)
    first.process.stop()
    down.stop()

    server = deployment.serve(f'{config}[namespaces.added]\nstore = "sqlite:///{tmp_path}/new.db"')
    assert server.process.get("/readyz") == (200, "ready\nstore main is down\n")
    assert "cannot connect" in server.process.events("store_down")[0]["cause"]
    assert server.claim("finished") == b"done"
    assert server.claim("new", "own") == "ACQUIRED"
    # Only the main store knows whether this one has been somewhere else.
    assert server.claim("new") == server.claim("new", "added") == UNAVAILABLE

    down.start()
    server.finish("new")
    server.finish("new", namespace="added")
    assert server.process.get("/readyz") == (200, "ready\n")


def test_a_namespaces_store_is_down_and_its_move_still_needs_confirming(down, database, deploy):
    deployment = deploy(database)
    deployment.serve("[namespaces.moved]").process.stop()
    down.stop()
    elsewhere = f'store = "{down.url()}"\n'
    server = deployment.serve(f"[namespaces.moved]\n{elsewhere}[namespaces.added]\n{elsewhere}")
    server.finish("served")
    assert server.claim("k", "added") == server.claim("k", "moved") == UNAVAILABLE

    down.start()
    server.finish("k", namespace="added")
    assert server.claim("k", "moved") == "PLACEMENT_CONFLICT"
    eventually(lambda: "--confirm-move" in server.process.log())


def test_with_nothing_to_serve_it_is_not_ready(make_redis, deploy):
    store = make_redis()
    store.stop()
    server = deploy(store.url).serve()
    assert server.process.get("/readyz") == (503, "not ready\nstore main is down\n")
    assert server.process.get("/healthz")[0] == 200
    store.start()
    server.finish("new")


def test_the_log_names_the_file_and_says_whether_it_is_new(make_server):
    server = make_server().restart()
    path = str(server.directory.resolve() / "semel.db")
    assert [(it["path"], it["new"]) for it in server.events("store_file")] == [
        *((path, True), (path, False))
    ]


def test_a_running_server_takes_another_configuration_whole_or_not_at_all(tmp_path, closing):
    main, other = (f"sqlite:///{tmp_path}/{name}.db" for name in ("main", "other"))
    server = closing(SteeredServer(main))
    routing = server.server.routing

    server.server.recorder.namespaces["added"] = NamespaceCounts()

    def apply(confirm_move="", **changed):
        config = Config(store=main, namespaces=NAMESPACES | changed, confirm_move=confirm_move)
        server.call(routing.apply(config))

    key = Key(server.stub, "slow")
    key.finish()
    apply(slow={"lease": "9m"}, added={"store": other})
    Key(server.stub, "added").finish()
    assert (routing.routes["slow"].policy.lease, key.replay()) == (540_000_000, b"charged")

    before = dict(routing.routes), list(routing.links)
    with pytest.raises(ConfigError, match="is down"):
        apply(new={"store": f"postgresql://{HOST}:{free_port()}/x"})
    with pytest.raises(ConfigError, match="--confirm-move") as refusal:
        apply(slow={"store": other})
    assert (routing.routes, routing.links) == before
    assert routing.routes["slow"].policy.lease == 540_000_000

    apply(str(refusal.value).split()[-1], slow={"store": other})
    key.finish(b"moved")
    with refused("UNKNOWN_NAMESPACE"):
        Key(server.stub, "added").claim()


def test_a_server_that_is_cut_off_hears_of_a_redaction_from_the_witness(
    postgres, database, make_redis, make_proxy, deploy
):
    redis, proxy = make_redis(), make_proxy(postgres.address)
    connected = deploy(database, redis.url).serve()
    cut_off = deploy(proxy.reroute(database), redis.url).serve()
    connected.finish("order", b"secret")
    (name,) = eventually(redis.copy_names)
    copy = redis.client.get(name)
    proxy.cut()
    eventually(lambda: "is down" in cut_off.process.get("/readyz")[1])
    assert cut_off.claim("order") == b"secret"

    words = ("redact", "order", "--reason", "asked", "--address", connected.process.address)
    done = deploy(database).semel(*words)
    assert done.returncode == 0, done.stderr
    redis.client.set(name, copy)  # as a failover of Redis may
    eventually(lambda: cut_off.claim("order") == UNAVAILABLE)
