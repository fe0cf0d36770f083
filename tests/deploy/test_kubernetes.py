import contextlib
import hashlib
import uuid

import kubernetes_validate
import psutil
import pytest

import semel
from semel_server.app.server import DRAIN
from semel_server.config import load
from tests.deploy.manifests import container, find, pod_of, render
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended

TOKEN = "a-token-for-checkout"
KUSTOMIZATIONS = ["base", "two-regions/us", "two-regions/eu"]


@pytest.fixture(scope="module", params=KUSTOMIZATIONS)
def objects(request):
    return render(request.param)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_objects_fit_the_schemas(objects, version):
    assert len(objects) >= 7
    for manifest in objects:
        kubernetes_validate.validate(manifest, version, strict=True)


def test_every_selector_and_port_finds_the_pod(objects, image):
    template = find(objects, "Deployment", "semel")["spec"]["template"]
    [server] = template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert image.env["SEMEL_LISTEN"] == f"0.0.0.0:{ports['grpc']}"
    assert image.env["SEMEL_OPS_LISTEN"] == f"0.0.0.0:{ports['ops']}"
    for manifest in objects:
        assert manifest["metadata"]["namespace"] == "semel"
        spec = manifest.get("spec", {})
        if selector := spec.get("selector") or spec.get("podSelector"):
            assert selector.get("matchLabels", selector) == template["metadata"]["labels"]
        for port in spec.get("ports", []):
            assert ports[port["targetPort"]] == port["port"]


def test_the_pod_is_confined_and_has_time_to_drain(objects, image):
    pod = pod_of(objects)
    assert pod["securityContext"]["runAsUser"] == image.uid != 0
    for spec in pod["containers"]:
        assert spec["securityContext"]["readOnlyRootFilesystem"]
        assert spec["resources"]["limits"]["memory"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + DRAIN


@pytest.fixture
def make_pod(image, certificates, closing):
    """Returns a kustomization's server, not yet started."""

    def make(name, store, redis):
        objects = render(name)
        [config] = [manifest["data"] for manifest in objects if manifest["kind"] == "ConfigMap"]
        digest = hashlib.sha256(TOKEN.encode()).hexdigest()
        config["semel.toml"] = config["semel.toml"].replace("CHECKOUT_TOKEN_SHA256", digest)
        secrets = {
            "semel-stores": {"SEMEL_STORE": store, "SEMEL_REDIS": redis},
            "semel-tls": {
                "tls.crt": certificates.server.cert.read_text(),
                "tls.key": certificates.server.key.read_text(),
                "ca.crt": certificates.ca.read_text(),
            },
        }
        [spec] = pod_of(objects)["containers"]
        server = closing(contextlib.closing(container(image, objects, spec, secrets)))
        # The process will listen on loopback. Its settings must also pass the rules beyond it.
        flags = (argument.removeprefix("--").split("=") for argument in server.args[1:])
        load({flag.replace("-", "_"): value for flag, value in flags}, server.deployed_env)
        return server

    return make


@pytest.fixture
def connect(certificates, closing):
    def connect(server, namespace="payments", token=TOKEN, **options):
        return closing(
            semel.Client(
                server.address, namespace=namespace, token=token, tls_ca=certificates.ca, **options
            )
        )

    return connect


def pay(client):
    key = uuid.uuid4().hex
    grant = client.claim(key, scope="", fingerprint="f")
    client.complete(key, grant.token, semel.Result(body=b"paid"))
    return key


def test_the_pod_serves_and_stays_ready_without_either_store(
    make_pod, make_postgres, make_redis, connect
):
    postgres, redis = make_postgres(), make_redis()
    server = make_pod("base", postgres.create_database(), redis.url).start()
    assert psutil.Process(server.pid).uids().effective != 0
    [spec] = pod_of(render("base"))["containers"]
    paths = [
        spec[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")
    ]

    def probes():
        return [server.get(path)[0] for path in paths]

    client = connect(server)
    with pytest.raises(semel.AuthError):
        pay(connect(server, token="another"))
    key = pay(client)
    eventually(lambda: client.claim(key, scope="", fingerprint="f") and redis.client.dbsize())
    assert probes() == [200] * 3

    postgres.stop()
    with pytest.raises(semel.UnavailableError):
        pay(connect(server, timeout=1))
    assert client.claim(key, scope="", fingerprint="f").result.body == b"paid"
    assert probes() == [200] * 3

    postgres.start()
    redis.stop()
    key = eventually(lambda: pay(client), ignoring=semel.UnavailableError)
    assert client.claim(key, scope="", fingerprint="f").result.body == b"paid"
    assert probes() == [200] * 3
    assert server.stop() == 0


def test_the_two_regions_find_each_other(make_pod, postgres, redis, connect):
    pods = {
        region: make_pod(f"two-regions/{region}", postgres.create_database(), redis.url)
        for region in ("us", "eu")
    }
    for pod in pods.values():
        config = pod.directory / "etc/semel/config/semel.toml"
        for region, peer in pods.items():
            name = f"semel.{region}.internal:50051"
            config.write_text(config.read_text().replace(name, peer.address))
        assert ".internal" not in config.read_text()
        pod.start()

    def claim(region, namespace, key):
        return (
            connect(pods[region], namespace, timeout=30)
            .claim(key, scope="", fingerprint="f")
            .outcome
        )

    sticky = pay(connect(pods["us"], timeout=30))
    assert claim("eu", "payments", sticky) is semel.Outcome.REPLAY
    regional = pay(connect(pods["us"], "emails"))
    assert claim("eu", "emails", regional) is semel.Outcome.ACQUIRED
