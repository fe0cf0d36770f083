"""Renders the manifests with kustomize, and makes containers from what they say."""

from functools import cache

import yaml

from tests.deploy.container import Container
from tests.deploy.image import TAG
from tests.support.daemon import run
from tests.support.programs import ROOT, go_tool

DEPLOY = ROOT / "deploy"
# Each directory that `kubectl apply -k` may be given.
KUSTOMIZATIONS = sorted(
    str(path.parent.relative_to(DEPLOY))
    for path in DEPLOY.rglob("kustomization.yaml")
    if path.parent.name not in ("common", "image")
)
IMAGE = f"registry.example.com/{TAG}"


@cache
def _rendered(name):
    return run(go_tool("kustomize"), "build", DEPLOY / name)


def render(name):
    """The objects that `kubectl apply -k deploy/NAME` would send."""
    return list(yaml.safe_load_all(_rendered(name)))


def find(objects, kind, name=None):
    [found] = [o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"])]
    return found


def pod_of(objects):
    return find(objects, "Deployment")["spec"]["template"]["spec"]


def container_of(image, objects, secrets, **options):
    """The pod's container, with its arguments, variables and mounted files. Not started."""
    pod = pod_of(objects)
    [spec] = pod["containers"]
    assert spec["image"] == IMAGE and "command" not in spec
    context = pod.get("securityContext", {})
    assert context.get("runAsUser", image.uid) == image.uid
    assert context.get("runAsGroup", image.gid) == context.get("fsGroup", image.gid) == image.gid

    env = {}
    for source in spec.get("envFrom", []):
        env |= secrets[source["secretRef"]["name"]]
    for variable in spec.get("env", []):
        secret = variable.get("valueFrom", {}).get("secretKeyRef")
        env[variable["name"]] = (
            secrets[secret["name"]][secret["key"]] if secret else variable["value"]
        )
    container = Container(image, spec["args"], env, **options)

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in spec["volumeMounts"]:
        volume = volumes[mount["name"]]
        if source := volume.get("secret"):
            data = secrets[source["secretName"]]
        else:
            source = volume["configMap"]
            data = find(objects, "ConfigMap", source["name"])["data"]
        if "items" in source:
            data = {item["path"]: data[item["key"]] for item in source["items"]}
        mode, group = source.get("defaultMode", 0o644), context.get("fsGroup", 0)
        for name, text in data.items():
            container.mount(f"{mount['mountPath']}/{name}", text, mode, group)
    return container
