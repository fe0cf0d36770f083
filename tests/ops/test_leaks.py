"""Markers go into everything secret, and must come out of no log, metric, trace or error."""

import base64
import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from uuid import uuid4

import grpc
import pytest

from semel.v1 import idempotency_pb2 as pb
from semel.v1 import peer_pb2, peer_pb2_grpc
from semel_server.core.commands import Verdict
from semel_server.core.errors import Reason
from semel_server.core.record import record_id
from tests.ops.collector import Collector
from tests.ops.helpers import Api, bearer, refusal
from tests.support.programs import ROOT
from tests.support.waiting import eventually

MARK = "Zq9marker"
BODY = MARK.encode()
RESULT = pb.Result(body=BODY, headers=[{"name": MARK, "value": MARK}])

# Stands in for a bug whose exception quotes all that it can reach, at the edge and in the engine.
BUGGY = """
import asyncio
from semel_server import __main__
from semel_server.core import rules
from semel_server.service import fields
from tests.support.patient import patient_timings

def fail(value):
    asyncio.get_running_loop().call_soon(int, repr(value))
    raise ValueError(value) from KeyError(value)

decide, text = rules.decide, fields.text
rules.decide = lambda r, c, *a: fail(c) if "engine bug" in c.key else decide(r, c, *a)
fields.text = lambda f, v, *a: fail(v) if "edge bug" in v else text(f, v, *a)
__main__.main(patient_timings())
"""

CONFIG = f"""
region = "us"
regions.eu.address = "{{peer}}"
namespaces.default.regional = true
namespaces.brief = {{{{ regional = true, retention = "1s" }}}}
namespaces.abroad.home = "eu"

[callers.operator]
token_sha256 = ["{sha256(f"admin-{MARK}".encode()).hexdigest()}"]
namespaces = ["*"]
role = "admin"

[callers.reader]
token_sha256 = ["{sha256(f"read-{MARK}".encode()).hexdigest()}"]
namespaces = ["*"]
role = "read"
"""


def key(name):
    return f"{name} {MARK}"


class Witness(grpc.UnaryUnaryClientInterceptor):
    """Keeps the text of every error, and every token that the server grants."""

    def __init__(self):
        self.errors = []
        self.tokens = set()

    def intercept_unary_unary(self, continuation, details, request):
        call = continuation(details, request)
        if call.exception():
            self.errors.append(f"{call.details()} {call.trailing_metadata()}")
        else:
            response = call.result()
            self.errors += [reply.error.message for reply in getattr(response, "replies", ())]
            self.tokens.add(getattr(response, "token", "") or MARK)
        return call


def drive_every_decision(api):
    named = {"key": key("a"), "scope": MARK}
    claim = named | {"json_payload": f'{{"{MARK}": "{MARK}"}}', "attempt_id": MARK * 2}
    claim["labels"] = {MARK: MARK}
    token = api.claim(**claim).token
    api.claim(**claim)
    api.claim(**claim | {"attempt_id": ""})
    api.claim(**named, fingerprint=MARK)
    api.renew(**named, token=token, checkpoint={"data": BODY})
    refusal(api.renew, **named, token=MARK)
    refusal(api.redact, **named, reason=MARK)
    api.complete(**named, token=token, result=RESULT)
    refusal(api.complete, **named, token=token)
    api.claim(**claim)
    api.lookup(**named)
    api.history(**named)
    api.list(**named)
    refusal(api.resolve, **named, attempt=1, result=RESULT, reason=MARK)
    api.redact(**named, reason=MARK)
    api.correct(**named, result=RESULT, reason=MARK)
    refusal(api.correct, **named, result=RESULT, reason=MARK, revision=MARK)
    api.erase(scope=MARK, reason=MARK)
    api.list(account=MARK, labels={MARK: MARK})

    api.fail(key=key("b"), token=api.start(key=key("b")), kind="FAILURE_KIND_RETRYABLE")
    api.hold(key("b"), message=MARK, http=True, strict_fingerprint=MARK)
    api.claim(key=key("b"), fingerprint="f")
    refusal(api.resolve, key=key("b"), attempt=2, result=RESULT, reason=MARK)
    api.resolve(key=key("b"), attempt=2, result={"code": 204}, reason=MARK)
    api.fail(key=key("c"), token=api.start(key=key("c")), kind="FAILURE_KIND_FINAL", result=RESULT)
    api.run_twice(key("d"), BODY)
    api.fail(key=key("h"), attempt_id=MARK * 2, kind="FAILURE_KIND_RETRYABLE")
    late = api.doubt(key("h"))
    api.doubt(key("h"))
    refusal(api.complete, key=key("h"), token=late)
    found = {"key": key("h"), "attempt": 2, "reason": MARK, "reconciler": True}
    found["revision"] = api.history(key=key("h")).entry.revision
    refusal(api.resolve, **found, not_run=True)
    api.resolve(**found, result=RESULT)

    brief = Api(api.channel, "brief", api.metadata)
    brief.finish(key("e"), BODY)
    eventually(lambda: brief.claim(key=key("e"), fingerprint="f").outcome == pb.OUTCOME_EXPIRED)


def drive_bad_requests(api):
    for fields in [
        {"key": key("long") * 99, "fingerprint": MARK},
        {"key": key("\n"), "fingerprint": MARK},
        {"key": key("f"), "fingerprint": MARK, "attempt_id": MARK},
        {"key": key("f"), "fingerprint": MARK, "labels": {key("name"): MARK}},
        {"key": key("f"), "fingerprint": MARK, "labels": {MARK: MARK * 99}},
        {"key": key("f"), "json_payload": f'{{"{MARK}": {MARK}'},
        {"key": key("f"), "json_payload": f'{{"{MARK}": 1, "{MARK}": 2}}'},
        {"key": key("f"), "json_payload": f'["{MARK}", NaN]'},
        {"key": key("f"), "json_payload": "{}", "ignore_fields": [MARK]},
        {"key": key("f"), "fingerprint": MARK, "namespace": "misspelt"},
        {"key": key("f"), "fingerprint": MARK, "namespace": "abroad"},
        {"key": key("edge bug"), "fingerprint": MARK},
        {"key": key("engine bug"), "fingerprint": MARK},
    ]:
        refusal(api.claim, **fields)
    refusal(api.complete, key=key("f"), token=MARK, result={"body": BODY * 200_000})
    refusal(api.list, page_token=MARK)
    refusal(api.history, key=key("edge bug"))
    for token in (f"wrong-{MARK}", f"read-{MARK}"):
        refusal(Api(api.channel, "", bearer(token)).claim, key=key("f"), fingerprint=MARK)
    raw = api.channel.unary_unary("/semel.v1.IdempotencyService/Claim")
    refusal(raw, b"\x1a\x0a\xff" + BODY, metadata=api.metadata)
    forward = peer_pb2.ForwardRequest(operations=[{"lookup": {"key": key("a")}}])
    peer_pb2_grpc.PeerServiceStub(api.channel).Forward(forward, metadata=api.metadata)
    api.finish(key("large"), BODY * 100_000)
    api.batch(operations=[{"lookup": {"key": key("large")}}] * 6)


def overload_then_cut_off(store, api, witness):
    operations = [{"lookup": {"key": key(number)}} for number in range(1000)]
    store.stall()
    with ThreadPoolExecutor(12) as pool:
        for _ in range(12):
            pool.submit(api.batch, operations=operations)
        try:
            eventually(lambda: any("overloaded" in error for error in witness.errors))
        finally:
            store.heal()
    store.cut()


def assert_clean(text, secrets=(MARK,)):
    spellings = [BODY.hex(), *(base64.b64encode(BODY[skip:])[:8].decode() for skip in range(3))]
    for secret in [*secrets, *spellings]:
        assert secret not in text, next(line for line in text.splitlines() if secret in line)


def test_no_marker_reaches_logs_metrics_traces_or_errors(
    postgres, database, make_redis, make_proxy, make_server, closing, connect
):
    redis = make_redis({"requirepass": MARK})
    collector = closing(Collector())
    store, peer = make_proxy(postgres.address), make_proxy(postgres.address)
    peer.cut()
    server = make_server(
        store.reroute(database).replace("postgres@", f"postgres:{MARK}@"),
        redis.url,
        config=CONFIG.format(peer=peer.address),
        flags=["--log-level", "debug"],
        env=collector.env | {"OTEL_TRACES_SAMPLER": "always_on", "PYTHONPATH": str(ROOT)},
        launcher=[sys.executable, "-c", BUGGY],
    )
    witness = Witness()
    channel = grpc.intercept_channel(connect(server).channel, witness)
    api = Api(channel, "", [*bearer(f"admin-{MARK}"), ("traceparent", MARK)])

    drive_every_decision(api)
    drive_bad_requests(api)
    api.start(key=key("corrupt"))
    damage = "UPDATE semel_records SET body = body || %s WHERE id = %s"
    postgres.sql(damage, [BODY, record_id("default", "", key("corrupt"))], url=database)
    refusal(api.lookup, key=key("corrupt"))

    def loss_is_noticed():
        postgres.sql("DELETE FROM semel_marks", url=database)
        with contextlib.suppress(grpc.RpcError):
            api.claim(key=key(uuid4()), fingerprint=MARK)
        return "STORE_LOST_WRITES" in witness.errors[-1]

    overload_then_cut_off(store, api, witness)
    redis.kill()
    refusal(api.claim, key=key("g"), fingerprint=MARK)
    eventually(lambda: server.events("store_down") and server.events("redis_down"))
    store.heal()
    eventually(loss_is_noticed)
    metrics = server.get("/metrics")[1]
    server.stop()

    logged = {line["decision"] for line in server.events("decision")}
    logged |= {line["reason"] for line in server.events("refused")}
    # That one needs a finding within one lease of an outage.
    assert logged == {*Verdict, *Reason} - {Verdict.OWNER_MAY_RENEW}
    for event in ("rpc_failed", "operation_failed", "group_failed", "library"):
        assert server.events(event)[0]["exception"][0]["type"] == "ValueError"
    assert len(collector.spans()) > 40
    assert len(witness.tokens) > 5
    for text in (server.log(), metrics, str(collector.exports), "\n".join(witness.errors)):
        assert_clean(text, witness.tokens)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--store", f"postgresql://semel:{MARK}@{{down}}/semel"],
        ["--store", f"postgresql://{{down}}/semel?password={MARK}"],
        ["--store", f"postgresql://semel:{MARK}@{{down}}/semel?no_such_option=1"],
        ["--store", f"postgresql://semel:{MARK}%@{{down}}/semel"],
        ["--store", f"mysql://semel:{MARK}@{{down}}/semel"],
        ["--store", f"redis://:{MARK}@{{down}}/0"],
        ["--redis", f"reddis://:{MARK}@{{down}}/0"],
        [f"postgresql://semel:{MARK}@{{down}}/semel"],
    ],
)
@pytest.mark.parametrize("command", ["serve", "doctor"])
def test_no_password_reaches_a_start_up_error(command, arguments, postgres, make_proxy, tmp_path):
    down = make_proxy(postgres.address)
    down.cut()
    ports = {"SEMEL_LISTEN": "127.0.0.1:0", "SEMEL_OPS_LISTEN": "127.0.0.1:0"}
    with subprocess.Popen(
        [sys.executable, "-m", "semel_server", command]
        + [argument.format(down=down.address) for argument in arguments],
        cwd=tmp_path,
        env=os.environ | ports,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        output = ""
        for line in process.stdout:
            output += line
            # A server starts while its store is down, and says why that is.
            if '"serving"' in line:
                process.terminate()
    assert process.returncode in (1, 2) or "store_down" in output
    assert "Traceback" not in output
    assert_clean(output)


@pytest.mark.parametrize("command", [["export"], ["import", os.devnull], ["retire"], ["rekey"]])
def test_no_secret_reaches_an_offline_commands_error(command, semel, tmp_path, monkeypatch):
    url = f"mysql://semel:{MARK}@127.0.0.1/semel"
    monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", MARK)
    for arguments in ([url], ["--store", url]):
        done = semel(*command, *arguments)
        assert done.status == 2
        assert_clean(done.out + done.err)
