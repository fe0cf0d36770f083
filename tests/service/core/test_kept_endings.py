"""A server keeps the endings that its store could not take."""

import logging

import pytest

from semel.v1 import idempotency_pb2 as pb
from semel_server.service import kept_endings
from tests.service.core.harness import (
    FINAL,
    KIB,
    MINUTE,
    RETRYABLE,
    Key,
    SteeredServer,
    attempt_id,
    refused,
)
from tests.support.server import http_get
from tests.support.waiting import eventually

HOLD = pb.ON_UNKNOWN_HOLD


@pytest.fixture
def server(start, database):
    return start(database)


def kept(server):
    return server.server.dispatcher.kept


def unavailable(send, *args, **fields):
    with refused("STORE_UNAVAILABLE"):
        send(*args, **fields)


def test_endings_that_were_sent_once_land_when_the_store_is_back(server, start, database):
    paid, declined, released, withdrawn = keys = [Key(server.stub) for _ in range(4)]
    lost = attempt_id()
    tokens = [key.acquire(on_unknown=HOLD, attempt_id=lost) for key in keys]
    server.store.down = True
    for _ in range(2):
        unavailable(paid.complete, tokens[0], b"paid")
    unavailable(declined.fail, tokens[1], FINAL, result={"body": b"declined"})
    unavailable(released.fail, tokens[2], RETRYABLE)
    unavailable(withdrawn.fail, "", RETRYABLE, attempt_id=lost)
    assert "semel_kept_endings 4.0" in http_get(server.server.ops_address, "/metrics")[1]
    server.store.down = False
    eventually(lambda: not kept(server).count)
    other = start(database).stub
    assert [key.via(other).replay() for key in (paid, declined)] == [b"paid", b"declined"]
    assert all(key.via(other).acquire(on_unknown=HOLD) for key in (released, withdrawn))
    assert kept(server).size == 0


def test_a_retry_never_overtakes_a_kept_result(server, monkeypatch):
    monkeypatch.setattr(kept_endings, "_PAUSE", 3600)
    monkeypatch.setattr(kept_endings, "_PATIENCE_AT_STOP", 0)
    key = Key(server.stub)
    token = key.acquire()
    server.store.down = True
    unavailable(key.complete, token, b"paid")
    unavailable(key.lookup)
    server.store.down = False
    server.advance(MINUTE)
    server.advance(MINUTE)
    assert key.replay() == b"paid"


def test_a_kept_result_never_replaces_another_attempts(server, start, database):
    key, other = Key(server.stub), start(database)
    token = key.acquire(lease=0.1)
    server.store.down = True
    unavailable(key.complete, token, b"late")
    second = eventually(lambda: key.via(other.stub).claim().token)
    key.via(other.stub).complete(second, b"second")
    server.store.down = False
    eventually(lambda: not kept(server).count)
    assert key.replay() == b"second"


def test_what_does_not_fit_is_counted_and_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(kept_endings, "MAX_BYTES", 250 * KIB)
    keys = [Key(server.stub) for _ in range(3)]
    tokens = [key.acquire() for key in keys]
    server.store.down = True
    for key, token in zip(keys, tokens, strict=True):
        unavailable(key.complete, token, b"x" * 100 * KIB)
    unavailable(keys[2].fail, "", RETRYABLE, attempt_id=attempt_id())
    assert (kept(server).count, kept(server).dropped) == (2, 2)
    lines = [line for line in caplog.records if line.msg == "ending_not_kept"]
    assert [(line.kind, line.key_hash) for line in lines] == [
        (kind, keys[2].id[4:12].hex()) for kind in ("result", "withdrawal")
    ]
    server.store.down = False
    eventually(lambda: not kept(server).count)
    states = [key.lookup().state for key in keys]
    assert states == [pb.STATE_COMPLETED, pb.STATE_COMPLETED, pb.STATE_STARTED]


def test_a_server_that_stops_says_what_it_abandons(database, monkeypatch, caplog):
    monkeypatch.setattr(kept_endings, "_PATIENCE_AT_STOP", 0.2)
    with SteeredServer(database) as server:
        key = Key(server.stub)
        token = key.acquire()
        server.store.down = True
        unavailable(key.complete, token)
    (line,) = [line for line in caplog.records if line.msg == "ending_abandoned"]
    assert (line.levelno, line.key_hash) == (logging.ERROR, key.id[4:12].hex())
