"""The middleware's pure parts. Scopes and fingerprints are stored, so their values are pinned."""

import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import semel
from semel._middleware.accounts import account_scope
from semel._middleware.http.fingerprints import fingerprints
from semel._middleware.http.replays import replay
from semel._middleware.http.request import Request, parse_key
from semel._middleware.http.response import ResponseBuffer
from semel._middleware.refusals import Problem, Refusal

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"


def request(headers):
    return Request("POST", "/pay", "b=2&a=1", headers.get, lambda _prefix: [])


def fingerprint(content_type, body, ignore_fields=()):
    sent = request({"content-type": content_type})
    return fingerprints(sent, body, body, (), (), ignore_fields).basic


def multipart(*parts, boundary=b"b"):
    start = b"--%s\r\nContent-Disposition: form-data; " % boundary
    return b"".join(start + b"%s\r\n\r\n%s\r\n" % part for part in parts) + b"--%s--" % boundary


@pytest.mark.parametrize(
    ("account", "scope"),
    [
        ("ann@example.com", "ann@example.com"),
        (0, "0"),
        (b"\xff:\n", "%FF%3A%0A"),
        ("é", "%C3%A9"),
        (("acme", 42), "acme:42"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ("a" * 256, "#02d7160d77e18c6447be80c2e355c7ed4388545271702c50253b0914c65ce5fe"),
    ],
)
def test_account_scopes(account, scope):
    assert account_scope(account) == scope


@pytest.mark.parametrize("account", [None, "", b"", False, (), ("acme", None)])
def test_no_account(account):
    with pytest.raises(Refusal) as refusal:
        account_scope(account)
    assert refusal.value.problem is Problem.UNAUTHENTICATED


@pytest.mark.parametrize("account", [True, object(), 1.0, {"id": 1}, ["a"], (("a",),)])
def test_values_that_do_not_identify_an_account(account):
    with pytest.raises(TypeError, match="caller must return"):
        account_scope(account)


@seeded
@given(st.sets(st.lists(st.text("a:%3A#\0\ud800", min_size=1), min_size=1).map(tuple)))
def test_accounts_never_share_a_scope(accounts):
    assert len({account_scope(account) for account in accounts}) == len(accounts)


@pytest.mark.parametrize(
    ("header", "key"),
    [(" k ", "k"), ('"k";v=1', "k"), (r'"a,\"b"', 'a,"b'), ("007", "007"), ("a+/b==", "a+/b==")],
)
def test_keys(header, key):
    assert parse_key(header) == key


@pytest.mark.parametrize("header", ['"a", "a"', '" "', 'a"b', "a\0", '"é"', r'"\n"', "a\n"])
def test_malformed_keys(header):
    with pytest.raises(Refusal):
        parse_key(header)


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        (
            "application/json",
            b'{"a":1}',
            "54ab267d354f8e442f28406020f40720405e3339b7dfdf4995b4045a69764112",
        ),
        (FORM, b"a=1", "76bd231b7494acb3af63d847e45b2d76601fc3e4085c4f9cc22a2a73553a8f62"),
        (
            MULTIPART,
            multipart((b'name="a"', b"1")),
            "28ac0f0f7d80c887397bcc5a9d9209094cbeae2bcbd112459fed364ace3581b6",
        ),
        ("text/plain", b"a", "fa971c94a7ceff8c863c6a3bf43d1ce0acc261364160c10d1b669e9217785e6d"),
    ],
)
def test_fingerprints_are_stable(content_type, body, expected):
    assert fingerprint(content_type, body) == "http-v1:" + expected


def test_respellings_agree():
    assert fingerprint("Application/JSON ; charset=utf-8", b"[1.0]") == fingerprint(
        "application/vnd.api+json", b"[1]"
    )
    assert fingerprint(FORM, b"a=x+y&b=%c3%a9") == fingerprint(FORM, "b=é&a=x%20y".encode())
    assert fingerprint(FORM, b"a=1&%C3%A9=2", ["/é"]) == fingerprint(FORM, b"a=1")
    parts = (b'name="a"', b"1"), (b'name="b"', b"2")
    assert fingerprint(MULTIPART, multipart(*parts)) == fingerprint(
        'multipart/form-data; boundary="C"', multipart(*parts[::-1], boundary=b"C")
    )


def test_changes_differ():
    bodies = [
        *[
            (FORM, b)
            for b in [b"a=1&a=2", b"a=2&a=1", b"a=%fe", b"a=%ff", b"a=", b"", b"a=1%26a=2"]
        ],
        *[(FORM, b) for b in [b'{"tel":"+1"}', b'{"tel":" 1"}']],
        *[(MULTIPART, b) for b in [b"junk", b"other junk"]],
        *[(MULTIPART, multipart((b'name="a"', value))[:-5]) for value in [b"1", b"2"]],
        *[(MULTIPART, multipart((b'name="a"; filename="%s"' % n, b""))) for n in [b"x", b"y"]],
        *[("application/json", b) for b in [b"[NaN]", b"[Infinity]", b"[" * 200, b"\xff"]],
    ]
    assert len({fingerprint(*body) for body in bodies}) == len(bodies)


@seeded
@given(st.sampled_from([FORM, MULTIPART, "a/json"]) | st.text(), st.integers(0, 60), st.binary())
def test_any_body_has_a_fingerprint(content_type, at, damage):
    body = multipart((b'name="a"', b"1"))
    assert fingerprint(content_type, body[:at] + damage + body[at:]).startswith("http-v1:")


def test_hop_by_hop_headers_are_dropped_and_repeats_kept():
    kept = [("Link", "<a>"), ("Link", "<b>")]
    dropped = [("Connection", "close, X-Hop"), ("x-hop", "1"), ("SET-COOKIE", "a"), ("TE", "x")]
    assert list(ResponseBuffer(200, dropped + kept).result().headers) == kept


def test_a_file_that_the_web_server_sends_is_not_a_broken_stream():
    assert (
        ResponseBuffer(200, [("X-Sendfile", "/a.pdf"), ("Content-Length", "9")]).result().code
        == 200
    )


def test_a_result_that_an_operator_stored_without_a_status():
    assert replay(semel.Result(), request({})).status == 200
    assert replay(semel.Result(failed=True), request({})).status == 500


def test_the_media_type_does_not_depend_on_the_parsers_version(monkeypatch):
    expected = fingerprint("application/json", b"[1]")
    # The oldest supported python-multipart keeps the case of a type that has parameters.
    oldest = lambda value: (value.partition(";")[0].encode(), {})  # noqa: E731
    monkeypatch.setattr("semel._middleware.http.bodies.parse_options_header", oldest)
    assert fingerprint("Application/JSON; charset=utf-8", b"[1.0]") == expected
