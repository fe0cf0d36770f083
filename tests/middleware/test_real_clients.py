"""Real SDKs and a real browser, each pointed at a gateway on loopback."""

import json
import os
import shutil
import uuid
from pathlib import Path

import pytest

from tests.console.browser import chromium
from tests.gateway.harness import CLOSE, Customer, Service, gateway_on_a_thread, response
from tests.middleware.test_http_protocols import how_to_rules
from tests.support.daemon import run
from tests.support.ports import free_port
from tests.support.programs import program

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

API_KEY = "sk_test_" + "0" * 24
CHARGE = response(200, b'{"id": "ch_1", "object": "charge"}')


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Runs one of the programs in node_clients, and gives the JSON that it prints."""
    project = tmp_path_factory.mktemp("node") / "clients"
    shutil.copytree(Path(__file__).with_name("node_clients"), project)
    quietly = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    run(program("npm"), "install", *quietly, cwd=project)

    def node(name, *arguments):
        # With no other variables, no SDK finds a proxy, a credential or a place to report to.
        env = {"HOME": str(project)}
        command = [program("node"), f"{name}.js", *map(str, arguments)]
        return json.loads(run(*command, cwd=project, env=env, timeout=120))

    return node


@pytest.fixture
def open_shop(grpc_addr, closing):
    def open_shop(*answers, **settings):
        service = closing(Service(*answers))
        gateway = closing(gateway_on_a_thread(grpc_addr, **{"upstream": service.url} | settings))
        return Customer(gateway, service)

    return open_shop


@pytest.fixture
def stripe_calls(open_shop):
    """Gives a gateway's address, a key and an amount for each call that a Stripe SDK is to make."""
    shop = open_shop(CHARGE, [CLOSE], caller_api_key="Authorization")
    # It asks for longer than its namespace keeps a key, so Semel grants none.
    refusing = open_shop(caller_api_key="Authorization", retention="3650d")
    paid, lost = shop.key, refusing.key
    calls = [(paid, 5), (paid, 5), (paid, 6), (lost, 5), (lost, 5)]
    yield {shop.gateway.address: calls, refusing.gateway.address: [(paid, 5)]}
    assert (shop.service.runs, refusing.service.runs) == (2, 0)


def stripe_outcomes(error):
    refusals = [(422, "mismatch"), (502, "upstream-failed"), (409, "held"), (503, "unavailable")]
    return ["ch_1", "ch_1", *([error, *refusal] for refusal in refusals)]


def test_stripe_node_raises_its_usual_error(node, stripe_calls):
    outcomes = []
    for address, calls in stripe_calls.items():
        outcomes += node("stripe", address, API_KEY, *(f"{key} {amount}" for key, amount in calls))
    assert outcomes == stripe_outcomes("StripeAPIError")


def test_stripes_python_sdk_raises_its_usual_error(stripe_calls, monkeypatch):
    import stripe

    monkeypatch.setattr(stripe, "enable_telemetry", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    outcomes = []
    for address, calls in stripe_calls.items():
        addresses = {"api": f"http://{address}"}
        client = stripe.StripeClient(API_KEY, base_addresses=addresses, max_network_retries=0)
        for key, amount in calls:
            try:
                charge = client.v1.charges.create({"amount": amount}, {"idempotency_key": key})
                outcomes.append(charge.id)
            except stripe.StripeError as error:
                outcomes.append([type(error).__name__, error.http_status, error.error.code])
    assert outcomes == stripe_outcomes("APIError")


def test_boto3s_client_token_is_the_key(open_shop, monkeypatch):
    import boto3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    xml = b"<RunInstancesResponse><reservationId>r-%d</reservationId></RunInstancesResponse>"
    shop = open_shop(
        response(200, xml % 1), response(200, xml % 2), key="/ClientToken", single_tenant=True
    )
    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    ec2 = session.client("ec2", endpoint_url=f"http://{shop.gateway.address}")
    reservations = [
        ec2.run_instances(MinCount=1, MaxCount=1, ClientToken=token)["ReservationId"]
        for token in [shop.key] * 3 + [str(uuid.uuid4())]
    ]
    assert (reservations, shop.service.runs) == (["r-1", "r-1", "r-1", "r-2"], 2)


def test_apollo_runs_a_persisted_mutation_once_by_the_how_tos_rules(node, open_shop):
    port = free_port()
    shop = open_shop(upstream=f"127.0.0.1:{port}", classify=how_to_rules())
    seen = node("apollo", shop.gateway.address, port, shop.key)
    assert seen == {"outcomes": ["connect ECONNREFUSED", 2, 2], "runs": 2}


@pytest.mark.parametrize("format", ["json", "stream"])
def test_an_mcp_client_that_retries_gets_the_first_result(node, open_shop, format):
    port = free_port()
    shop = open_shop(upstream=f"127.0.0.1:{port}")
    assert node("mcp", shop.gateway.address, port, shop.key, format) == ["run 1"] * 3


def test_a_tus_client_cannot_reuse_a_key_for_another_file(node, open_shop):
    created = response(201, headers=["Location: /files/1"])
    shop = open_shop(created, response(204, headers=["Upload-Offset: 5"]))
    outcomes = node("tus", shop.gateway.address, shop.key, "a.txt", "a.txt", "b.txt")
    assert outcomes == ["uploaded", "uploaded", 422]
    assert [seen.line.split()[0] for seen in shop.service.seen] == ["POST", "PATCH", "PATCH"]


FETCH = """async ([url, key, body]) => {
    const headers = {"Idempotency-Key": key, "X-User": "ann"};
    const answer = await fetch(url, {method: "POST", headers, body, credentials: "include"});
    return [answer.status, answer.headers.get("Idempotency-Problem"), (await answer.json()).status];
}"""


def test_a_page_on_another_origin_can_read_a_refusal(open_shop):
    site = open_shop(response(200, b"<title>Shop</title>", ["Content-Type: text/html"])).service
    allowed = [
        f"Access-Control-Allow-Origin: {site.url}",
        "Access-Control-Allow-Credentials: true",
        "Access-Control-Allow-Headers: Idempotency-Key, X-User",
        "Access-Control-Max-Age: 600",
    ]
    shop = open_shop(response(200, headers=allowed), [CLOSE])
    with chromium() as browser:
        page = browser.new_page()
        page.goto(site.url)
        url = f"http://{shop.gateway.address}/pay"
        answers = [page.evaluate(FETCH, [url, shop.key, body]) for body in ("a", "a", "b")]
    assert answers == [[502, "upstream-failed", 502], [409, "held", 409], [422, "mismatch", 422]]
