"""Builds the Dockerfile with buildah, on a base that debootstrap makes.

The base stands in for the Dockerfile's own, so no container registry is needed. It is the same
release of Debian, with Debian's build of the same Python.
"""

import ast
import json
import os
import re
import shutil
import sys
from pathlib import Path

import semel
from tests.support.daemon import run
from tests.support.janitor import scratch_directory
from tests.support.programs import ROOT, program

DEBIAN = "trixie"
[BASE] = set(re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
TAG = f"semel:{semel.__version__}"
_PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "default-timeout", "cert")


def with_private_mounts(*command):
    """What this command mounts is seen only by it, and goes when it ends, however it ends."""
    return [program("unshare"), "--mount", "--propagation", "private", *command]


class Image:
    """`make image`'s result: its files in `root`, and its settings in the other attributes."""

    def __init__(self):
        assert os.geteuid() == 0, "building and running the image needs root"
        self.directory = scratch_directory("image")
        self._buildah = [
            program("buildah"),
            f"--root={self.directory}/storage",
            f"--runroot={self.directory}/run",
            "--storage-driver=vfs",
        ]
        # Docker's format keeps the HEALTHCHECK.
        self._env = os.environ | {
            "BUILDAH_ISOLATION": "chroot",
            "BUILDAH_FORMAT": "docker",
            "TMPDIR": str(self.directory),
        }

    def build(self):
        self._make_base()
        builder = f"BUILDER={' '.join(self._buildah)}"
        make = [program("make"), "-C", ROOT, "image", builder, "ARGS=--pull-never --network=host"]
        run(*with_private_mounts(*make), env=self._env)
        self.root = Path(self._run("mount", self._run("from", "--pull-never", TAG)))
        config = json.loads(self._run("inspect", "--type=image", TAG))["Docker"]["config"]
        self.env = dict(pair.split("=", 1) for pair in config["Env"])
        self.uid, self.gid = map(int, config["User"].split(":"))
        self.ports = {int(port.removesuffix("/tcp")) for port in config["ExposedPorts"]}
        self.entrypoint, self.cmd = config["Entrypoint"], config["Cmd"]
        _, *self.healthcheck = config["Healthcheck"]["Test"]

    def close(self):
        shutil.rmtree(self.directory, ignore_errors=True)

    def _run(self, *arguments):
        return run(*with_private_mounts(*self._buildah, *arguments), env=self._env).strip()

    def _make_base(self):
        container = self._run("from", "scratch")
        # With the vfs driver this is a plain directory.
        root = Path(self._run("mount", container))
        packages = "--include=python3-venv,python-is-python3,ca-certificates"
        debootstrap = [program("debootstrap"), "--variant=minbase", packages, DEBIAN, root]
        run(*with_private_mounts(*debootstrap, *_debian_mirror()))
        shutil.rmtree(root / "var/cache/apt/archives")
        python = run(program("chroot"), root, "/usr/bin/python", "--version")
        assert f"python:{re.search(r'3[.][0-9]+', python)[0]}-slim" == BASE, "change DEBIAN too"
        _configure_pip(root)
        self._run("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        self._run("commit", "--rm", container, BASE)


def _debian_mirror():
    """The mirror that this machine's apt uses. With none, debootstrap takes its default."""
    listed = run(program("apt-get"), "indextargets", "--no-release-info", "--format=$(REPO_URI)")
    return re.findall(r"^(https?://\S+/debian)/?$", listed, re.MULTILINE)[:1]


def _configure_pip(root):
    """Make pip in the base reach the index as this machine's pip does."""
    listed = run(sys.executable, "-m", "pip", "config", "list")
    found = re.findall(r"^(global|install|:env:)\.([\w-]+)=(.*)$", listed, re.MULTILINE)
    found.sort(key=lambda setting: setting[0] == ":env:")  # variables outrank files
    settings = {name: ast.literal_eval(value) for _, name, value in found if name in _PIP_SETTINGS}
    if authorities := settings.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE"):
        shutil.copy(authorities, root / "etc/pip.crt")
        settings["cert"] = "/etc/pip.crt"
    lines = [f"{name} = {' '.join(value.split())}\n" for name, value in settings.items()]
    (root / "etc/pip.conf").write_text("".join(["[global]\n", *lines]))
