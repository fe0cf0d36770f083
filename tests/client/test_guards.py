"""Mistakes that would give a wrong result, a second run or a leak are refused, or made harmless."""

import marshal
import pickle
import socket
import urllib.request
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest


def protect(client, **options):
    defaults = {"key": lambda key: key, "scope": "", "on_unknown": "hold"}
    return client.idempotent("pay", **defaults | options)


def account_class(client, **options):
    class Account:
        def __init__(self, name):
            self.name = name

        @protect(client, **options)
        def pay(self, key: str) -> str:
            return self.name

    return Account


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scope": lambda key: "shop"},
        {"key": lambda self, key: key},
        {"key": lambda _, key: key},
        {"scope": lambda self: "shop"},
    ],
)
def test_a_method_whose_key_and_scope_ignore_self_is_refused(client, options):
    with pytest.raises(TypeError, match='ignore="self"'):
        account_class(client, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"scope": lambda self: self.name},
        {"scope": lambda account, key: account.name},
        {"scope": lambda *given: given[0].name},
        {"scope": lambda self: "".join(self.name for _ in "x")},
        {"key": lambda key, self: f"{self.name}:{key}"},
    ],
)
def test_a_method_whose_key_or_scope_reads_self_keeps_instances_apart(client, key, options):
    account = account_class(client, **options)
    assert [account(name).pay(key) for name in ("ann", "bob")] == ["ann", "bob"]


@pytest.mark.parametrize("options", [{}, {"payload": lambda key: key}])
def test_instances_share_keys_when_that_is_asked_for(client, key, options):
    service = account_class(client, ignore="self", **options)
    assert [service(name).pay(key) for name in ("one", "two")] == ["one", "one"]


def runs_of(client, key, work, retry_on):
    """How often two calls run work that raises."""
    runs = []

    @protect(client, retry_on=retry_on)
    def pay(key: str) -> None:
        runs.append(key)
        work()

    for _ in range(2):
        with pytest.raises(Exception):  # noqa: B017 - the number of runs is what is checked.
            pay(key)
    return len(runs)


class NotSent(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "cause", "retry_on", "runs"),
    [
        (TimeoutError, None, OSError, 1),
        (TimeoutError, None, Exception, 1),
        (ConnectionResetError, None, ConnectionError, 1),
        (BrokenPipeError, None, BaseException, 1),
        (NotSent, TimeoutError, Exception, 1),
        (ConnectionRefusedError, None, OSError, 2),
        (TimeoutError, None, (OSError, TimeoutError), 2),
        (NotSent, TimeoutError, NotSent, 2),
        (NotSent, TimeoutError, (Exception, TimeoutError), 2),
    ],
)
def test_retry_on_covers_a_lost_answer_only_by_name(client, key, error, cause, retry_on, runs):
    def work():
        raise error from cause

    assert runs_of(client, key, work, retry_on) == runs


@pytest.mark.parametrize("get", [httpx.get, urllib.request.urlopen])
def test_a_librarys_own_timeout_is_not_covered_by_inheritance(client, key, get):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert runs_of(client, key, lambda: get(url, timeout=0.05), Exception) == 1


@pytest.mark.parametrize(
    "results", [pickle, marshal, SimpleNamespace(dumps=repr, loads=pickle.loads)]
)
def test_a_serialiser_that_runs_stored_bytes_is_refused(client, results):
    with pytest.raises(TypeError, match="could run code"):
        protect(client, results=results)(lambda key: key)


@pytest.mark.parametrize("looks", [True, False])
def test_a_block_that_reconciles_must_read_previous_unknown(side, key, looks):
    def block():
        return side.once("pay", key, scope="", payload=1, on_unknown="reconcile")

    with block() as first:
        assert first.replay is None
        side.resolve(first.fail("unknown"))
    refused = pytest.raises(RuntimeError, match=r"never read attempt\.previous_unknown")
    with nullcontext() if looks else refused, block() as second:
        assert second.replay is None
        if looks:
            assert second.previous_unknown
    with block() as third:
        assert third.replay is not None
