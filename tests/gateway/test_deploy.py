"""The files in deploy/gateway, run as far as they can be without a cluster or Docker."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import kubernetes_validate
import pytest
import yaml

import semel
from semel.limits import RESULT_BYTES
from semel_server.config.load import load_as
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.timings import GatewayTimings
from tests.deploy.manifests import find
from tests.gateway.daemons import DEPLOY, Listener, Nginx
from tests.gateway.harness import (
    CHUNKED,
    CLOSE,
    PATIENCE,
    Customer,
    chunk,
    read_to_the_end,
    replayed,
)
from tests.gateway.test_streaming import HANDSHAKE, SWITCHING
from tests.support.gateway import GatewayProcess
from tests.support.ports import free_port
from tests.support.programs import ROOT

OBJECTS = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
API_KEY = {"user": None, "headers": {"Authorization": "Bearer sk_test_4f9a1c7e2b6d8035"}}


def longest_drain(settings):
    return (
        GatewayTimings().drain_unprotected
        + settings.wait
        + settings.upstream_deadline
        + settings.record_timeout
    )


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_kubernetes_objects_fit_the_schemas(version):
    assert len(OBJECTS) == 4
    for manifest in OBJECTS:
        kubernetes_validate.validate(manifest, version, strict=True)


def test_the_sidecars_settings_load_and_agree_with_its_pod(tmp_path):
    pod = find(OBJECTS, "Deployment", "shop")["spec"]["template"]["spec"]
    [gateway], [service] = pod["containers"], pod["initContainers"]
    (tmp_path / "file").write_text(
        find(OBJECTS, "ConfigMap", "shop-gateway")["data"]["gateway.toml"]
    )
    env = {variable["name"]: variable.get("value", "secret") for variable in gateway["env"]}
    settings = load_as(GatewaySettings, {"config": tmp_path / "file"}, env)

    ports = {port["name"]: f"0.0.0.0:{port['containerPort']}" for port in gateway["ports"]}
    assert ports == {"http": settings.listen, "ops": settings.ops_listen}
    assert settings.upstream == f"http://127.0.0.1:{service['startupProbe']['tcpSocket']['port']}"
    assert service["restartPolicy"] == "Always"
    _, pause = gateway["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + longest_drain(settings)
    server = (ROOT / "deploy/kubernetes/base/semel.toml").read_text()
    assert f"[namespaces.{settings.namespace}]" in server


def test_the_compose_services_charge_once(closing, grpc_addr):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    env = services["gateway"]["environment"]
    grace = int(services["gateway"]["stop_grace_period"].removesuffix("s"))
    assert grace > longest_drain(load_as(GatewaySettings, {}, env))
    script = DEPLOY / services["shop"]["volumes"][0].split(":")[0]
    service = closing(Listener("shop", lambda port: [sys.executable, script, f"127.0.0.1:{port}"]))
    addresses = {"SEMEL_ADDRESS": grpc_addr, "SEMEL_UPSTREAM": service.address}
    shop = Customer(closing(GatewayProcess(*PATIENCE, env=env | addresses)))
    assert [shop.post(**API_KEY).json() for _ in range(2)] == [{"charge": 1}] * 2


@pytest.mark.parametrize("name", ["envoy-gateway.yaml", "envoy-server.yaml"])
def test_envoy_sets_no_time_limit_and_resends_only_what_never_arrived(name):
    text = (DEPLOY / name).read_text()
    [listener] = yaml.safe_load(text)["static_resources"]["listeners"]
    manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
    route = manager["route_config"]["virtual_hosts"][0]["routes"][0]["route"]
    assert route["timeout"] == "0s"
    assert set(route["retry_policy"]["retry_on"].split(",")) <= {
        "connect-failure",
        "refused-stream",
    }


@pytest.fixture
def in_front(closing):
    """Starts the proxy in front of "gateway" or "server", the first of which is down."""

    def in_front(kind, address):
        name, port = {"gateway": ("gateway", 8080), "server": ("semel", 50051)}[kind]
        addresses = {f"{name}-1:{port}": f"127.0.0.1:{free_port()}", f"{name}-2:{port}": address}
        return closing(Nginx(f"nginx-{kind}.conf", addresses))

    return in_front


@pytest.mark.extended
def test_in_front_of_the_gateway(open_shop, in_front):
    shop = open_shop(caller_api_key="Authorization")
    customer = Customer(in_front("gateway", shop.gateway.address))
    assert [replayed(customer.post(**API_KEY)) for _ in range(2)] == [False, True]
    forged = {"X-User-Id": "ann", "X-Forwarded-Host": "evil", "X-Forwarded-Proto": "https"}
    customer.post(key=None, content=b"x" * (3 << 20), headers=forged | {"Host": "shop.example"})
    seen = shop.service.seen[-1]
    assert [seen.headers[name] for name in forged] == [None, "shop.example", "http"]
    assert len(seen.body) == 3 << 20

    gate = threading.Event()
    shop.service.answers = [[CHUNKED, chunk(b"data: 1\n\n"), gate, chunk(b"")]]
    with customer.connect(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n") as it, it.makefile("rb") as lines:
        assert b"data: 1\n" in lines
        gate.set()
    shop.service.answers = [[SWITCHING + b"hello", CLOSE]]
    with customer.connect(HANDSHAKE) as connection:
        assert re.fullmatch(rb"(?s)HTTP/1.1 101 .*hello", read_to_the_end(connection))


@pytest.mark.extended
def test_in_front_of_the_server(in_front, grpc_addr, closing, request):
    client = closing(semel.Client(in_front("server", grpc_addr).address, timeout=30))
    result = semel.Result(body=b"x" * RESULT_BYTES)
    for number in range(3):
        key = f"{request.node.name}-{number}"
        grant = client.claim(key, scope="", fingerprint="f")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.claim, key, scope="", fingerprint="f", wait=30)
            client.complete(key, grant.token, result)
        assert waiting.result().result.body == result.body
