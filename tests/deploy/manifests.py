"""Renders the Kustomize manifests, and starts their pod's containers as processes."""

import shutil

import yaml

from tests.deploy.image import Container
from tests.support.daemon import run
from tests.support.janitor import scratch_directory
from tests.support.programs import ROOT, program


def render(name):
    """The objects that `kubectl apply -k deploy/kubernetes/NAME` would send."""
    tree = scratch_directory("manifests") / "kubernetes"
    shutil.copytree(ROOT / "deploy/kubernetes", tree)
    for path in tree.rglob("kustomization.yaml"):
        path.write_text(yaml.safe_dump(_for_kubectl_1_20(yaml.safe_load(path.read_text()))))
    return list(yaml.safe_load_all(run(program("kubectl"), "kustomize", tree / name)))


def _for_kubectl_1_20(kustomization):
    """Debian 12's kubectl knows two fields only by their old names, which later ones accept."""
    resources = kustomization["resources"]
    kustomization["resources"] = [name for name in resources if name.endswith(".yaml")]
    kustomization["bases"] = [name for name in resources if not name.endswith(".yaml")]
    patches = kustomization.pop("patches", [])
    kustomization["patchesStrategicMerge"] = [patch["path"] for patch in patches]
    return kustomization


def find(objects, kind, name):
    [found] = [o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, name)]
    return found


def pod_of(objects):
    return find(objects, "Deployment", "semel")["spec"]["template"]["spec"]


def container(image, objects, spec, secrets):
    """A container of the pod, with its arguments, variables and mounted files. Not started."""
    env = {}
    for source in spec["envFrom"]:
        env |= secrets[source["secretRef"]["name"]]
    env |= {variable["name"]: variable["value"] for variable in spec.get("env", [])}
    volumes = {volume["name"]: volume for volume in pod_of(objects)["volumes"]}
    files = {}
    for mount in spec["volumeMounts"]:
        volume = volumes[mount["name"]]
        if "secret" in volume:
            data = secrets[volume["secret"]["secretName"]]
        else:
            data = find(objects, "ConfigMap", volume["configMap"]["name"])["data"]
        files |= {f"{mount['mountPath']}/{name}": text for name, text in data.items()}
    return Container(image, spec["args"], env, files)
