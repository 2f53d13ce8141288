"""The pytest plugin of `make sanitize`: it loads that build, and gives mapped memory red zones."""

import ctypes
import sys
import weakref
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

NAME, FOLDER = "reprise.backends.cpu._native", "build/sanitize/site/reprise/backends/cpu"
sys.modules[NAME] = module_from_spec(spec := PathFinder.find_spec(NAME, [FOLDER]))
spec.loader.exec_module(sys.modules[NAME])

from reprise.backends.cpu import memory  # noqa: E402

RED_BYTES = 4096
process = ctypes.CDLL(None)
allocate, make_slots = memory.Arena.allocate, memory.Slots.__init__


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


def fenced_slots(slots, count, size, sparse):
    make_slots(slots, count + 1, size, sparse)
    poison(slots.rows[count])
    slots.memory, slots.rows = slots.memory[: count * size], slots.rows[:count]


memory.Arena.allocate, memory.Slots.__init__ = fenced_piece, fenced_slots
