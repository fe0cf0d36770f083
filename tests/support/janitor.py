"""Removes the processes and directories that a run leaves, even a run killed with SIGKILL.

The run tells a child process what it starts. When the pipe between them closes, the child cleans.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


def watch(pid: int) -> None:
    """Kill this process and its descendants when the run ends."""
    os.write(_pipe(), f"process {pid}\n".encode())


def scratch_directory(name: str) -> Path:
    """Make a directory that is removed when the run ends."""
    path = tempfile.mkdtemp(prefix=f"semel-{name}-")
    os.write(_pipe(), f"directory {path}\n".encode())
    return Path(path)


def freeze_tree(root: psutil.Process) -> list[psutil.Process]:
    """Stop a process and its descendants, the root first so that it forks no more."""
    frozen = []
    with suppress(psutil.NoSuchProcess):
        root.suspend()
        frozen.append(root)
        deadline = time.monotonic() + 10
        while root.status() not in _STILL and time.monotonic() < deadline:
            time.sleep(0.001)
        for child in root.children():
            frozen += freeze_tree(child)
    return frozen


def kill_tree(root: psutil.Process) -> list[psutil.Process]:
    """Kill a process and its descendants. Postgres's children each leave its process group."""
    tree = freeze_tree(root)
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return tree


@functools.cache
def _pipe() -> int:
    read, write = os.pipe()
    # The first child forks and exits, so the janitor is nobody's child to wait for.
    subprocess.run(
        [sys.executable, "-P", __file__],
        stdin=read,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(read)
    return write


def _clean_up_at_end_of_input() -> None:
    processes, directories = [], []
    for line in sys.stdin:
        kind, value = line.rstrip("\n").split(" ", 1)
        if kind == "directory":
            directories.append(value)
            continue
        # psutil remembers the start time, and never signals a later owner of the same id.
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(value)))
    for process in processes:
        kill_tree(process)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__" and os.fork() == 0:
    _clean_up_at_end_of_input()
