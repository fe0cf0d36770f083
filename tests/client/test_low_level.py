import pickle
from datetime import UTC, datetime, timedelta

import pytest

import semel
from semel import Checkpoint, Outcome, Result, State, limits
from tests.support.ports import free_port


def test_claim_complete_replay_and_lookup(side, key):
    assert side.lookup(key).state is State.ABSENT
    grant = side.claim(key, scope="", json_payload='{"a": 1}', lease=timedelta(seconds=20))
    assert (grant.outcome, grant.attempt, grant.lease) == (Outcome.ACQUIRED, 1, 20)
    assert grant.token not in repr(grant)
    busy = side.claim(key, scope="", json_payload=b'{"a":1.0}')
    assert busy.outcome is Outcome.IN_PROGRESS
    assert 0 < busy.retry_after <= 1

    result = Result(201, (("a", "1"), ("a", "2")), b"\x00\xff")
    expires_at = side.complete(key, grant.token, result)
    assert expires_at > datetime.now(UTC) + timedelta(hours=23)
    replay = side.claim(key, scope="", json_payload='{"a": 1, "at": 5}', ignore_fields=["/at"])
    assert (replay.outcome, replay.result, replay.expires_at) == (
        Outcome.REPLAY,
        result,
        expires_at,
    )
    assert side.claim(key, scope="", json_payload='{"a": 2}').outcome is Outcome.MISMATCH
    record = side.lookup(key)
    assert (record.state, record.result, record.lease_expires_at) == (State.COMPLETED, result, None)


def test_renew_fail_and_their_errors(side, key):
    first = side.claim(key, scope="", fingerprint="f")
    assert side.renew(key, first.token, lease=60, checkpoint=Checkpoint(1, b"one")) == 60
    side.fail(key, first.token, "unknown", message="timed out")
    assert side.lookup(key).message == "timed out"
    assert side.claim(key, scope="", fingerprint="f", on_unknown="hold").outcome is Outcome.HELD
    second = side.claim(key, scope="", fingerprint="f", on_unknown="reconcile")
    assert (second.previous_unknown, second.checkpoint) == (True, Checkpoint(1, b"one"))
    with pytest.raises(semel.LeaseLostError) as lost:
        side.complete(key, first.token)
    assert lost.value.reason == "LEASE_LOST"
    side.fail(key, second.token, "final", Result(body=b"no"))
    with pytest.raises(semel.AlreadyFinishedError):
        side.complete(key, second.token)
    assert side.claim(key, scope="", fingerprint="f").result == Result(body=b"no", failed=True)


def test_waiting_ends_with_the_result_or_with_the_wait(side, key, threads):
    grant = side.claim(key, scope="", fingerprint="f")
    claim = threads.submit(side.claim, key, scope="", fingerprint="f", wait=50)
    lookup = threads.submit(side.lookup, key, wait=50)
    assert side.claim(key, scope="", fingerprint="f", wait=0.3).outcome is Outcome.IN_PROGRESS
    assert not claim.done()
    side.complete(key, grant.token, Result(body=b"done"))
    assert claim.result().result.body == lookup.result().result.body == b"done"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"key": ""}, "key"),
        ({"key": None}, "key"),
        ({"key": "k" * 5_000_000}, "key"),
        ({"key": "a\x00b"}, "key"),
        ({"key": "\ud800"}, "key"),
        ({"scope": "s" * 513}, "scope"),
        ({"fingerprint": "f" * 256}, "fingerprint"),
        ({"fingerprint": "f" * 5_000_000}, "4 MiB"),
        ({"fingerprint": None}, "fingerprint"),
        ({"fingerprint": None, "json_payload": " " * 5_000_000}, "json_payload"),
        ({"fingerprint": None, "json_payload": b'"\xff"'}, "json_payload"),
        ({"lease": 0.01}, "lease"),
        ({"lease": float("nan")}, "lease"),
        ({"lease": "30s"}, "lease"),
        ({"wait": 61}, "wait"),
        ({"on_unknown": "maybe"}, "on_unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(side, key, options, named):
    with pytest.raises(semel.InvalidArgumentError, match=named):
        side.claim(**{"key": key, "scope": "", "fingerprint": "f", **options})
    assert side.lookup(key).state is State.ABSENT


def test_an_oversized_result_leaves_the_lease(side, key):
    grant = side.claim(key, scope="", fingerprint="f")
    with pytest.raises(semel.InvalidArgumentError, match=r"result .* 1 MiB"):
        side.complete(key, grant.token, Result(body=bytes(limits.RESULT_BYTES + 1)))
    side.complete(key, grant.token, Result(body=bytes(limits.RESULT_BYTES)))


def test_an_unknown_namespace_is_refused(make_side, service, key):
    with pytest.raises(semel.UnknownNamespaceError, match="paymnets"):
        make_side(service.address, namespace="paymnets").lookup(key)


def test_a_batch_answers_in_order_and_fails_alone(side, key):
    batch = side.batch()
    batch.claim(key, scope="", fingerprint="f")
    batch.claim("", scope="", fingerprint="f")
    batch.complete(key + "-other", "no such token")
    batch.lookup(key)
    for number in range(2500):
        batch.claim(number, scope=key, fingerprint="f")
    grant, invalid, lost, record, *many = side.resolve(batch.send())
    assert grant.outcome is Outcome.ACQUIRED
    assert isinstance(invalid, semel.InvalidArgumentError)
    assert isinstance(lost, semel.LeaseLostError)
    assert record.state is State.STARTED
    assert [claim.outcome for claim in many] == [Outcome.ACQUIRED] * 2500


def test_a_batch_past_4_mib_is_split_both_ways(side, key):
    bodies = [bytes([number]) * limits.RESULT_BYTES for number in range(9)]
    batch = side.batch()
    for number, body in enumerate(bodies):
        grant = side.claim(number, scope=key, fingerprint="f")
        batch.complete(number, grant.token, Result(body=body), scope=key)
    assert all(isinstance(reply, datetime) for reply in side.resolve(batch.send()))
    for number in range(9):
        batch.claim(number, scope=key, fingerprint="f")
    assert [claim.result.body for claim in side.resolve(batch.send())] == bodies


def test_settings_are_read_on_first_use(make_side, service, key, monkeypatch):
    side = make_side()
    monkeypatch.setenv("SEMEL_ADDRESS", f" {service.address}\n")
    monkeypatch.setenv("SEMEL_NAMESPACE", "payments")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    side.claim(key, scope="", fingerprint="f")
    assert make_side(service.address, namespace="payments").lookup(key).state is State.STARTED
    assert make_side(service.address, namespace="default").lookup(key).state is State.ABSENT


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"address": "https://127.0.0.1:1"}, "host:port"),
        ({"tls_ca": "missing.pem"}, "tls_ca"),
        ({"tls_ca": __file__}, "PEM"),
        ({"tls_cert": "cert.pem"}, "tls_key"),
        ({"token": "caf\u00e9"}, "token"),
    ],
)
def test_bad_settings_are_named(make_side, service, options, named):
    with pytest.raises(semel.InvalidArgumentError, match=named):
        make_side(**{"address": service.address, **options}).lookup("k")


def test_errors_survive_pickling():
    unrecorded = semel.UnavailableError("down")
    unrecorded.unrecorded, unrecorded.value = True, [1]
    busy = semel.InProgressError("busy", retry_after=0.5)
    for error in (unrecorded, busy, semel.StoredError("Declined", "no", {"code": 5})):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
