"""Django REST framework, behind the stock middleware and with the decorator of its how-to."""

import pytest

from semel import State
from tests.middleware.apps import problem, replayed
from tests.middleware.workers import Worker, settled

PROJECT = "tests.middleware.drf_project"
CSRF = "x" * 32


@pytest.fixture(scope="module")
def server_settings():
    return {"namespaces": {"default": {}, "hasty": {"lease": "2s"}}}


@pytest.fixture(scope="module", params=["wsgi", "asgi, ATOMIC_REQUESTS"])
def site(request, grpc_addr, postgres):
    env = {"SEMEL_ADDRESS": grpc_addr, "DATABASE_URL": postgres.create_database()}
    if request.param == "wsgi":
        worker = Worker(f"{PROJECT}:on_wsgi", "gunicorn", **env)
    else:
        worker = Worker(f"{PROJECT}:on_asgi", "uvicorn", ATOMIC_REQUESTS="1", **env)
    worker.rows = lambda: postgres.sql("SELECT id FROM payments", url=env["DATABASE_URL"])
    worker.receipts = lambda key: postgres.sql(
        "SELECT version FROM semel_receipts WHERE key = %s", [key], url=env["DATABASE_URL"]
    )
    worker.autocommits = request.param == "wsgi"
    with worker:
        yield worker


@pytest.fixture
def post(site, key):
    def post(path, *, token=None, session=None, key=key, headers=(), **request):
        headers = dict(headers) | ({"Idempotency-Key": key} if key else {})
        if token:
            headers["Authorization"] = f"Token {token}"
        if session:
            cookie = site.post(f"/login/{session}", {}).cookies["sessionid"]
            headers |= {"Cookie": f"sessionid={cookie}; csrftoken={CSRF}", "X-CSRFToken": CSRF}
        return site.post(path, headers, **request)

    return post


def test_the_middleware_finds_the_account_that_the_view_will_see(post):
    assert post("/stock/whoami", session="ann").json() == "ann by SessionAuthentication"
    both = post("/stock/whoami", session="ann", token="bob")
    assert (both.json(), replayed(both)) == ("bob by TokenAuthentication", False)
    assert replayed(post("/stock/whoami", token="bob"))
    assert post("/stock/whoami", token="ann").json() == "ann by SessionAuthentication"
    for refused in [post("/stock/whoami", session="ann", token="forged"), post("/stock/whoami")]:
        assert problem(refused) == (401, "unauthenticated")
        assert refused.headers["WWW-Authenticate"] == "Token"


def test_a_viewset_behind_the_middleware(post):
    answers = [post("/stock/accounts", token="bob", files={"scan": b"1"}) for _ in range(2)]
    assert [(each.json(), replayed(each)) for each in answers] == [
        ("bob in create", False),
        ("bob in create", True),
    ]


def test_an_account_that_changes_behind_the_middleware_is_refused(post, site):
    as_bob = {"X-Impersonate": "bob"}
    assert post("/stock/plain", session="ann", headers=as_bob).status_code == 500
    assert post("/stock/plain", session="ann", headers={"X-Impersonate": "ann"}).text == "ann"


def test_a_drf_view_behind_a_plain_one_never_stores_anothers_response(post):
    assert post("/stock/hidden", session="ann", token="bob").status_code == 500
    assert problem(post("/stock/hidden", session="ann", token="bob")) == (409, "held")


def test_a_drf_view_behind_a_plain_one_never_replays_to_anothers_token(post):
    assert post("/stock/hidden", session="ann").json() == "ann by SessionAuthentication"
    for token in ["bob", "forged"]:
        refused = post("/stock/hidden", session="ann", token=token)
        assert problem(refused) == (422, "mismatch")
        assert "Authorization" in refused.json()["detail"]
    assert replayed(post("/stock/hidden", session="ann"))


@pytest.mark.parametrize("sent", [["Basic YTpi"] * 2, ["Negotiate YQ==", "Negotiate Yg=="]])
def test_a_web_servers_own_login_does_not_stop_a_retry(post, sent):
    answers = [post("/stock/plain", session="ann", headers={"Authorization": it}) for it in sent]
    assert [(each.text, replayed(each)) for each in answers] == [("ann", False), ("ann", True)]


def test_users_of_two_tables_with_one_id_are_two_accounts(post):
    assert post("/kind", token="ann").json() == "User"
    assert post("/kind", headers={"X-Device": "1"}).json() == "Payment"


@pytest.mark.parametrize("how", ["orm", "raw"])
def test_a_success_that_django_rolled_back_in_silence_is_not_stored(post, site, key, how):
    before = site.rows()
    queries = ["", "?own"] if "ATOMIC_REQUESTS" in site.env else ["?own"]
    for query in queries:
        path = f"/stock/swallow/{how}{query}"
        post(path, session="ann", key=key + query)
        assert problem(post(path, session="ann", key=key + query)) == (409, "held")
    assert site.rows() == before


@pytest.mark.parametrize("how", ["nested", "asked"])
def test_a_rollback_that_the_view_knows_of_is_its_own_business(post, how):
    answers = [post(f"/stock/swallow/{how}?own", session="ann") for _ in range(2)]
    assert [(each.status_code, replayed(each)) for each in answers] == [(200, False), (200, True)]


def test_the_routers_404_and_405_do_not_use_up_the_key(post):
    assert post("/stock/missing", session="ann").status_code == 404
    assert post("/stock/page", session="ann").status_code == 405
    assert post("/stock/whoami", session="ann", method="PUT").status_code == 405
    own = [post("/stock/gone", session="ann") for _ in range(2)]
    assert [(each.status_code, replayed(each)) for each in own] == [(404, False), (404, True)]


@pytest.mark.parametrize("body", ["json", "data"])
def test_the_decorator_runs_once_for_each_user_after_permissions(post, site, body):
    before, order = len(site.rows()), {body: {"cents": 5}}
    first = post("/payments", session="ann", **order)  # Its CSRF check reads the body.
    again = post("/payments", token="ann", **order)
    assert (first.status_code, again.content, replayed(again)) == (201, first.content, True)
    assert again.headers["Content-Type"] == "application/json"
    assert post("/payments", token="ann", headers={"X-Suspended": "1"}, **order).status_code == 403
    assert problem(post("/payments", token="ann", json={"cents": 6})) == (422, "mismatch")
    assert post("/payments", token="bob", **order).json() != first.json()
    assert post("/payments", token="bob", key=None, **order).status_code == 201
    assert len(site.rows()) == before + 3


def test_an_exception_rolls_the_rows_back(post, site, key):
    before = site.rows()
    declined = [post("/payments", token="ann", json={"cents": 0}) for _ in range(2)]
    assert [(each.status_code, replayed(each)) for each in declined] == [(400, False), (400, True)]
    for other in [key + "2", key + "2", None]:
        assert post("/payments", token="ann", key=other, json={"cents": -1}).status_code == 500
    assert site.rows() == before


def test_a_views_outermost_block_is_a_commit_as_it_is_without_semel(post, site, key):
    before = len(site.rows())
    for then, status, body in [
        ("answers", 201, site.autocommits),  # Whether another connection saw the row.
        ("declines", 400, ["wrong PIN"]),
        *[("durable", 201, True)] * site.autocommits,
    ]:
        answers = [post(f"/commits/{then}", token="ann", key=key + then) for _ in range(2)]
        assert [(each.status_code, each.json()) for each in answers] == [(status, body)] * 2
        assert replayed(answers[1])
    assert post("/commits/declines", token="ann", key=None).status_code == 400
    assert len(site.rows()) - before == (4 if site.autocommits else 1)
    assert site.receipts(key + "declines") == [(1,)] * site.autocommits


def test_a_view_that_raises_after_its_commit_is_held(post, site, key):
    before = len(site.rows())
    again = [post("/commits/raises", token="ann") for _ in range(2)][1]
    expected = (409, 1) if site.autocommits else (500, 0)
    assert (again.status_code, len(site.rows()) - before) == expected


def test_a_commit_sent_as_sql_is_refused(post, site):
    before = site.rows()
    assert [post("/commits/as_sql", token="ann").status_code for _ in range(2)] == [500] * 2
    assert site.rows() == before


def test_djangos_own_blocks_are_not_the_views_commits(post, site):
    before = site.rows()
    assert [post("/commits/get_or_create", token="ann").status_code for _ in range(2)] == [500] * 2
    assert site.rows() == before


def test_a_success_that_django_rolled_back_in_silence_has_no_receipt(post, site, client, key):
    before = site.rows()
    for query in ["", "?own"][site.autocommits :]:
        answers = [post(f"/swallows/orm{query}", token="ann", key=key + query) for _ in range(2)]
        assert [(each.status_code, replayed(each)) for each in answers] == [(200, False)] * 2
        record = client.lookup(key + query, operation="swallows", scope="1")
        assert (record.state, site.receipts(key + query)) == (State.UNKNOWN, [])
    assert site.rows() == before


def test_what_stands_beside_such_a_rollback_is_kept_and_never_repeated(post, site):
    before = len(site.rows())
    assert post("/swallows/orm?own&audit", token="ann").status_code == 200
    assert problem(post("/swallows/orm?own&audit", token="ann")) == (409, "held")
    assert len(site.rows()) == before + 1


def test_a_success_is_not_sent_if_semels_transaction_cost_it_a_row(post, site):
    before = site.rows()
    status = post("/swallows/orm?audit", token="ann").status_code
    assert (status, site.rows()) == (500 if site.autocommits else 200, before)


@pytest.mark.parametrize("path", ["/daily", "/daily/generic"])
def test_a_throttle_does_not_stop_a_retry_and_permissions_do(post, key, path):
    order = {"json": {"cents": 5}}
    first, again = [post(path, token="ann", **order) for _ in range(2)]
    assert (again.status_code, again.content, replayed(again)) == (201, first.content, True)
    assert post(path, token="ann", key=key + "2", **order).status_code == 429
    assert post(path, token="bob", **order).status_code == 429
    suspended = {"X-Suspended": "1"}
    assert post(path, token="ann", headers=suspended, **order).status_code == 403
    # Negotiation comes before permissions.
    unacceptable = suspended | {"Accept": "text/x-none"}
    assert post(path, token="ann", headers=unacceptable, **order).status_code == 406


@pytest.mark.extended
def test_a_worker_killed_in_the_middle_of_a_call(post, site, key):
    site.env["SEMEL_NAMESPACE"] = "hasty"
    site.kill()
    site.start()
    for point in ["before the commit", "after the commit"]:
        before = site.rows()

        def pay(point=point):
            return post("/payments", token="ann", key=key + point, json={"cents": 5})

        site.die_at(point, pay)
        answer = settled(pay)
        assert site.rows() == [*before, (answer.json()["id"],)]
        assert replayed(answer) == (point == "after the commit")

    def commit():
        return post("/commits/answers", token="ann")

    before = len(site.rows())
    site.die_at("before the response", commit)
    answer = settled(commit)
    assert (answer.status_code, len(site.rows())) == (409 if site.autocommits else 201, before + 1)

    def charge():
        return post("/charges", token="ann", json={"cents": 5})

    site.die_at("after the charge", charge)
    assert (problem(settled(charge)), site.charges) == ((409, "held"), 1)
