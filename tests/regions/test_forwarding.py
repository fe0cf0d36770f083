"""A sticky namespace, used from the region that is not its home."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import grpc
import pytest
from grpc import StatusCode

from semel.v1 import admin_pb2, admin_pb2_grpc
from semel.v1 import idempotency_pb2 as pb
from tests.regions.world import refusal
from tests.support.waiting import eventually

STICKY = '[namespaces.pay]\nhome = "eu"\n'
HOME_DOWN = (StatusCode.UNAVAILABLE, "HOME_UNAVAILABLE")


def caller(name, role="write"):
    digest = sha256(f"{name}-token".encode()).hexdigest()
    return f'[callers.{name}]\ntoken_sha256 = ["{digest}"]\nnamespaces = ["pay"]\nrole = "{role}"\n'


@pytest.fixture
def regions(start_regions, redis):
    us, eu = start_regions(STICKY, redises=(redis.url, redis.url))
    eventually(lambda: not refusal(us.claim, "pay", "open?"))
    return us, eu


def test_every_operation_reaches_the_home(regions):
    us, eu = regions
    named = {"namespace": "pay", "key": "k"}
    grant = us.claim("pay", "k", lease={"seconds": 77})
    assert (grant.attempt, grant.lease.seconds) == (1, 77)
    assert eu.claim("pay", "k").outcome == pb.OUTCOME_IN_PROGRESS
    checkpoint = pb.Checkpoint(sequence=1, data=b"step")
    us.call("Renew", pb.RenewRequest(**named, token=grant.token, checkpoint=checkpoint))
    us.call("Fail", pb.FailRequest(**named, token=grant.token, kind=pb.FAILURE_KIND_UNKNOWN))

    second = eu.claim("pay", "k")
    assert (second.attempt, second.previous_unknown, second.checkpoint) == (2, True, checkpoint)
    lost = refusal(us.complete, "pay", "k", grant, b"late")
    assert lost == (StatusCode.FAILED_PRECONDITION, "LEASE_LOST")
    us.complete("pay", "k", second, b"paid")
    lookup = pb.LookupRequest(**named)
    assert us.call("Lookup", lookup) == eu.call("Lookup", lookup)


def test_a_cut_off_region_answers_only_from_what_it_holds(regions):
    us, eu = regions
    us.run("pay", "completed here", b"one")
    eu.run("pay", "replayed here", b"two")
    eu.run("pay", "only mismatched here", b"three")
    replay = us.claim("pay", "replayed here")
    assert us.claim("pay", "only mismatched here", fingerprint="g") == pb.ClaimResponse(
        outcome=pb.OUTCOME_MISMATCH
    )

    eu.inbound.cut()
    us.server.restart()
    assert us.claim("pay", "completed here").result.body == b"one"
    assert us.claim("pay", "replayed here") == replay
    assert us.claim("pay", "replayed here", fingerprint="g").outcome == pb.OUTCOME_MISMATCH
    assert refusal(us.claim, "pay", "only mismatched here") == HOME_DOWN
    assert refusal(us.claim, "pay", "new") == HOME_DOWN

    eu.inbound.heal()
    eventually(lambda: us.claim("pay", "new").attempt == 1, ignoring=grpc.RpcError)


def test_a_wait_happens_at_home_and_ends_before_the_deadline(regions):
    us, eu = regions
    grant = eu.claim("pay", "k", lease={"seconds": 600})
    # The shortest deadline that leaves the server its whole margin.
    impatient = us.claim("pay", "k", wait={"seconds": 60}, timeout=5)
    assert impatient.outcome == pb.OUTCOME_IN_PROGRESS
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(us.claim, "pay", "k", wait={"seconds": 20})
        eventually(lambda: "semel_parked 1" in eu.server.get("/metrics")[1])
        eu.complete("pay", "k", grant, b"paid")
        assert waiting.result().result.body == b"paid"


def test_a_draining_server_answers_a_forwarded_wait(regions):
    us, eu = regions
    eu.claim("pay", "k", lease={"seconds": 600})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(us.claim, "pay", "k", wait={"seconds": 60}, timeout=90)
        eventually(lambda: "semel_parked 1" in eu.server.get("/metrics")[1])
        assert us.server.stop() == 0
        assert waiting.result().outcome == pb.OUTCOME_IN_PROGRESS


def test_a_silent_home_is_unavailable_before_the_callers_deadline(regions):
    us, eu = regions
    eu.inbound.stall()
    assert refusal(us.claim, "pay", "k", timeout=60) == HOME_DOWN


def test_a_batch_may_mix_local_and_forwarded_namespaces(start_regions):
    us, eu = start_regions(STICKY + "[namespaces.local]\nregional = true\n")
    eventually(lambda: not refusal(us.claim, "pay", "open?"))
    claims = [
        {"claim": {"namespace": namespace, "key": "k", "fingerprint": "f"}}
        for namespace in ("pay", "local", "pay", "default")
    ]
    replies = us.call("Batch", pb.BatchRequest(operations=claims)).replies
    assert [reply.claim.outcome or reply.error.reason for reply in replies] == [
        pb.OUTCOME_ACQUIRED,
        pb.OUTCOME_ACQUIRED,
        pb.OUTCOME_IN_PROGRESS,
        "UNKNOWN_NAMESPACE",
    ]
    assert eu.claim("local", "k").outcome == pb.OUTCOME_ACQUIRED


def test_large_results_come_back_whole_and_the_rest_is_sent_again(regions):
    us, eu = regions
    bodies = [bytes([number]) * 1_000_000 for number in range(6)]
    for number, body in enumerate(bodies):
        eu.run("pay", str(number), body)
    claims = [{"claim": {"namespace": "pay", "key": str(n), "fingerprint": "f"}} for n in range(6)]
    replies = us.call("Batch", pb.BatchRequest(operations=claims)).replies
    assert [reply.error.reason for reply in replies].count("REPLY_TOO_LARGE") == 2
    for reply, body in zip(replies, bodies, strict=True):
        assert reply.HasField("error") or reply.claim.result.body == body


def test_a_redaction_at_home_reaches_the_other_regions_copies(regions):
    us, eu = regions
    us.run("pay", "k", b"secret")
    with eu.channel() as channel:
        request = admin_pb2.RedactRequest(namespace="pay", key="k", reason="asked to")
        admin_pb2_grpc.AdminServiceStub(channel).Redact(request)
    eventually(lambda: us.claim("pay", "k").result.omitted)
    assert us.claim("pay", "k").result.body == b""


def test_a_redaction_reaches_a_region_whose_own_store_is_down(start_regions, redis, postgres):
    us, eu = start_regions(STICKY, redises=(redis.url, redis.url))
    eventually(lambda: not refusal(us.claim, "pay", "open?"))
    us.run("pay", "k", b"secret")
    postgres.drop_database(us.server.store)
    with eu.channel() as channel:
        request = admin_pb2.RedactRequest(namespace="pay", key="k", reason="asked to")
        admin_pb2_grpc.AdminServiceStub(channel).Redact(request)
    eventually(lambda: us.claim("pay", "k").result.omitted)


def test_the_home_checks_and_records_the_original_caller(start_regions, certificates):
    both = STICKY + caller("checkout") + caller("oncall", "admin")
    tls = [
        *("--tls-cert", certificates.server.cert),
        *("--tls-key", certificates.server.key),
        *("--tls-client-ca", certificates.ca),
    ]
    us, eu = start_regions(
        both + caller("stranger") + caller("viewer"), both + caller("viewer", "read"), flags=tls
    )
    files = (certificates.ca, certificates.client.key, certificates.client.cert)
    us.credentials = eu.credentials = grpc.ssl_channel_credentials(*(f.read_bytes() for f in files))
    eventually(lambda: not refusal(us.claim, "pay", "open?", token="checkout-token"))

    assert refusal(us.claim, "pay", "k")[0] == StatusCode.UNAUTHENTICATED
    assert refusal(us.claim, "pay", "k", token="stranger-token")[0] == StatusCode.UNAUTHENTICATED
    assert refusal(us.claim, "pay", "k", token="viewer-token")[0] == StatusCode.PERMISSION_DENIED
    us.run("pay", "k", b"paid", token="checkout-token")

    with eu.channel() as channel:
        history = admin_pb2_grpc.AdminServiceStub(channel).History(
            admin_pb2.HistoryRequest(namespace="pay", key="k"),
            metadata=[("authorization", "Bearer oncall-token")],
        )
    assert [event.who for event in history.events] == ["checkout", "checkout"]
    assert all(event.where.endswith(" via us") for event in history.events)
