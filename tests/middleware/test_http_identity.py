"""What makes two HTTP requests the same, and whose they are, in every framework."""

import gzip
import json
import subprocess
import uuid
import zlib

import brotli
import pytest

import semel
from semel import State
from semel._middleware.http.codings import zstd
from tests.middleware.apps import Answer, problem, replayed
from tests.support.programs import program

JSON = {"Content-Type": "application/json"}
MISMATCH = (422, "mismatch")


def test_two_services_never_replay_each_others_answers(open_site):
    shop = open_site(Answer(body=b"shop"), operation="shop")
    bank = open_site(Answer(body=b"bank"), operation="bank")
    assert [site.post().text for site in (shop, bank) * 2] == ["shop", "bank"] * 2
    assert (shop.runs, bank.runs) == (1, 1)


def test_headers_that_change_a_requests_meaning_are_compared(open_site):
    site = open_site(compare_headers=["X-Tenant"])
    first = {
        "Host": "a.example",
        "Content-Type": "image/png",
        "Content-Range": "bytes 0-2/6",
        "X-Tenant": "a",
    }
    site.post(headers=first)
    for change in [
        {"Host": "b.example"},
        {"X-Forwarded-Host": "b.example"},
        {"Content-Type": "image/gif"},
        {"Content-Range": "bytes 3-5/6"},
        {"X-HTTP-Method-Override": "DELETE"},
        {"X-Tenant": "A"},
    ]:
        refused = site.post(headers=first | change)
        assert problem(refused) == MISMATCH, change
    assert "content-range, content-type, host, x-http-method-override, x-tenant" in refused.text
    for change in [
        {"Host": "A.Example.:8443"},
        {"Host": "replica-2.internal", "X-Forwarded-Host": "a.example"},
        {"Content-Type": "Image/PNG; q=1"},
        {"User-Agent": "other", "X-Request-Id": "2"},
    ]:
        assert replayed(site.post(headers=first | change)), change
    assert site.runs == 1


def test_a_replicas_address_is_not_compared(open_site):
    site = open_site()
    site.post(headers={"Host": "10.0.0.1:8000"})
    for host in ["10.0.0.2", "[2001:db8::1]:80", "localhost:8000"]:
        assert replayed(site.post(headers={"Host": host}))


def test_the_host_can_be_left_out(open_site):
    site = open_site(ignore_headers=["Host"])
    site.post(headers={"Host": "eu.example"})
    assert replayed(site.post(headers={"Host": "us.example"}))


def test_a_bodys_compression_is_not_its_content(open_site):
    site, body = open_site(), b'{"amount": 10}'

    def send(coding, data):
        return site.post(content=data, headers=JSON | {"Content-Encoding": coding})

    first = gzip.compress(body, mtime=1)
    send("gzip", first)
    assert site.bodies == [first]
    for coding, data in [
        ("GZIP", gzip.compress(body, mtime=2)),
        ("x-gzip", gzip.compress(body[:5]) + gzip.compress(body[5:])),
        ("identity", b'{"amount":10.0}'),
        ("deflate", zlib.compress(body)),
        ("br", brotli.compress(body)),
        ("zstd", zstd.compress(body)),
        ("gzip, br", brotli.compress(gzip.compress(body))),
    ]:
        assert replayed(send(coding, data)), coding
    for coding, data in [("gzip", gzip.compress(b'{"amount": 11}')), ("gzip", body), ("x", body)]:
        assert problem(send(coding, data)) == MISMATCH


def test_a_body_that_inflates_past_the_limit_is_413(open_site):
    site = open_site(max_body=1000)
    headers = {"Content-Encoding": "gzip"}
    refused = site.post(content=gzip.compress(bytes(1001)), headers=headers)
    assert (problem(refused), site.state()) == ((413, "body-too-large"), State.ABSENT)
    assert site.post(content=gzip.compress(bytes(1000)), headers=headers).status_code == 201


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_put_and_delete_run_once_with_a_key_and_need_none(open_site, method):
    site = open_site(required=True)
    assert [site.post(method=method).text for _ in range(2)] == ["run 1", "run 1"]
    assert site.post(method=method, key=None).text == "run 2"
    assert problem(site.post(key=None)) == (400, "key-missing")


def test_a_public_route_has_no_account_and_takes_only_random_uuids(open_site):
    site = open_site(public=lambda _: True, caller=lambda _: 1 / 0)
    assert site.post(user=None).text == site.post(user="ann").text == "run 1"
    for key in ["signup-1", str(uuid.uuid1()), str(uuid.UUID(int=0))]:
        assert problem(site.post(user=None, key=key)) == (400, "key-malformed")
    private = open_site(Answer(body=b"private"))
    assert private.post(user="#public").text == "private"


def test_a_401_has_a_challenge(open_site):
    site = open_site()
    assert "Basic" in site.post(user=None).headers["WWW-Authenticate"]
    in_a_browser = site.post(user=None, headers={"Origin": "https://a.example"})
    assert in_a_browser.headers["WWW-Authenticate"] == "Bearer"
    own = open_site(challenge='Token realm="shop"')
    assert own.post(user=None).headers["WWW-Authenticate"] == 'Token realm="shop"'


@pytest.mark.extended
@pytest.mark.parametrize("framework", ["flask"])
def test_curl_anyauth_gets_in(open_site):
    site = open_site(caller=lambda environ: environ.get("HTTP_AUTHORIZATION") and "ann")
    command = [program("curl"), "-s", "--noproxy", "*", "--anyauth", "-u", "ann:secret", "-d", "1"]
    command += ["-H", f"Idempotency-Key: {site.key}", f"http://127.0.0.1:{site.port}/pay"]
    assert [subprocess.check_output(command) for _ in range(2)] == [b"run 1"] * 2


def test_the_key_may_come_from_another_header(open_site, key):
    site = open_site(key_header="X-GitHub-Delivery", required=True)
    delivery = {"X-GitHub-Delivery": key}
    assert [site.post(key=None, headers=delivery).text for _ in range(2)] == ["run 1"] * 2
    assert "X-GitHub-Delivery" in site.post().json()["detail"]


WEBHOOK = {"key_only": True, "on_unknown": "retry", "when": lambda _: True}


@pytest.mark.parametrize(
    "source", ["/event/id", lambda _, body: json.loads(body)["event"].get("id")], ids=["/", "f"]
)
def test_the_key_may_come_from_the_body(open_site, key, source):
    site = open_site(key=source, **WEBHOOK)
    assert site.post(key=None, json={"event": {"id": key}, "try": 1}).text == "run 1"
    again = gzip.compress(json.dumps({"event": {"id": key}, "try": 2}).encode())
    assert replayed(site.post(key=None, content=again, headers={"Content-Encoding": "gzip"}))
    assert site.post(json={"event": {}}).text == "run 2"
    assert json.loads(site.bodies[1]) == {"event": {}}
    for malformed in [True, 1.5, "", "a\n", {"a": 1}, "\ud800"]:
        body = json.dumps({"event": {"id": malformed}})
        assert problem(site.post(content=body)) == (400, "key-malformed")


@pytest.mark.parametrize("status", [400, 302, 500])
def test_a_route_that_compares_only_the_key_stores_only_success(open_site, status):
    site = open_site(Answer(status), Answer(200), **WEBHOOK)
    assert site.post(content=b"forged").status_code == status
    assert [site.post(content=body).text for body in (b"real", b"real again")] == ["run 2"] * 2


def test_adopt_honours_the_old_systems_keys(open_site, key):
    old = {key: semel.Result(code=201, body=b"from the old table")}
    site = open_site(adopt=lambda *_: old.pop(semel.current().key, semel.NOTHING_HAPPENED))
    assert site.post().text == site.post().text == "from the old table"
    assert site.post(key=key + "new").text == "run 1"


def test_nothing_runs_if_adopt_raises(open_site):
    findings = [semel.NOTHING_HAPPENED]
    site = open_site(adopt=lambda *_: findings.pop(), on_unknown="hold")
    found = findings.pop()
    assert (site.post().status_code, site.runs) == (500, 0)
    findings.append(found)
    assert site.post().text == "run 1"
