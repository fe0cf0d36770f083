"""What a server process reports about the calls that it serves."""

import re
import sys

from opentelemetry.propagate import inject
from opentelemetry.sdk.trace import TracerProvider

from semel import Client
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.ops.collector import Collector, attributes
from tests.ops.helpers import metric, refusal
from tests.support.patient import LAUNCHER
from tests.support.programs import ROOT
from tests.support.waiting import eventually

BRIEF = '[namespaces.brief]\nretention = "1s"'


def test_each_decision_has_one_line_and_is_counted(
    database, make_redis, make_server, connect, semel
):
    redis = make_redis()
    server = make_server(database, redis.url, config=BRIEF, launcher=LAUNCHER)
    api = connect(server)

    def count(name, **labels):
        return metric(server.ops_address, f"idempotency_{name}", **labels)

    assert count("cache_hit_total") == count("conflict_total") == 0
    token = api.start(key="k")
    api.claim(key="k", fingerprint="f")
    api.claim(key="k", fingerprint="another")
    api.complete(key="k", token=token)
    eventually(redis.copy_names, what="the copy, which follows the reply")
    redis.flush()
    api.claim(key="k", fingerprint="f")
    assert (count("cache_hit_total", tier="store"), count("cache_hit_total", tier="redis")) == (
        1,
        0,
    )
    eventually(
        lambda: api.claim(key="k", fingerprint="f") and count("cache_hit_total", tier="redis")
    )
    hits = int(count("cache_hit_total"))
    assert count("conflict_total") == count("mismatch_total") == 1

    api.run_twice("twice")
    assert count("takeover_total") == count("late_complete_total") == 1

    brief = connect(server, "brief")
    brief.finish("old")
    eventually(lambda: brief.lookup(key="old").state == pb.STATE_EXPIRED)
    brief.claim(key="old", fingerprint="f")
    assert count("expired_total", namespace="brief") == 1
    left = "retry_retention_left_ratio_bucket"
    assert count(left, namespace="brief", le="0.0") == 1
    assert count(left, namespace="default", le="0.99") == 0
    assert count(left, namespace="default", le="+Inf") == hits
    eventually(lambda: metric(server.ops_address, "semel_reaped_rows_total") == 1)

    decisions = count("decisions_total")
    assert server.stop() == 0
    lines = server.events("decision")
    assert len(lines) == decisions
    key_hash = semel("hash", "k").out.strip()
    assert [line["decision"] for line in lines if line["key_hash"] == key_hash] == [
        *("MISS", "CONFLICT", "MISMATCH", "COMPLETED"),
        *["HIT"] * hits,
    ]
    (late,) = [line for line in lines if line["level"] == "warning"]
    assert (late["decision"], late["attempt"]) == ("LATE_COMPLETE", 1)


def test_callers_cannot_add_series_and_every_metric_is_documented(
    database, redis, make_server, connect
):
    server = make_server(database, redis.url, launcher=LAUNCHER)
    api = connect(server)

    def series_after(name):
        api.finish(name, scope=name)
        api.lookup(key=f"absent-{name}")
        refusal(api.lookup, namespace=name, key=name)
        lines = server.get("/metrics")[1].splitlines()
        return {line.rpartition(" ")[0] for line in lines if "store_" not in line}

    eventually(lambda: metric(server.ops_address, "idempotency_open_records") == 0)
    eventually(lambda: metric(server.ops_address, "semel_reaper_lag_seconds") == 0)
    eventually(lambda: metric(server.ops_address, "idempotency_stored_bytes") == 0)
    assert series_after("first") == series_after("second")
    served = set(
        re.findall(r"^# TYPE ((?:semel|idempotency)_\w+)", server.get("/metrics")[1], re.M)
    )
    reference = (ROOT / "docs/reference/telemetry.md").read_text()
    assert served == set(re.findall(r"^\| `((?:semel|idempotency)_\w+)` \| [cgh]", reference, re.M))


def test_a_write_whose_caller_has_left_is_still_logged(
    postgres, database, make_proxy, make_server, connect
):
    proxy = make_proxy(postgres.address)
    server = make_server(proxy.reroute(database), launcher=LAUNCHER)
    api = connect(server)
    request = pb.CompleteRequest(key="k", token=api.start(key="k"))
    proxy.delay(replies=1)
    call = IdempotencyServiceStub(api.channel).Complete.future(request)
    eventually(lambda: postgres.sql("SELECT 1 FROM semel_records WHERE NOT open", url=database))
    call.cancel()
    eventually(lambda: "COMPLETED" in server.log())
    proxy.heal()
    server.stop()
    assert [line["decision"] for line in server.events("decision")] == ["MISS", "COMPLETED"]


def test_a_quiet_log_level_keeps_only_what_matters(make_server, connect):
    server = make_server(flags=["--log-level", "warning"])
    connect(server).run_twice("k")
    server.stop()
    assert [line["decision"] for line in server.events("decision")] == ["LATE_COMPLETE"]


def test_spans_continue_the_callers_trace(closing, make_server, connect, semel):
    collector = closing(Collector())
    server = make_server(env=collector.env)
    connect(server).finish("not traced")
    tracer = TracerProvider().get_tracer("checkout")
    with Client(server.address) as client, tracer.start_as_current_span("pay") as parent:
        client.claim("k", scope="", fingerprint="f")
        traceparent = {}
        inject(traceparent)
        claims = [pb.Operation(claim={"key": key, "fingerprint": "f"}) for key in "kab"]
        IdempotencyServiceStub(connect(server).channel).Batch(
            pb.BatchRequest(operations=claims),
            metadata=[*traceparent.items(), ("tracestate", "a=b")],
        )
    server.stop()

    context = parent.get_span_context()
    claim, batched = spans = collector.spans()
    assert {int.from_bytes(span.trace_id) for span in spans} == {context.trace_id}
    assert {int.from_bytes(span.parent_span_id) for span in spans} == {context.span_id}
    assert claim.name == "semel.v1.IdempotencyService/Claim"
    assert parent.start_time < claim.start_time_unix_nano < claim.end_time_unix_nano
    assert attributes(claim)["semel.decision"] == "MISS"
    assert attributes(claim)["semel.key_hash"] == semel("hash", "k").out.strip()
    assert attributes(batched)["semel.decisions.MISS"] == 2
    assert attributes(batched)["semel.decisions.CONFLICT"] == 1
    assert batched.trace_state == "a=b"


def test_the_propagators_and_the_exporter_can_be_chosen(make_server, connect):
    """The console needs no endpoint. Without `tracecontext`, a traceparent means nothing."""
    trace_id = "ab" * 16
    metadata = [("traceparent", f"00-{trace_id}-{'cd' * 8}-01")]
    traced = {}
    for propagators in ("baggage,tracecontext", "baggage"):
        env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_PROPAGATORS": propagators}
        server = make_server(env=env)
        stub = IdempotencyServiceStub(connect(server).channel)
        stub.Lookup(pb.LookupRequest(key="k"), metadata=metadata)
        server.stop()
        traced[propagators] = trace_id in server.log()
    assert traced == {"baggage,tracecontext": True, "baggage": False}


def test_the_server_runs_without_the_otel_extra(closing, make_server, connect):
    without = "import sys; sys.modules['opentelemetry'] = None; import semel_server.__main__ as m"
    launcher = [sys.executable, "-c", f"{without}; m.main()"]
    server = make_server(env=closing(Collector()).env, launcher=launcher)
    connect(server).finish("k")
    assert len(server.events("tracing_off")) == 1
