import pytest

import semel
from semel import Result, State, limits


def once(side, key, **options):
    return side.once(
        "ship", key, **{"scope": "", "payload": {"n": 1}, "on_unknown": "hold", **options}
    )


def test_the_block_runs_once_and_others_see_its_result(side, key):
    with once(side, key) as attempt:
        assert attempt.replay is None
        with pytest.raises(semel.InProgressError), once(side, key):
            pass
        side.resolve(attempt.complete(Result.from_json({"id": 7}, code=201)))
    with side.once("ship", key, scope="", json_payload='{"n": 1.0}', on_unknown="hold") as attempt:
        assert (attempt.replay.code, attempt.replay.json()) == (201, {"id": 7})
        with pytest.raises(RuntimeError, match="replay"):
            side.resolve(attempt.complete(Result()))


def test_a_clean_exit_completes_and_an_exception_is_unknown(side, key):
    with once(side, key) as attempt:
        assert attempt.replay is None
    assert side.lookup(key, scope="ship").result == Result()
    with pytest.raises(KeyError), once(side, key, scope="other"):
        raise KeyError
    assert side.lookup(key, scope="ship:other").held


def test_a_block_that_never_reads_its_replay_is_recorded_and_then_raises(side, key):
    for body in (b"first", b"second"):
        with (
            pytest.raises(RuntimeError, match=r"never read attempt\.replay"),
            once(side, key) as it,
        ):
            if body == b"first":
                side.resolve(it.complete(Result(body=body)))
    assert side.lookup(key, operation="ship").result.body == b"first"


def test_nothing_undoes_a_success(side, key):
    with pytest.raises(KeyError), once(side, key) as attempt:
        side.resolve(attempt.complete(Result(body=b"done")))
        with pytest.raises(semel.AlreadyFinishedError):
            side.resolve(attempt.fail("retryable"))
        raise KeyError
    assert side.lookup(key, operation="ship").result.body == b"done"


def test_a_result_that_cannot_be_sent_still_finishes_the_key(side, key):
    with pytest.raises(semel.InvalidArgumentError, match="Result"), once(side, key) as attempt:
        side.resolve(attempt.complete({"not": "a result"}))
    record = side.lookup(key, operation="ship")
    assert (record.state, record.result.omitted) == (State.COMPLETED, True)


def test_an_oversized_result_keeps_its_code_and_headers(side, key):
    headers = (("location", "/1"),)
    with once(side, key) as attempt:
        assert attempt.replay is None
        side.resolve(attempt.complete(Result(201, headers, bytes(limits.RESULT_BYTES))))
    assert side.lookup(key, operation="ship").result == Result(201, headers, omitted=True)


def test_any_failure_can_be_reported_with_any_message(side, key):
    with once(side, key) as attempt:
        assert attempt.replay is None
        side.resolve(attempt.fail("retryable", message="a\x00\ud800" * 1000))
    with once(side, key) as attempt:
        assert attempt.replay is None
        side.resolve(attempt.fail("final", Result(402)))
    with once(side, key) as attempt:
        assert attempt.replay == Result(402, failed=True)


def test_an_attempt_that_ended_on_another_thread_is_not_current(service, key, threads):
    with semel.Client(service.address) as client:
        attempt = once(client, key).__enter__()
        assert (semel.current(), attempt.replay) == (attempt, None)
        threads.submit(attempt.__exit__, None, None, None).result()
        with pytest.raises(LookupError):
            semel.current()
