"""The pytest plugin of `make sanitize`: it loads that build, and gives mapped memory red zones."""

import ctypes
import mmap
import sys
import weakref
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

import numpy as np

NAME, FOLDER = "reprise.backends.cpu._native", "build/sanitize/reprise/backends/cpu"
sys.modules[NAME] = module_from_spec(spec := PathFinder.find_spec(NAME, [FOLDER]))
spec.loader.exec_module(sys.modules[NAME])

from reprise.backends.cpu import memory, storage  # noqa: E402

RED_BYTES = 4096
process = ctypes.CDLL(None)
allocate = memory.Arena.allocate


def poison(zone):
    """Until its mapping goes, whose addresses are then used again."""
    span = ctypes.c_void_p(zone.ctypes.data), ctypes.c_size_t(zone.nbytes)
    process["__asan_poison_memory_region"](*span)
    weakref.finalize(zone.base, process["__asan_unpoison_memory_region"], *span)


def fenced_piece(arena, size):
    whole = allocate(arena, RED_BYTES + size + RED_BYTES)
    poison(whole[:RED_BYTES])
    poison(whole[RED_BYTES + size :])
    return whole[RED_BYTES : RED_BYTES + size]


def fenced_region(size):
    """A cache's memory. A map ends with a page, so the rest of that page is its red zone."""
    region = memory.reserve(size)
    if spare := -size % mmap.PAGESIZE:
        end = np.frombuffer(region, np.uint8).ctypes.data + size
        span = ctypes.c_void_p(end), ctypes.c_size_t(spare)
        process["__asan_poison_memory_region"](*span)
        weakref.finalize(region, process["__asan_unpoison_memory_region"], *span)
    return region


memory.Arena.allocate, storage.reserve = fenced_piece, fenced_region
