"""Every container of the manifests and Compose files, run from the real image.

They are all in this file so that one worker builds the image, once.
"""

import contextlib
import json
import re
import ssl
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest
import yaml

import semel
from examples.plain_shop import Shop
from tests.deploy.cluster import (
    CONSOLE_HOST,
    RECONCILE_SECRET,
    SERVER_HOST,
    TOKENS,
    Cluster,
    ops_address,
    probes,
)
from tests.deploy.container import Container, loopback_address
from tests.deploy.image import Image
from tests.deploy.manifests import DEPLOY, KUSTOMIZATIONS
from tests.ops.helpers import metric
from tests.support.certificates import Certificates
from tests.support.daemon import run
from tests.support.programs import ROOT, program
from tests.support.waiting import eventually

COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
GATEWAY_COMPOSE = yaml.safe_load((DEPLOY / "gateway/compose.yaml").read_text())["services"]


@pytest.fixture(scope="module")
def image():
    with contextlib.closing(Image()) as image:
        image.build()
        yield image


@pytest.fixture
def certificates():
    return Certificates()


@pytest.fixture
def cluster(image, certificates, closing):
    return Cluster(image, certificates, closing)


@pytest.fixture
def server(cluster, database, redis):
    return cluster.pod("kubernetes/base", SERVER_HOST, store=database, redis=redis.url).start()


@pytest.fixture
def make_container(image, closing):
    return lambda *args, **options: closing(contextlib.closing(Container(image, *args, **options)))


@contextlib.contextmanager
def service(ip, handler):
    """A user's own service, on port 3000."""
    with ThreadingHTTPServer((ip, 3000), handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            http.shutdown()


def pay(client):
    key = uuid.uuid4().hex
    grant = client.claim(key, scope="", fingerprint="f")
    client.complete(key, grant.token, semel.Result(body=b"paid"))
    return key


def replay(client, key):
    return client.claim(key, scope="", fingerprint="f").result.body


def assert_charges_once(gateway, token):
    headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "order-42"}
    with httpx.Client(headers=headers, timeout=60, trust_env=False) as customer:
        first, retry = (customer.post(f"http://{gateway.ip}:8080/charges") for _ in range(2))
    assert (first.status_code, retry.status_code) == (201, 201), retry.text
    assert (retry.json(), retry.headers["Idempotent-Replayed"]) == (first.json(), "true")


def assert_reports_and_stops(pod):
    assert probes(pod) == {200}
    assert metric(ops_address(pod), "semel_build_info", version=semel.__version__) == 1
    assert pod.stop() == 0


def test_hadolint_finds_nothing():
    assert run(program("hadolint"), ROOT / "Dockerfile") == ""


def test_the_image_has_its_version_and_refuses_to_serve_with_no_store(image, make_container):
    container = make_container(image.cmd)
    assert container.execute(*image.entrypoint, "--version") == f"semel {semel.__version__}\n"
    assert container.start(wait=False).wait() == 2
    assert "store" in container.log()


def test_a_container_can_write_nowhere_but_shared_memory(image, make_container):
    container = make_container(image.cmd)
    assert container.execute("id", "-u") == "65532\n"
    container.execute("touch", "/dev/shm/file")
    with pytest.raises(AssertionError, match="Read-only file system"):
        container.execute("touch", "/tmp/file")


@pytest.mark.parametrize("name", KUSTOMIZATIONS)
def test_each_pod_starts_on_every_interface_while_its_peers_are_away(name, cluster):
    pod = cluster.pod(name, store="sqlite:////dev/shm/semel.db").start()
    assert psutil.Process(pod.pid).uids().effective == 65532
    assert {port["containerPort"] for port in pod.spec["ports"]} == pod.open_ports()
    assert pod.stop() == 0


def test_the_server_stays_ready_without_either_store(cluster, make_postgres, make_redis):
    postgres, redis = make_postgres(), make_redis()
    stores = {"store": postgres.create_database(), "redis": redis.url}
    server = cluster.pod("kubernetes/base", SERVER_HOST, **stores).start()
    client = cluster.connect(server)
    with pytest.raises(semel.AuthError):
        pay(cluster.connect(server, token="another"))
    key = pay(client)
    eventually(lambda: replay(client, key) and redis.client.dbsize())
    assert probes(server) == {200}

    postgres.stop()
    with pytest.raises(semel.UnavailableError):
        pay(cluster.connect(server, timeout=1))
    assert replay(client, key) == b"paid"
    assert probes(server) == {200}

    postgres.start()
    redis.stop()
    key = eventually(lambda: pay(client), 120, ignoring=semel.UnavailableError)
    assert replay(client, key) == b"paid"
    server.execute(server.spec["lifecycle"]["preStop"]["exec"]["command"][0], "0")
    assert_reports_and_stops(server)


def test_the_server_speaks_tls_with_nowhere_to_write(cluster, database):
    server = cluster.pod("kubernetes/base", SERVER_HOST, store=database, shared_memory=False)
    client = cluster.connect(server.start())
    assert replay(client, pay(client)) == b"paid"


def test_the_two_regions_find_each_other(cluster, postgres, make_redis):
    hosts = {region: f"semel.{region}.internal" for region in ("us", "eu")}
    for host in hosts.values():
        cluster.address_of(host)
    us, eu = (
        cluster.pod(
            f"kubernetes/two-regions/{region}",
            host,
            store=postgres.create_database(),
            redis=make_redis().url,
        ).start()
        for region, host in hosts.items()
    )
    in_us = cluster.connect(us)
    sticky = eventually(lambda: pay(in_us), 120, ignoring=semel.UnavailableError)
    assert replay(cluster.connect(eu), sticky) == b"paid"
    regional = pay(cluster.connect(us, "emails"))
    again = cluster.connect(eu, "emails").claim(regional, scope="", fingerprint="f")
    assert again.outcome is semel.Outcome.ACQUIRED


def test_the_gateway_charges_once(cluster, server):
    gateway = cluster.pod("gateway", "shop.default.svc").start()
    with service(gateway.ip, Shop):
        assert_charges_once(gateway, cluster.user_token())
    assert_reports_and_stops(gateway)


def test_the_console_signs_an_operator_in_and_finds_a_key(cluster, server, certificates):
    key = pay(cluster.connect(server))
    console = cluster.pod("kubernetes/console", CONSOLE_HOST).start()
    with httpx.Client(
        base_url=f"https://{console.ip}:8443",
        headers={"Host": CONSOLE_HOST, "Origin": f"https://{CONSOLE_HOST}"},
        verify=ssl.create_default_context(cafile=certificates.ca),
        follow_redirects=True,
        timeout=60,
        trust_env=False,
    ) as browser:
        form = browser.get("/sign-in").text
        fields = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form))
        browser.post("/sign-in", data=fields | {"token": TOKENS["oncall"]}).raise_for_status()
        page = browser.get("/record", params={"namespace": "payments", "scope": "", "key": key})
        assert (page.status_code, page.url.path) == (200, "/record")
        assert key in page.text
        browser.get("/static/base.css").raise_for_status()
    console.check_health()
    assert_reports_and_stops(console)


class Provider(BaseHTTPRequestHandler):
    """Tells a reconciler that every charge happened."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps({"outcome": "happened", "body": "ch_1"}).encode()
        trusted = self.headers["Authorization"] == f"Bearer {RECONCILE_SECRET}"
        self.send_response(200 if trusted else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_the_reconciler_settles_a_held_key(cluster, server):
    @cluster.connect(server).idempotent("charge", key=lambda key: key, scope="", on_unknown="hold")
    def charge(key: str) -> str:
        raise TimeoutError("the provider did not answer")

    with pytest.raises(TimeoutError):
        charge("order-42")
    with service(cluster.address_of("payments.default.svc"), Provider):
        reconciler = cluster.pod("kubernetes/reconciler", "reconciler")
        reconciler.args += ["--older-than=1s", "--interval=1s"]
        reconciler.start()
        settled = eventually(lambda: charge("order-42"), 120, ignoring=semel.OutcomeUnknownError)
    assert settled == "ch_1"
    reconciler.check_health()
    assert_reports_and_stops(reconciler)


def test_the_compose_file_agrees_with_the_image(image):
    service, postgres = COMPOSE["semel"], COMPOSE["postgres"]["environment"]
    published = [port.split(":") for port in service["ports"]]
    assert {host for host, _, _ in published} == {"127.0.0.1"}
    assert {int(port) for _, _, port in published} == image.ports
    login = f"{postgres['POSTGRES_USER']}:{postgres['POSTGRES_PASSWORD']}@postgres:"
    assert login in service["environment"]["SEMEL_STORE"]


def test_the_compose_services_charge_once(make_container, make_postgres, make_redis, closing):
    postgres = make_postgres()
    postgres.sql("CREATE ROLE semel LOGIN")
    postgres.sql("CREATE DATABASE semel OWNER semel")
    _, *flags = COMPOSE["redis"]["command"]
    redis = make_redis({k[2:]: f'"{v}"' for k, v in zip(flags[::2], flags[1::2], strict=True)})
    stores = {"postgres:5432": postgres.address, "redis:6379": redis.address}
    hosts = {name: loopback_address() for name in ("semel", "gateway", "shop")}

    def start(name):
        spec = (COMPOSE | GATEWAY_COMPOSE)[name]
        env = {
            variable: re.sub("|".join(stores), lambda match: stores[match[0]], value)
            for variable, value in spec["environment"].items()
        }
        container = make_container(spec["command"], env, ip=hosts[name])
        container.resolve(hosts)
        container.start().check_health()
        return container

    server, gateway = start("semel"), start("gateway")
    with service(hosts["shop"], Shop):
        assert_charges_once(gateway, "sk_test_4f9a1c7e2b6d8035")
    client = closing(semel.Client(f"{server.ip}:50051", timeout=60))
    key = pay(client)
    eventually(lambda: replay(client, key) and redis.client.dbsize())

    assert (gateway.stop(), server.stop()) == (0, 0)
    with pytest.raises(AssertionError, match="ConnectionRefusedError"):
        server.check_health()
