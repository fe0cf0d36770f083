"""A server process that a test can start, break and start again."""

import os
import pwd
import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil

from tests.support import janitor
from tests.support.programs import program
from tests.support.waiting import eventually


def as_user(uid: int, gid: int) -> list[str | Path]:
    """What goes before a command, for root to run it as another user.

    `subprocess` can switch users too, but then it forks in full. That runs gRPC's fork handlers in
    the child, which now and then crash it.
    """
    return [program("setpriv"), f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]


def run(*command: str | Path, **options: Any) -> str:
    """Run a program to its end and return its output. A failure shows all that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise AssertionError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


class Daemon(ABC):
    """Owns a directory, a log and at most one process. Subclasses say what to run."""

    stop_signal: ClassVar[signal.Signals] = signal.SIGTERM
    refuses_root: ClassVar[bool] = False

    def __init__(self, name: str, env: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.env = dict(env or {})
        self.directory = janitor.scratch_directory(name)
        self.log_file = self.directory / "output.log"
        self.as_user: list[str | Path] = []
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.as_user = as_user(nobody.pw_uid, nobody.pw_gid)
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
        self._process: subprocess.Popen[bytes] | None = None
        self._frozen: list[psutil.Process] = []

    @abstractmethod
    def command(self) -> Sequence[str | Path]:
        """The program and its arguments, asked for at each start."""

    @abstractmethod
    def ready(self) -> bool:
        """Whether the process answers."""

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        assert self._process is not None, f"{self.name} was never started"
        return self._process.pid

    def log(self) -> str:
        """All that the process has printed, across restarts."""
        return self.log_file.read_text(errors="replace")

    def start(self, *, wait: bool = True) -> Self:
        """Start the process unless it is running, and wait until it answers."""
        if not self.running:
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("SEMEL_")}
            with self.log_file.open("ab") as log:
                self._process = subprocess.Popen(
                    [*self.as_user, *self.command()],
                    cwd=self.directory,
                    env=inherited | self.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            janitor.watch(self.pid)
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self) -> None:
        eventually(lambda: not self.running or self.ready(), 90, what=f"{self.name} to start")
        if not self.running:
            raise RuntimeError(f"{self.name} exited with {self.wait()}:\n{self.log()[-4000:]}")

    def send_signal(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def terminate(self) -> None:
        """Ask for a clean stop, without waiting for it."""
        self.thaw()
        self.send_signal(self.stop_signal)

    def wait(self, timeout: float = 90) -> int:
        """Wait for the process to end, and return its exit status."""
        assert self._process is not None, f"{self.name} was never started"
        return self._process.wait(timeout)

    def stop(self) -> int:
        """Stop cleanly, and return the exit status."""
        self.terminate()
        return self.wait()

    def kill(self) -> None:
        """Send SIGKILL to the process and all its children. Its files stay."""
        if self.running:
            tree = janitor.kill_tree(psutil.Process(self.pid))
            self.wait()
            eventually(lambda: not any(map(_alive, tree)), what=f"{self.name} to die")
        self._frozen = []

    def restart(self) -> Self:
        """Stop cleanly if running, then start on the same ports and files."""
        self.stop()
        return self.start()

    def freeze(self) -> None:
        """Send SIGSTOP to the process and all its children. Its sockets stay open."""
        self._frozen = janitor.freeze_tree(psutil.Process(self.pid))

    def thaw(self) -> None:
        for process in self._frozen:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self._frozen = []

    def close(self) -> None:
        """End the process and remove its files."""
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
