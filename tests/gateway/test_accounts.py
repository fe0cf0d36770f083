"""Each way of naming the account. No account ever gets another's response or cookie."""

import base64
import hashlib
import json
import time
from dataclasses import replace

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from semel import State
from semel_server.core.errors import ConfigError
from tests.gateway.harness import TIMINGS, Service, problem, replayed, response
from tests.support.waiting import eventually

REFUSED = (401, "unauthenticated")
JWT = {"jwt_issuer": "https://login.example", "jwt_audience": "shop"}
KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
ANN_KEY, BOB_KEY = "sk_live_ann_0123456789", "sk_live_bob_0123456789"


def token(sub="ann", *, key=KEY, algorithm="ES256", kid=None, **changes):
    claims = {"sub": sub, "iss": JWT["jwt_issuer"], "aud": "shop", "exp": time.time() + 600}
    claims = {name: value for name, value in (claims | changes).items() if value is not None}
    return jwt.encode(claims, key, algorithm, {"kid": kid} if kid else None)


def bearer(credential):
    return {"user": None, "headers": {"Authorization": f"Bearer {credential}"}}


def pem(key):
    spki = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, spki)


def jwks(**keys):
    public = jwt.algorithms.ECAlgorithm.to_jwk
    entries = [public(key.public_key(), as_dict=True) | {"kid": kid} for kid, key in keys.items()]
    return response(200, json.dumps({"keys": entries}).encode())


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key.pem").write_bytes(pem(KEY))
    return str(tmp_path / "key.pem")


@pytest.mark.parametrize("way", ["header", "jwt", "api key"])
def test_no_account_gets_anothers_response_or_cookie(open_shop, key_file, way):
    settings, ann, bob = {
        "header": ({}, {"user": "ann"}, {"user": "bob"}),
        "jwt": ({"caller_jwt": key_file, **JWT}, bearer(token("ann")), bearer(token("bob"))),
        "api key": ({"caller_api_key": "Authorization"}, bearer(ANN_KEY), bearer(BOB_KEY)),
    }[way]
    answers = [response(201, name.encode(), [f"Set-Cookie: id={name}"]) for name in ("ann", "bob")]
    shop = open_shop(*answers, **settings)
    got = [shop.post(**who) for who in (ann, bob, ann, bob)]
    assert [(it.text, it.headers.get("Set-Cookie")) for it in got] == [
        ("ann", "id=ann"),
        ("bob", "id=bob"),
        ("ann", None),
        ("bob", None),
    ]
    assert [seen.headers["Cookie"] for seen in shop.service.seen] == [None, None]


def test_the_gateway_keeps_no_cookies_of_a_named_upstream(open_shop, closing):
    service = closing(Service(response(200, b"", ["Set-Cookie: id=ann"])))
    shop = open_shop(upstream=f"localhost:{service.port}")  # aiohttp keeps none for an IP address
    shop.get(user="ann"), shop.get(user="bob")
    assert service.seen[1].headers["Cookie"] is None


def test_a_header_names_the_account_whatever_credential_the_proxy_saw(open_shop):
    shop = open_shop()
    assert shop.post(headers={"Authorization": "Bearer old"}).text == "run 1"
    assert replayed(shop.post(headers={"Authorization": "Bearer refreshed"}))
    # A proxy sets no account for a credential that is missing or has expired.
    assert problem(shop.post(user=None, headers={"Authorization": "Bearer old"})) == REFUSED
    assert problem(shop.post(user="ann", headers={"X-User": "bob"})) == REFUSED
    assert problem(shop.post(user=None, headers={"X_User": "ann"})) == REFUSED
    assert problem(shop.post(headers={"Connection": "x-user"})) == REFUSED
    assert shop.service.runs == 1


def test_only_a_trusted_proxy_is_believed(open_shop):
    shop = open_shop(trusted_proxies="127.0.0.2, 10.0.0.0/8")
    claims = ["X-Forwarded-For: 203.0.113.9", "X-Forwarded-Proto: https", "X-Real-IP: 203.0.113.9"]
    claims += ["X_Forwarded_For: 203.0.113.1", "Forwarded: for=x", "X-Forwarded-Host: shop.example"]
    request = shop.head(*claims) + b"pay"
    assert shop.raw(request, "127.0.0.2").text == "run 1"
    assert problem(shop.raw(request, "127.0.0.3")) == REFUSED
    shop.raw(request.replace(b"Idempotency-Key", b"X-Other"), "127.0.0.3")
    believed, doubted = (
        {name: it for name, it in seen.headers.items() if name.startswith(("x", "forwarded"))}
        for seen in shop.service.seen
    )
    assert believed == {
        "x-user": "ann",
        "x-forwarded-for": "203.0.113.9, 127.0.0.2",
        "x-forwarded-proto": "https",
        "x-forwarded-host": "shop.example",
        "x-real-ip": "203.0.113.9",
        "forwarded": "for=x",
    }
    assert doubted == {
        "x-other": shop.key,
        "x-forwarded-for": "127.0.0.3",
        "x-forwarded-proto": "http",
        "x-forwarded-host": "127.0.0.1",
    }


def test_a_refreshed_jwt_keeps_its_keys_and_no_other_is_taken(open_shop, key_file):
    shop = open_shop(caller_jwt=key_file, **JWT)
    assert shop.post(**bearer(token())).text == "run 1"
    assert replayed(shop.post(**bearer(token(exp=time.time() + 900, jti="fresh"))))

    missing = shop.post()
    assert (problem(missing), missing.headers["WWW-Authenticate"]) == (REFUSED, "Bearer")
    head, _, signature = token("bob").split(".")
    for name, bad in {
        "expired": token(exp=time.time() - 60),
        "everlasting": token(exp=None),
        "early": token(nbf=time.time() + 600),
        "another key": token(key=OTHER_KEY),
        "altered": ".".join([head, token().split(".")[1], signature]),
        "unsigned": token(key=None, algorithm="none"),
        "another algorithm": token(key="s" * 32, algorithm="HS256"),
        "another issuer": token(iss="https://login.example.org"),
        "another audience": token(aud="other"),
        "no audience": token(aud=None),
        "another app's access token": token(aud=None, client_id="other"),
        "for another audience, by this app": token(aud="other", client_id="shop"),
        "an audience that only holds the name": token(aud="workshop"),
        "no account": token(None),
        "no id": token(True),
        "not a token": "é".encode().hex(),
        "a deep header": base64.urlsafe_b64encode(b"[" * 30_000).decode() + ".e30.AA",
        "an odd header": base64.urlsafe_b64encode(b'{"alg":[],"crit":7}').decode() + ".e30.AA",
    }.items():
        refused = shop.post(**bearer(bad))
        assert problem(refused) == REFUSED, name
        assert "invalid_token" in refused.headers["WWW-Authenticate"]
    assert shop.service.runs == 1
    assert shop.get(**bearer("not a token")).status_code == 201


def test_a_cognito_access_token_names_its_app_in_client_id(open_shop, key_file):
    shop = open_shop(caller_jwt=key_file, **JWT)
    assert shop.post(**bearer(token(aud=None, client_id="shop", token_use="access"))).is_success
    assert shop.post(**bearer(token(aud=["other", "shop"]))).text == "run 1"


def test_several_claims_can_name_the_account(open_shop, key_file, client):
    shop = open_shop(caller_jwt=key_file, jwt_claim="org, sub", **JWT)
    assert [shop.post(**bearer(token(7, org=org))).text for org in "aba"] == [
        "run 1",
        "run 2",
        "run 1",
    ]
    assert problem(shop.post(**bearer(token(7)))) == REFUSED
    assert client.lookup(shop.key, scope="shop:a:7").state is State.COMPLETED


@pytest.mark.parametrize("algorithm", ["RS256", "EdDSA", "HS256"])
def test_key_files_of_each_kind(open_shop, tmp_path, algorithm):
    if algorithm == "HS256":
        key = b"a shared secret of thirty-two bytes"
        entry = {"kty": "oct", "k": base64.urlsafe_b64encode(key).decode()}
        text = json.dumps({"keys": [entry]}, indent=1).encode()
    else:
        make = {"RS256": lambda: rsa.generate_private_key(65537, 2048)}
        text = pem(key := make.get(algorithm, ed25519.Ed25519PrivateKey.generate)())
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    shop = open_shop(caller_jwt=str(tmp_path / "key"), **JWT)
    assert shop.post(**bearer(token(key=key, algorithm=algorithm, kid="k"))).text == "run 1"
    assert problem(shop.post(**bearer(token()))) == REFUSED


def test_a_certificate_is_a_key_file_too(open_shop, certificates):
    shop = open_shop(caller_jwt=str(certificates.server.cert), **JWT)
    assert shop.post(**bearer(token(key=certificates.server.key.read_text()))).text == "run 1"


@pytest.mark.parametrize("text", [None, "", "hunter2", "[]", '{"keys": []}', "-----BEGIN X"])
def test_a_bad_key_file_stops_the_start(open_shop, tmp_path, text):
    if text is not None:
        (tmp_path / "key").write_text(text)
    with pytest.raises(ConfigError, match="caller_jwt") as refusal:
        open_shop(caller_jwt=str(tmp_path / "key"), **JWT)
    assert "hunter2" not in str(refusal.value)


def test_a_jwks_is_followed_through_an_outage_and_a_rotation(open_shop, closing):
    issuer = closing(Service(response(503)))
    timings = replace(TIMINGS, keys_cooldown=0, keys_refresh=0.1)
    shop = open_shop(caller_jwt=f"{issuer.url}/jwks", timings=timings, **JWT)
    old, new = bearer(token(kid="old")), bearer(token(key=OTHER_KEY, kid="new"))
    assert problem(shop.post(**old)) == (503, "unavailable")
    issuer.answers = [jwks(old=KEY)]
    assert shop.post(**old).text == "run 1"
    assert problem(shop.post(**new)) == REFUSED

    issuer.answers, reads = [response(503)], issuer.runs
    eventually(lambda: issuer.runs > reads + 1)
    assert replayed(shop.post(**old))
    issuer.answers = [jwks(new=OTHER_KEY)]
    eventually(lambda: shop.post(**old).status_code == 401)
    assert replayed(shop.post(**new))


def test_forged_tokens_do_not_flood_the_issuer(open_shop, closing):
    issuer = closing(Service(jwks(real=KEY)))
    timings = replace(TIMINGS, keys_cooldown=600)
    shop = open_shop(caller_jwt=f"{issuer.url}/jwks", timings=timings, **JWT)
    for kid in ("real", "a", "b"):
        assert problem(shop.post(**bearer(token(key=OTHER_KEY, kid=kid)))) == REFUSED
    assert issuer.runs == 1


def test_an_api_key_is_an_account_and_is_stored_only_as_a_hash(open_shop, client):
    answers = response(201, b"ann"), response(401), response(201, b"rotated")
    shop = open_shop(*answers, caller_api_key="Authorization")
    assert shop.post(**bearer(ANN_KEY)).text == "ann"
    assert replayed(shop.post(headers={"Authorization": f"bearer  {ANN_KEY}"}))
    account = hashlib.sha256(ANN_KEY.encode()).hexdigest()
    assert client.lookup(shop.key, operation="shop", scope=account).state is State.COMPLETED

    # The upstream judges a key that is forged or has expired, and its refusal is not stored.
    forged = shop.post(**bearer(BOB_KEY))
    assert (forged.status_code, forged.text) == (401, "")
    assert shop.post(**bearer(BOB_KEY)).text == "rotated"

    assert problem(shop.post()) == REFUSED
    for unfit in [
        f"Bearer {token()}",
        token(),
        "Basic " + base64.b64encode(b"ann:correct horse").decode(),
        "AWS4-HMAC-SHA256 Credential=AKIA/2026, Signature=0123456789abcdef",
        "Bearer short",
    ]:
        assert problem(shop.post(headers={"Authorization": unfit})) == REFUSED, unfit
    assert shop.service.runs == 3


def test_a_single_tenant_needs_no_credential_and_replays_no_cookie(open_shop):
    shop = open_shop(response(201, b"done", ["Set-Cookie: id=1"]), single_tenant=True)
    shop.post(user=None)
    for credential in (token(), token(exp=1), "forged"):
        again = shop.post(**bearer(credential))
        assert (replayed(again), again.headers.get("Set-Cookie")) == (True, None)


def test_no_user_shares_the_account_of_a_single_tenant_route(open_shop):
    shop = open_shop(routes={"hook": {"path": "/hook", "single_tenant": True}})
    assert shop.post("/hook", user=None).text == "run 1"
    assert shop.post(user="single:tenant").text == "run 2"
