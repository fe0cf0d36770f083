"""What a reconciler may not do, against a server that checks tokens."""

import hashlib

import pytest

import semel
from semel import NOTHING_HAPPENED, Findings, Result, State
from semel_server.core.errors import ConfigError
from tests.gateway.harness import Service, gateway_on_a_thread
from tests.ops.helpers import Api, bearer, metric, refusal
from tests.reconcile.helpers import hold, settle, state
from tests.support.waiting import eventually

TOKENS = {role: f"{role}-token-0123456789abcdef" for role in ("write", "reconciler")}


@pytest.fixture(scope="module")
def server_settings():
    callers = {
        role: {
            "token_sha256": hashlib.sha256(token.encode()).hexdigest(),
            "namespaces": ["default"],
            "role": role,
        }
        for role, token in TOKENS.items()
    }
    return {"callers": callers}


@pytest.fixture
def client(grpc_addr, closing):
    return closing(semel.Client(grpc_addr, token=TOKENS["write"], timeout=60))


@pytest.fixture
def reconciling(grpc_addr, closing):
    return closing(semel.Client(grpc_addr, token=TOKENS["reconciler"], timeout=60))


def nothing(doubt):
    return NOTHING_HAPPENED


def test_a_key_whose_owner_is_alive_is_never_asked_about(client, reconciling, operation):
    with client.once(operation, "k", scope="alice", on_unknown="hold", payload=1) as attempt:
        assert attempt.replay is None
        assert settle(reconciling, operation, nothing) == Findings()
    assert state(client, operation, "k").state is State.COMPLETED


@pytest.mark.parametrize("owner", ["renews", "completes"])
def test_an_owner_that_comes_back_during_the_question_keeps_its_key(
    client, reconciling, operation, owner
):
    names = {"operation": operation, "scope": "alice"}
    token = client.claim("k", **names, fingerprint="f", on_unknown="hold", lease=0.1).token
    eventually(lambda: state(client, operation, "k").held)

    def find(doubt):
        if owner == "renews":
            client.renew("k", token, **names, lease=600)
        else:
            client.complete("k", token, Result(body=b"1"), **names)
        return NOTHING_HAPPENED

    assert eventually(lambda: settle(reconciling, operation, find).overtaken) == 1
    retry = client.claim("k", **names, fingerprint="f")
    assert retry.outcome.name == {"renews": "IN_PROGRESS", "completes": "REPLAY"}[owner]


def test_a_key_whose_owner_reported_a_result_is_never_freed(client, reconciling, operation):
    [token] = hold(client, operation, ["k"])
    assert settle(reconciling, operation, nothing) == Findings(nothing_happened=1)
    with pytest.raises(semel.LeaseLostError):
        client.complete("k", token, operation=operation, scope="alice")
    assert settle(reconciling, operation, nothing) == Findings(unusable=1)
    assert state(client, operation, "k").held
    assert settle(reconciling, operation, lambda _: "ch_1") == Findings(happened=1)


def test_its_token_cannot_correct_erase_or_read_a_result(
    client, reconciling, operation, grpc_channel
):
    hold(client, operation, ["k"])
    assert settle(reconciling, operation, lambda _: "secret") == Findings(happened=1)
    api = Api(grpc_channel, metadata=bearer(TOKENS["reconciler"]))
    names = {"scope": semel.wire_scope(operation, "alice"), "key": "k"}
    for call, fields in [
        (api.correct, names | {"result": {"body": b"1"}, "reason": "r"}),
        (api.redact, names | {"reason": "r"}),
        (api.erase, {"account": "alice", "reason": "r"}),
        (api.history, names),
        (api.list, {"operation": operation}),
        (api.lookup, names),
        (api.claim, names | {"fingerprint": "f"}),
    ]:
        assert isinstance(refusal(call, **fields), semel.AuthError), fields
    again = {
        "resolutions": [names | {"attempt": 1, "not_run": True, "reason": "r", "revision": "0"}]
    }
    assert b"secret" not in api.resolve_many(**again).SerializeToString()
    assert state(client, operation, "k").result.body == b'"secret"'


def test_a_token_without_the_role_stops_it_at_its_start(client, operation):
    with pytest.raises(semel.AuthError):
        client.reconciler(operation, nothing).run()


def test_a_gateway_needs_a_reconcilers_token_beside_its_own(grpc_addr, monkeypatch):
    monkeypatch.setenv("SEMEL_TOKEN", TOKENS["write"])
    with Service() as service:
        settings = {"upstream": service.url, "reconcile_url": service.url, "reconcile_secret": "s"}
        with (
            pytest.raises(ConfigError, match="SEMEL_RECONCILER_TOKEN"),
            gateway_on_a_thread(grpc_addr, **settings),
        ):
            pass
        with gateway_on_a_thread(
            grpc_addr, **settings, reconciler_token=TOKENS["reconciler"]
        ) as it:
            name = "semel_reconciler_last_round_timestamp_seconds"
            assert eventually(lambda: metric(it.ops_address, name, operation="shop")) > 0
