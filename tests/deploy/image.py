"""Follows the Dockerfile without a container engine.

A directory stands in for the image's root, and this machine's Python for the base image.
"""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from tests.support.daemon import as_user, run
from tests.support.janitor import scratch_directory
from tests.support.programs import ROOT
from tests.support.server import SemelServer

SYSTEM_PATH = "/usr/bin:/bin"


def instructions():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return [line.split(" ", 1) for line in text.splitlines() if line and not line.startswith("#")]


class Image:
    def __init__(self):
        self.directory = scratch_directory("image")
        self.directory.chmod(0o755)
        self.root = self.directory / "root"
        self._stage = None
        # Root's own Python may lie in a home directory that the image's user cannot enter.
        python = "/usr/bin/python3" if os.geteuid() == 0 else sys.executable
        (self.directory / "python").symlink_to(Path(python).resolve())
        for name, argument in instructions():
            getattr(self, f"_{name.lower()}")(argument)

    def relocate(self, text):
        return re.sub(r"(?<![\w/])/(opt|src)\b", rf"{self.root}/\1", text)

    def _from(self, argument):
        assert argument.startswith("python:")
        if self._stage:
            self.root.rename(self.directory / self._stage)
        self._stage = argument.partition(" AS ")[2]
        self.root.mkdir()
        self.workdir = self.root
        self.env = {"PATH": SYSTEM_PATH}

    def _workdir(self, argument):
        self.workdir = Path(self.relocate(argument))
        self.workdir.mkdir()

    def _copy(self, argument):
        *sources, target = argument.split()
        if sources[0].startswith("--from="):
            origin = self.directory / sources.pop(0).removeprefix("--from=")
        else:
            origin = ROOT
            sent_to_the_engine = (ROOT / ".dockerignore").read_text().split()
            assert all(f"!{source}" in sent_to_the_engine for source in sources)
        destination = self.workdir / self.relocate(target)
        for source in (origin / name.lstrip("/") for name in sources):
            if source.is_dir():
                shutil.copytree(source, destination, symlinks=True)
            else:
                shutil.copy(source, destination)

    def _run(self, argument):
        env = os.environ | {"PATH": f"{self.directory}:{SYSTEM_PATH}"}
        run("sh", "-c", self.relocate(argument), cwd=self.workdir, env=env, umask=0o022)

    def _env(self, argument):
        for pair in shlex.split(self.relocate(argument).replace("$PATH", self.env["PATH"])):
            name, value = pair.split("=", 1)
            self.env[name] = value

    def _user(self, argument):
        self.uid, self.gid = map(int, argument.split(":"))

    def _expose(self, argument):
        self.ports = set(map(int, argument.split()))

    def _healthcheck(self, argument):
        self.healthcheck = json.loads(argument.partition("CMD")[2])

    def _entrypoint(self, argument):
        self.entrypoint = json.loads(argument)

    def _cmd(self, argument):
        self.cmd = json.loads(argument)


class Container(SemelServer):
    """The image's entry point, as the image's user, in a directory that it cannot write to.

    `files` maps paths under /etc/semel to their text. Only the two listen addresses are changed,
    to free ports on loopback.
    """

    def __init__(self, image, args, env, files=None):
        super().__init__()
        self.image = image
        self.args = [self.relocate(argument) for argument in args]
        self.deployed_env = image.env | {name: self.relocate(value) for name, value in env.items()}
        self.env = self.deployed_env | {
            "SEMEL_LISTEN": self.address,
            "SEMEL_OPS_LISTEN": self.ops_address,
        }
        if os.geteuid() == 0:
            self.as_user = as_user(image.uid, image.gid)
        self.mount(files or {})
        self.log_file.touch()
        self.directory.chmod(0o555)

    def relocate(self, text):
        return text.replace("/etc/semel/", f"{self.directory}/etc/semel/")

    def mount(self, files):
        for name, text in files.items():
            path = Path(self.relocate(name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self.relocate(text))

    def command(self):
        return [*self.image.entrypoint, *self.args]

    def execute(self, *command):
        """Run another program in the same surroundings."""
        return run(*self.as_user, *command, cwd=self.directory, env=self.env)

    def close(self):
        self.directory.chmod(0o700)
        super().close()
