"""Roles, the token's secrecy, forged forms, unknown hosts, and users' text."""

import json

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.console.helpers import TOKENS
from tests.support.waiting import eventually

pytestmark = pytest.mark.fast

MARKUP = "\"'></textarea></title><script>alert(1)</script><img src=x onerror=alert(1)>{{7*7}}"
READING = ("/", "/held", "/held/download", "/search", "/record", "/record/download", "/step")
CHANGES = ("/resolve", "/correct", "/redact", "/erase", "/erasure", "/upload")


def confirmation(visitor, key, scope="", reason="checked"):
    form = visitor.follow(visitor.record(key, scope), "Resolve")
    return visitor.send(form, "/resolve", finding="not-run", reason=reason, step="review")


@pytest.mark.parametrize("path", [*READING, *CHANGES])
def test_a_stranger_sees_only_the_sign_in_page(visit, path):
    assert visit().get(path).url.path == "/sign-in"


def test_a_shared_link_opens_after_signing_in(visit, api, key):
    api.finish(key, scope="charge:a&b")
    visitor = visit()
    page = visitor.send(visitor.record(key, "charge:a&b"), "/sign-in", token=TOKENS["support"])
    assert key in page.text and "Finished, and its result was stored" in page.text


@pytest.mark.parametrize("address", ["//localhost/x", "/\\localhost", "http://localhost", "/\t/x"])
def test_signing_in_never_leads_to_another_site(visit, address):
    visitor = visit()
    visitor.http.follow_redirects = False
    page = visitor.send(visitor.get("/sign-in"), "/sign-in", token=TOKENS["admin"], next=address)
    assert page.response.headers["location"] == "/"


@pytest.mark.parametrize("form", [" {}\n", "Bearer {}", "export SEMEL_TOKEN='{}'"])
def test_a_token_is_taken_as_it_is_pasted(visit, form):
    visitor = visit()
    page = visitor.send(visitor.get("/sign-in"), "/sign-in", token=form.format(TOKENS["support"]))
    assert "support-team" in page.text


@pytest.mark.parametrize(
    ("token", "why"),
    [
        (TOKENS["write"], "needs the support or the admin role"),
        (TOKENS["read"], "needs the support or the admin role"),
        ("semel_unknown", "does not know that token"),
        ("semel_é\n_unknown", "does not know that token"),
        ("", "does not know that token"),
        pytest.param("x" * 100_000, "does not know that token", id="a whole document"),
    ],
)
def test_other_tokens_are_refused_with_the_reason(visit, token, why):
    visitor = visit()
    page = visitor.send(visitor.get("/sign-in"), "/sign-in", token=token)
    assert page.status == 403 and why in page.text
    assert "semel_" not in page.response.text
    assert visitor.get("/").url.path == "/sign-in"


def test_support_sees_the_story_and_no_payload(visit, api, key):
    api.finish(key, b"card 4242")
    support = visit("support")
    page = support.record(key, show="text")
    assert "The work ran once" in page.text and "4242" not in page.response.text
    assert not {"Correct", "Redact", "Erase", "Show the result"} & set(page.links)
    assert support.get("/record/download", namespace="payments", key=key).status == 403


def test_support_sees_only_its_namespaces(visit):
    support = visit("support")
    assert "shipping" not in support.get("/").text
    assert support.get("/held", namespace="shipping").status == 403
    assert support.get("/record", namespace="shipping", key="any").status == 403


def test_support_changes_nothing_even_with_an_admins_form(visit, admin, api, key):
    api.hold(key)
    support = visit("support")
    own = support.get("/").forms["/sign-out"]
    form = confirmation(admin, key).forms["/resolve"] | own | {"step": "apply"}
    for path in (*CHANGES, "/upload/apply"):
        assert support.http.post(path, data=form).status_code == 403
    assert api.lookup(key=key).held
    assert not support.get("/held").checkboxes


def test_the_token_stays_on_the_consoles_side(visit, console, api, key):
    api.hold(key)
    visitor = visit()
    visitor.get("/sign-in")
    before = dict(visitor.http.cookies)
    visitor.sign_in("admin")
    visitor.send(confirmation(visitor, key), "/resolve", step="apply")
    assert dict(visitor.http.cookies) != before
    for response in visitor.responses:
        assert "semel_secret" not in f"{response.url} {response.headers.raw} {response.read()}"
        for cookie in response.headers.get_list("set-cookie"):
            assert "HttpOnly" in cookie and "SameSite=lax" in cookie

    def changes():
        lines = console.events("console_request")
        return [it["caller"] for it in lines if it["page"] == "/resolve" and it["status"] == 303]

    eventually(lambda: "admin-team" in changes())
    assert "semel_secret" not in console.log() and key not in console.log()


def test_signing_out_ends_the_session_for_any_copy_of_its_cookie(visit, admin):
    copy = visit()
    copy.http.cookies = dict(admin.http.cookies)
    assert copy.get("/").url.path == "/"
    admin.send(admin.get("/"), "/sign-out")
    assert copy.get("/").url.path == "/sign-in"


def test_a_change_needs_this_sessions_csrf_token_and_this_sites_page(visit, admin, api, key):
    api.hold(key)
    page = confirmation(admin, key)
    another = visit("admin").get("/").forms["/sign-out"]["csrf"]
    for forged in (
        {"csrf": ""},
        {"csrf": "é"},
        {"csrf": another},
        {"sent_with": {"Sec-Fetch-Site": "same-site"}},
        {"sent_with": {"Origin": "http://127.0.0.1:1"}},
        {"sent_with": {"Origin": "null"}},
    ):
        assert admin.send(page, "/resolve", step="apply", **forged).status == 403
    admin.get("/resolve", **page.forms["/resolve"], step="apply")
    assert api.lookup(key=key).held
    admin.send(page, "/resolve", {"Origin": str(admin.http.base_url)}, step="apply")
    assert not api.lookup(key=key).held


@pytest.mark.parametrize("path", [*CHANGES, "/upload/apply", "/sign-in", "/sign-out"])
def test_every_form_needs_the_csrf_token(admin, path):
    response = admin.http.post(path, data={"token": TOKENS["admin"]})
    assert response.status_code == 403 and "no longer valid" in response.text


def test_a_form_past_the_limit_is_refused(admin):
    assert admin.http.post("/correct", data={"body": "x" * 8_000_000}).status_code in (400, 413)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("LOCALHOST:1", 200),
        ("[::1]:8090", 200),
        ("other.example", 400),
        ("localhost.other.example", 400),
        ("localhost:1@other.example", 400),
    ],
)
def test_unknown_hosts_are_refused(visit, host, status):
    assert visit().http.get("/sign-in", headers={"Host": host}).status_code == status


@pytest.mark.parametrize("path", ["/", "/nowhere", "/static/console.js", "/record/download"])
def test_every_response_has_the_strict_policy(admin, path):
    headers = admin.http.get(path).headers
    policy = dict(it.split(maxsplit=1) for it in headers["content-security-policy"].split(";"))
    assert set(policy.values()) == {"'none'", "'self'"}
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    assert headers["x-content-type-options"] == "nosniff"
    assert headers["cache-control"] == ("no-cache" if "static" in path else "no-store")


def test_users_text_stays_text_on_every_page(admin, api):
    key, scope = f"key {MARKUP}", f"op{MARKUP}:account{MARKUP}"
    api.hold(key, scope=scope, message=MARKUP, labels={"note": MARKUP})
    record = admin.record(key, scope)
    pages = [record, admin.get("/held"), admin.get("/held", account=MARKUP)]
    pages += [
        admin.get("/search", q=key, list=1),
        admin.follow(record, "This account's other keys"),
    ]
    pages.append(form := admin.follow(record, "Resolve"))
    body = json.dumps(MARKUP)
    typed = {"reason": MARKUP, "operator": MARKUP, "body": body, "headers": f"a: {MARKUP}"}
    pages.append(review := admin.send(form, "/resolve", finding="result", step="review", **typed))
    pages.append(admin.send(review, "/resolve", step="edit"))
    pages.append(done := admin.send(review, "/resolve", step="apply"))
    pages += [admin.follow(done, "Show the result"), admin.follow(done, "Correct")]
    pages.append(erase := admin.follow(done, "Erase this account's data"))
    pages.append(admin.send(erase, "/erase", namespace="payments", reason=MARKUP))
    pages.append(admin.get("/held", older_than=MARKUP))
    for page in pages:
        assert "alert(1)" in page.response.text and "<script>" not in page.response.text
        loaded = {it.get("src") for tag, it in page.tags if tag in ("script", "img")}
        assert loaded == {"/static/console.js", "/static/icon.svg"}
        assert not any(name.startswith("on") for _, it in page.tags for name in it)
    assert f"key {MARKUP}" in done.text
    assert api.lookup(key=key, scope=scope).result.body == body.encode()


def test_invisible_characters_in_a_key_are_spelled_out(admin, api):
    api.finish("pay\u202e01\u200b")
    page = admin.record("pay\u202e01\u200b")
    assert r"pay\u202e01\u200b" in page.text and "\u202e" not in page.response.text


def test_a_stored_page_downloads_as_bytes(admin, api, key):
    html = pb.Result(body=MARKUP.encode(), headers=[{"name": "content-type", "value": "text/html"}])
    api.complete(key=key, token=api.start(key=key), result=html)
    response = admin.http.get(admin.record(key, show="text").links["Download"])
    assert response.content == html.body
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].startswith("attachment;")


def test_behind_a_proxy_with_tls_the_cookie_is_secure(visit):
    response = visit().http.get("/sign-in", headers={"X-Forwarded-Proto": "https"})
    cookie = response.headers["set-cookie"]
    assert cookie.startswith("__Host-") and "Secure" in cookie
