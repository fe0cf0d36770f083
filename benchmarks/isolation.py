"""A network of the benchmark's own, which has nothing but loopback.

Restate's server asks GitHub for its latest release at each start, even with telemetry off, and has
no setting to stop that.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_NEW_NETWORK, _NEW_USERS = 0x40000000, 0x10000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def keep_to_loopback() -> None:
    """Move this process, and so all that it starts, into a new network namespace."""
    if sys.platform != "linux":
        raise OSError("network namespaces need Linux")
    user, group = os.geteuid(), os.getegid()
    # Without root, only the owner of a new user namespace may make a network.
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK | (_NEW_USERS if user else 0)):
        raise OSError(os.strerror(ctypes.get_errno()))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
