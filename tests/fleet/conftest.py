import ctypes
import fcntl
import os
import socket
import struct

import pytest

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


@pytest.fixture(scope="module")
def island():
    """Moves this thread, and whatever it starts, to a network that has only loopback."""
    libc = ctypes.CDLL(None)
    mainland = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    if libc.unshare(CLONE_NEWNET):
        pytest.skip("Ray is tested in a network namespace, which takes root to make.")
    try:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        yield
    finally:
        assert libc.setns(mainland, CLONE_NEWNET) == 0
        os.close(mainland)
