"""Runs Python where it can reach no other host: `python tests/loopback.py -m pytest tests/cluster`.

Ray and cloud clients look for outside addresses by themselves. Here they get a network namespace that has
only loopback, dummy credentials, and the settings that stop them looking.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

SETTINGS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # until a test starts its server
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes Ray use 127.0.0.1 on any system
}
_NEW_USER, _NEW_NETWORK, _SET_FLAGS, _UP = 0x10000000, 0x40000000, 0x8914, 1


def is_isolated():
    names = [name for _, name in socket.if_nameindex()]
    return names == ["lo"] and all(name in os.environ for name in SETTINGS)


def isolate():
    """Returns whether the system allows it."""
    if sys.platform != "linux":
        return False
    user, group = os.geteuid(), os.getegid()
    unshare = ctypes.CDLL(None).unshare
    if unshare(_NEW_NETWORK):
        if unshare(_NEW_USER | _NEW_NETWORK):
            return False
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return True


if __name__ == "__main__":
    try:
        is_allowed = isolate()
    except PermissionError:
        is_allowed = False
    if not is_allowed:
        print(f"Skipped {' '.join(sys.argv[1:])}: this system gives no network namespace.", file=sys.stderr)
        sys.exit(1 if os.environ.get("CI") else 0)
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "RAY_")) and not name.lower().endswith("_proxy")
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], kept | SETTINGS)
