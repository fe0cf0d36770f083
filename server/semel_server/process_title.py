"""Hides passwords in the process's arguments, which every user of a machine can read."""

import contextlib
import re
from pathlib import Path

# All but the scheme of a URL that has a login or a password. Where a password ends is not guessed.
_SECRET = re.compile(rb"(?<=://)[^\0]*(?:@|password=)[^\0]*")
# In /proc/self/stat, the position of the arguments' address among the fields after the name.
_ARG_START = 45


def hide_passwords() -> None:
    """Overwrite them where `ps` reads them, on Linux. `sys.argv` is a copy, and keeps them."""
    with contextlib.suppress(OSError, IndexError):
        shown = Path("/proc/self/cmdline").read_bytes()
        hidden = _SECRET.sub(lambda secret: b"*" * len(secret[0]), shown)
        if hidden == shown:
            return
        address = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START])
        with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
            memory.seek(address)
            if memory.read(len(shown)) == shown:
                memory.seek(address)
                memory.write(hidden)
