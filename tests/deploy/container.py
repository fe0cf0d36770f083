"""Runs a command from the image with no container engine, by chroot."""

import os
import random
import re
from pathlib import Path

from tests.deploy.image import with_private_mounts
from tests.support.daemon import Daemon, run
from tests.support.programs import program

_READY_EVENTS = ('"serving"', '"gateway_serving"', '"console_serving"', '"reconciling"')
# Takes the root, whether to mount /dev/shm, and then the command that enters the root.
_MOUNT = """
root=$1 shared_memory=$2; shift 2
mount --bind "$root" "$root"
mount -o remount,bind,ro "$root"
mount --rbind /proc "$root/proc"
for device in null urandom; do mount --bind /dev/$device "$root/dev/$device"; done
if [ "$shared_memory" = True ]; then mount -t tmpfs shm "$root/dev/shm"; fi
exec "$@"
"""


def loopback_address():
    """An address for one pod, on which it can have its usual ports."""
    return "127.{}.{}.{}".format(*(random.SystemRandom().randrange(1, 255) for _ in range(3)))


class Container(Daemon):
    """The image's entry point, as the image's user, with no capabilities, on a read-only root.

    With an `ip`, it listens there in place of 0.0.0.0. With none, nothing is changed, and it has an
    empty network of its own.
    """

    def __init__(self, image, args, env=None, *, ip=None, shared_memory=True):
        super().__init__("container")
        self.image, self.ip, self.shared_memory = image, ip, shared_memory
        self.args = list(args)
        self.variables = image.env | (env or {})
        self.root = self.directory / "root"
        run("cp", "--archive", "--link", image.root, self.root)
        (self.root / "dev/shm").mkdir(exist_ok=True)
        self.mount("/etc/nsswitch.conf", "hosts: files\n")
        self.mount("/etc/resolv.conf", "")
        self.resolve({})

    def mount(self, name, text, mode=0o644, group=0):
        path = self.root / name.lstrip("/")
        for directory in reversed(path.parents):
            if not directory.exists():
                directory.mkdir()
                directory.chmod(0o755)
        path.unlink(missing_ok=True)  # it may be a link to the image's own file
        path.write_text(text)
        path.chmod(mode)
        os.chown(path, 0, group)

    def resolve(self, hosts):
        """Give these names their addresses. It knows no other, and asks no DNS server."""
        known = {"localhost": "127.0.0.1"} | hosts
        self.mount("/etc/hosts", "".join(f"{ip} {name}\n" for name, ip in known.items()))

    def command(self):
        return self._inside(*self.image.entrypoint, *self.args)

    def ready(self):
        log = self.log()
        return any(event in log for event in _READY_EVENTS)

    def execute(self, *command):
        """Run another program in the same surroundings, and return its output."""
        return run(*self._inside(*command), timeout=120)

    def check_health(self):
        own = (part.replace("127.0.0.1", self.ip) for part in self.image.healthcheck)
        self.execute(*own)

    def open_ports(self):
        """The ports on which its network listens at every address."""
        tables = "".join(it.read_text() for it in Path(f"/proc/{self.pid}/net").glob("tcp*"))
        return {int(port, 16) for port in re.findall(r": 0+:(\w{4}) 0+:0000 0A ", tables)}

    def _inside(self, *command):
        user = [f"--reuid={self.image.uid}", f"--regid={self.image.gid}", "--clear-groups"]
        confined = ["/usr/bin/setpriv", *user, "--no-new-privs", "--bounding-set=-all"]
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        own = [word.replace("0.0.0.0", self.ip or "0.0.0.0") for word in (*variables, *command)]
        enter = [program("chroot"), self.root, *confined, "/usr/bin/env", "-i", *own]
        network = [] if self.ip else ["--net"]
        script = ["sh", "-ec", _MOUNT, "sh", self.root, str(self.shared_memory)]
        return with_private_mounts(*network, *script, *enter)
