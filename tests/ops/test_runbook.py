"""Runs the runbook's commands as they are written, against a deployment with that trouble."""

import os
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from semel import Client, OutcomeUnknownError, ResultOmittedError
from semel.v1 import idempotency_pb2 as pb
from tests.ops.helpers import metric
from tests.support.losses import RenamedDump
from tests.support.programs import ROOT
from tests.support.waiting import eventually

RUNBOOK = (ROOT / "docs/how-to/runbook.md").read_text()


def steps(heading):
    section = RUNBOOK.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


def terminal(server, **variables):
    """A shell with the variables that the runbook's first section asks for."""
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SEMEL_ADDRESS": server.address,
        "SEMEL_STORE": server.store,
        "SEMEL_REDIS": server.redis or "",
        "OPS": server.ops_address,
        "LOGS": str(server.log_file),
        "no_proxy": "127.0.0.1",
    }

    def run(step, **more):
        done = subprocess.run(
            ["bash", "-uc", step],
            env=env | variables | more,
            cwd=server.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        return done.stdout

    return run


def test_a_customer_says_they_were_charged_twice(database, redis, make_server, connect):
    server = make_server(database, redis.url, config="[namespaces.payments]")
    connect(server, "payments").run_twice("order 1", b"ch_2")
    eventually(lambda: "LATE_COMPLETE" in server.log())
    run = terminal(server, KEY="order 1")
    look_up, search_logs, find_others, name_it = steps("A customer says they were charged twice")

    shown = run(look_up)
    assert re.search(r"taken over.*completed.*late complete refused", shown, re.S)
    assert "ch_2" in shown
    decisions = re.findall(r'"decision":"(\w+)"', run(search_logs))
    assert [word for word in decisions if word != "CONFLICT"] == [
        *("MISS", "TAKEOVER", "COMPLETED", "LATE_COMPLETE")
    ]
    (key_hash,) = re.findall(r'"key_hash":"(\w+)"', run(find_others))
    assert "order 1" in run(name_it, HASH=key_hash)


def test_a_key_is_held_and_a_result_must_be_erased(database, make_server, closing):
    server = make_server(database, config="[namespaces.payments]")
    client = closing(Client(server.address, namespace="payments"))
    provider = []

    @client.idempotent("charge", key=lambda order: order, scope="", on_unknown="hold")
    def charge(order: str) -> dict[str, str]:
        provider.append(order)
        if provider.count(order) == 1:
            raise TimeoutError
        return {"id": "ch_new"}

    for order in ("happened", "did not"):
        for error in (TimeoutError, OutcomeUnknownError):
            with pytest.raises(error):
                charge(order)
    run = terminal(server, NAMESPACE="payments", SCOPE="charge", ATTEMPT="1")
    list_held, look_up, it_happened, it_did_not = steps("A key is held")

    assert run(list_held).count("unknown, held") == 2
    assert "--namespace=payments --scope=charge --attempt=1" in run(look_up, KEY="happened")
    assert "Resolved" in run(it_happened, KEY="happened")
    assert "Resolved" in run(it_did_not, KEY="did not")
    assert (charge("happened"), charge("did not")) == ({"id": "ch_123"}, {"id": "ch_new"})
    assert provider == ["happened", "did not", "did not"]
    assert "No records match" in run(list_held)

    (erase,) = steps("A result must be erased")
    assert "Redacted" in run(erase, KEY="happened")
    with pytest.raises(ResultOmittedError):
        charge("happened")


def test_redis_is_down(database, make_redis, make_server, connect):
    redis = make_redis()
    server = make_server(database, redis.url)
    api = connect(server)
    api.finish("k")
    redis.kill()
    assert api.claim(key="k", fingerprint="f").outcome == pb.OUTCOME_REPLAY
    eventually(lambda: server.events("redis_down"))
    run = terminal(server)
    confirm, diagnose, verify = steps("Redis is down")

    assert run(confirm).splitlines() == ['semel_store_up{store="main"} 1.0', "semel_redis_up 0.0"]
    shown = run(diagnose)
    assert "Redis does not answer" in shown
    assert '"event":"redis_down"' in shown
    redis.start()

    def recovered():
        api.claim(key="k", fingerprint="f")
        shown = run(verify)
        return "semel_redis_up 1.0" in shown and re.search(r'tier="redis"\} [1-9]', shown)

    eventually(recovered)


@pytest.mark.parametrize("synchronous", [True, False])
def test_postgres_failed_over(synchronous, make_postgres, make_server, closing, connect, semel):
    primary = make_postgres()
    semel("migrate", "--store", primary.url())
    standby = closing(primary.standby(synchronous=synchronous))
    server = make_server(f"postgresql://postgres@{primary.address},{standby.address}/postgres")
    api = connect(server)
    api.finish("safe")
    eventually(lambda: standby.sql("SELECT 1 FROM semel_records WHERE NOT open"))
    if not synchronous:
        standby.stop()
    api.finish("last")
    api.start(key="interrupted", lease={"seconds": 1})
    primary.crash()
    standby.start()
    eventually(lambda: metric(server.ops_address, "semel_store_up") == 0)
    run = terminal(server)
    examine, confirm, list_doubt, check_for_loss = steps("Postgres failed over")

    assert "is a standby" in run(examine)
    standby.promote()
    assert re.search(r"is a primary.*WARNING +store main, standby", run(examine), re.S)
    eventually(lambda: run(confirm) == 'semel_store_up{store="main"} 1.0\n')
    if synchronous:
        assert "no loss" in run(check_for_loss)
        eventually(lambda: "interrupted" in run(list_doubt))
    else:
        accept_the_loss(run)
    await_a_grant(api)


def test_restore_from_a_backup(postgres, make_server, connect):
    store = RenamedDump(postgres)
    server = make_server(store.url)
    api = connect(server)
    restore = store.save()
    api.finish("since the backup")
    restore()
    run = terminal(server)
    (migrate,) = steps("Restore from a backup")
    assert "up to date" in run(migrate)
    accept_the_loss(run)
    await_a_grant(api)

    show, accept_clock = steps("The store's clock stepped")
    assert "--accept-loss by " in run(show)
    assert "nothing for --accept-clock" in run(accept_clock)


def accept_the_loss(run):
    show, accept = steps("The store has lost writes")
    eventually(lambda: re.search(r"Writes from .* to \S+Z may be missing", run(show)))
    assert run(accept).startswith("Done.")


def await_a_grant(api):
    eventually(
        lambda: api.start(key="new", attempt_id="the same on each try"), ignoring=grpc.RpcError
    )
