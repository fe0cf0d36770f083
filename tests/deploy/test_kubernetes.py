"""What the manifests say, and what Kubernetes makes of them. test_image.py runs them."""

import kubernetes_validate
import pytest
import yaml

from semel_server.app.server import DRAIN
from tests.deploy.api_server import ApiServer, Etcd
from tests.deploy.manifests import DEPLOY, IMAGE, KUSTOMIZATIONS, find, pod_of, render
from tests.support.certificates import Certificates
from tests.support.programs import find_program

# The first of them compiles kustomize.
pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]


@pytest.fixture(params=KUSTOMIZATIONS)
def objects(request):
    return render(request.param)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_objects_fit_the_schemas(objects, version):
    assert len(objects) >= 2
    for manifest in objects:
        kubernetes_validate.validate(manifest, version, strict=True)


def test_every_container_has_an_image_and_semels_is_confined(objects):
    pod = pod_of(objects)
    assert all(spec.get("image") for spec in pod.get("initContainers", []))
    [spec] = pod["containers"]
    assert spec["image"] == IMAGE
    assert spec["securityContext"]["readOnlyRootFilesystem"]
    assert spec["resources"]["limits"]["memory"]


def test_every_selector_and_port_finds_the_pod(objects):
    template = find(objects, "Deployment")["spec"]["template"]
    [container] = template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert template["metadata"]["annotations"]["prometheus.io/port"] == str(ports["ops"])
    assert len({manifest["metadata"].get("namespace") for manifest in objects}) == 1
    for spec in (manifest.get("spec", {}) for manifest in objects):
        if selector := spec.get("selector") or spec.get("podSelector"):
            labels = selector.get("matchLabels", selector)
            assert labels.items() <= template["metadata"]["labels"].items()
        assert {port["targetPort"] for port in spec.get("ports", [])} <= ports.keys()
        for rule in spec.get("ingress", []):
            assert {port["port"] for port in rule["ports"]} <= ports.keys()


def test_the_server_has_time_to_drain():
    pod = pod_of(render("kubernetes/base"))
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + DRAIN


@pytest.mark.skipif(
    not find_program("kube-apiserver"), reason="`make all-tools` gets one only on x86-64 Linux"
)
def test_a_real_api_server_accepts_every_manifest(closing):
    api = closing(ApiServer(closing(Etcd()), Certificates()))
    api.kubectl("create", "namespace", "semel")
    api.kubectl("label", "namespace", "semel", "pod-security.kubernetes.io/warn=restricted")
    for name in KUSTOMIZATIONS:
        api.kubectl("apply", "--warnings-as-errors", "--validate=strict", "-k", DEPLOY / name)
    deployments = api.kubectl("get", "deployments", "--all-namespaces", "--output=name").split()
    names = {name.partition("/")[2] for name in deployments}
    assert names == {"semel", "semel-console", "semel-reconciler", "shop"}

    # The schemas accept this one.
    broken = find(render("kubernetes/base"), "Deployment")
    broken["spec"]["template"]["spec"]["initContainers"] = [{"name": "migrate"}]
    with pytest.raises(AssertionError, match="image: Required value"):
        api.kubectl("apply", "--filename=-", input=yaml.safe_dump(broken))
