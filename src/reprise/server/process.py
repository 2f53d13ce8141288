"""Settings of the whole process, which the engine shares with an event loop and its workers."""

import ctypes
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def tune_process() -> None:
    # The engine's thread asks for the GIL once a step, and should not wait 5 ms to get it.
    sys.setswitchinterval(0.0005)
    # Left to adapt these, glibc keeps up to 64 MB for each thread that has once resized a picture.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)
