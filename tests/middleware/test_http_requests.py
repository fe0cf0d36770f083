"""Which requests run, replay or are refused, in every framework."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import semel
from semel import State
from tests.middleware.apps import Answer, problem, replayed
from tests.support.waiting import eventually

JSON = {"Content-Type": "application/json"}


def test_two_users_with_one_key_and_body_never_see_each_others_response(open_site):
    site = open_site()
    users = ["ann", "bob", "x" * 600 + "1", "x" * 600 + "2"]
    expected = ["run 1", "run 2", "run 3", "run 4"]
    assert [site.post(user=user).text for user in users * 2] == expected * 2
    assert site.bodies == [b"pay"] * 4
    assert site.attempts == [1] * 4


def test_no_account_is_401(open_site):
    site = open_site()
    assert problem(site.post(user=None)) == (401, "unauthenticated")
    assert problem(site.post(user="")) == (401, "unauthenticated")
    assert site.runs == 0


def test_a_caller_that_returns_no_id_does_not_run_the_app(open_site):
    site = open_site(caller=lambda _: True)
    assert (site.post().status_code, site.runs) == (500, 0)


def test_the_caller_may_be_async(open_site):
    async def caller(_):
        return "ann"

    site = open_site(caller=caller)
    assert site.post(user=None).status_code == 201
    assert site.state() is State.COMPLETED


def test_without_a_key_or_on_other_methods_requests_pass_through(open_site):
    site = open_site()
    for _ in range(2):
        site.post(key=None, user=None)
        site.post(method="PUT", key=None)
        site.post(method="GET", key='"')
    assert (site.runs, site.attempts) == (6, [])


def test_required_methods_and_when(open_site):
    site = open_site(required=True, methods=["put"])
    assert problem(site.post(method="PUT", key=None)) == (400, "key-missing")
    assert site.post(key=None).status_code == 201
    narrowed = open_site(required=True, when=lambda _: False)
    assert narrowed.post(key=None).status_code == 201


def test_malformed_and_repeated_keys_are_400(open_site):
    site = open_site()
    for key in ["", '""', '"open', "a,b", "k" * 256, "é".encode()]:
        assert problem(site.post(key=key)) == (400, "key-malformed"), key
    assert problem(site.post(headers={"Idempotency-Key": "other"})) == (400, "key-malformed")
    assert site.runs == 0


def test_quoted_and_bare_spellings_are_one_key(open_site, key):
    site = open_site()
    assert not replayed(site.post(key=f'"{key}"'))
    assert replayed(site.post(key=key))


def test_another_method_path_query_or_body_is_422(open_site):
    site = open_site()
    site.post("/pay?a=1&b=x%20y")
    assert replayed(site.post("/pay?b=x+y&a=1"))
    for other in [
        site.post("/pay?a=1&b=x%20y", method="PATCH"),
        site.post("/refund?a=1&b=x%20y"),
        site.post("/pay?a=2&b=x%20y"),
        site.post("/pay?a=1&b=x%20y", content=b"pay "),
    ]:
        assert problem(other) == (422, "mismatch")
    assert site.runs == 1


def test_json_is_compared_by_value(open_site):
    site = open_site(ignore_fields=["/at"])
    site.post(json={"id": 2**53, "to": "é", "at": 1})
    respelled = b'\xef\xbb\xbf{\r\n "to": "\\u00e9",\r\n "id": 9007199254740992.0}'
    assert replayed(site.post(content=respelled, headers=JSON))
    assert problem(site.post(json={"id": 2**53 + 1, "to": "é"})) == (422, "mismatch")


def test_invalid_json_reaches_the_app_and_is_compared_by_its_bytes(open_site):
    site = open_site(Answer(400))
    assert site.post(content=b'{"a":1,"a":2', headers=JSON).text == "run 1"
    assert replayed(site.post(content=b'{"a":1,"a":2', headers=JSON))
    assert problem(site.post(content=b'{"a":1,"a":3', headers=JSON)) == (422, "mismatch")


def test_forms_are_compared_by_their_parts(open_site):
    site = open_site(ignore_fields=["/at"])
    scan = {"scan": ("a.pdf", b"\x00\xff\r\n")}
    site.post(data={"amount": "10", "at": "1"}, files=scan)  # httpx picks a boundary at random.
    assert replayed(site.post(data={"at": "2", "amount": "10"}, files=scan))
    other = site.post(data={"amount": "10"}, files={"scan": ("a.pdf", b"\x00\xfe\r\n")})
    assert problem(other) == (422, "mismatch")


def test_a_body_over_the_limit_is_413_with_or_without_a_length(open_site):
    site = open_site(max_body=10)
    assert problem(site.post(content=b"x" * 11)) == (413, "body-too-large")
    assert problem(site.post(content=iter([b"x" * 6, b"x" * 5]))) == (413, "body-too-large")
    assert (site.runs, site.state()) == (0, State.ABSENT)
    assert site.post(content=b"x" * 10).status_code == 201
    assert replayed(site.post(content=iter([b"x" * 6, b"x" * 4])))


def test_half_a_body_does_not_use_up_the_key(open_site):
    site = open_site()
    with site.connect(length=10) as connection:
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    assert (site.post().text, site.bodies) == ("run 1", [b"pay"])


def test_in_progress_is_409_or_waits(open_site):
    gate = threading.Event()
    site, patient = open_site(Answer(gate=gate)), open_site(wait=20)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.post)
        assert site.entered.wait(30)
        waiting = pool.submit(patient.post)
        refused = site.post()
        gate.set()
    assert problem(refused) == (409, "in-progress")
    assert refused.headers["Retry-After"] == "1"
    assert first.result().text == waiting.result().text == "run 1"
    assert (site.runs, patient.runs) == (1, 0)


def test_a_burst_runs_once(open_site):
    site = open_site(wait=20)
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: site.post(), range(16)))
    assert {answer.text for answer in answers} == {"run 1"}
    assert sum(map(replayed, answers)) == 15


def test_held_is_409_without_retry_after(open_site):
    site = open_site(Answer(502), Answer(), on_unknown="hold")
    assert site.post().status_code == 502
    held = site.post()
    assert (problem(held), site.runs) == ((409, "held"), 1)
    assert "Retry-After" not in held.headers


def test_reconcile_runs_first_after_an_unknown_outcome(open_site):
    findings, seen = [semel.NOTHING_HAPPENED, None, semel.Result(code=201, body=b"found")], []

    def reconcile(_request, body):
        seen.append(body)
        return findings.pop(0)

    site = open_site(Answer(502), reconcile=reconcile)
    assert [site.post().text for _ in range(2)] == ["run 1", "run 2"]
    assert site.post().status_code == 500  # A reconcile that returns None has not said.
    assert [site.post().text for _ in range(2)] == ["found", "found"]
    assert (seen, site.runs) == ([b"pay"] * 3, 2)


def test_a_finding_that_is_no_result_is_not_stored_as_success(open_site):
    mistakes = [False, {"status": 402}, semel.Result(code=402, body="text")]
    mistakes += [semel.Result(code=402, headers={"ab": "c"})]
    findings = [*mistakes, semel.Result(code=402, body=b"declined", failed=True)]
    site = open_site(Answer(502), reconcile=lambda *_: findings.pop(0))
    assert [site.post().status_code for _ in range(7)] == [502, 500, 500, 500, 500, 402, 402]
    assert (site.state(), site.runs) == (State.FAILED, 1)


def test_expired_is_422(open_site):
    site = open_site(client_options={"namespace": "brief"})
    site.post()
    eventually(lambda: site.post().status_code != 201)
    assert (problem(site.post()), site.runs) == ((422, "expired"), 1)


def test_an_unreachable_or_misconfigured_service_is_503(open_site, make_proxy, grpc_addr):
    proxy = make_proxy(grpc_addr)
    proxy.cut()
    for site in [
        open_site(address=proxy.address, client_options={"timeout": 0.3}),
        open_site(client_options={"namespace": "typo"}),
    ]:
        assert (problem(site.post()), site.runs) == ((503, "unavailable"), 0)
