"""What does not fit raises. `make sanitize` shows that the rest stays within its memory."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from reprise.backends.base import CacheShape, KvShape
from reprise.backends.cpu import _native
from reprise.backends.cpu.memory import Arena
from reprise.backends.cpu.storage import Storage
from reprise.cache.slots import Slot

ROWS, WIDTH, DIM = 5, 24, 12
SILU, DELTA = _native.Activation.silu, (1, 2, 3, 5, 2)
HALF, KV = _native.MatrixFormat.half, _native.KvFormat.half
EDGES = [-(2**31), -1, 0, 1, 2, 3, 15, 16, 17, 33, 512, 513, 2**23, 2**30, 2**31 - 1]
STEP = {
    "tokens": [0, 8, 1, 2, 3],
    "starts": [0, 15],
    "counts": [3, 2],
    "num_logits": [1, 2],
    "table_sizes": [1, 2],
    "tables": [2, 0, 1],
    "adapters": [0, 1],
    "state_plans": [-1, 1, 3, 0, 1, 2, 16, 2, 17, 1],
}


def floats(*shape):
    return np.ones(shape, np.float32)


def packed(device, weights, gated=False):
    source = _native.Encoding.float32, weights.view(np.uint8)
    return _native.Matrix(device, HALF, [source], None, gated, Arena().allocate)


@pytest.fixture
def device():
    return _native.Device(_native.instruction_sets()[0], 2)


@pytest.fixture
def calls(device):
    """Right arguments for each kind of call."""
    allocate, shape = Arena().allocate, _native.DeltaShape(*DELTA)
    memory = allocate(3 * device.block_bytes(KV, 16, 1, 1, DIM))
    cache = _native.Cache(device, KV, memory, 0, 16, 1, 1, DIM)
    memory = allocate(3 * device.block_bytes(KV, 16, 1, 1, DIM, DIM))
    latents = _native.Cache(device, KV, memory, 0, 16, 1, 1, DIM, DIM)
    states = _native.States(allocate(3 * _native.States.slot_bytes(1, shape)), 1, shape)

    def matrix(outputs, inputs, gated=False):
        return packed(device, floats(outputs, inputs), gated)

    x, gate, plus, out = (floats(ROWS, WIDTH) for _ in range(4))
    norm, head, angles = (floats(WIDTH), 1e-5), floats(DIM), floats(ROWS, DIM)
    mixture = [matrix(14, WIDTH, True)] * 2, [matrix(WIDTH, 7)] * 2, SILU
    scores, chosen, weights = floats(ROWS, 2), floats(ROWS, 1), floats(ROWS, 1)
    slots = np.full(
        (2, 64 + 16 * (WIDTH + 32) * 2), 0x11, np.uint8
    )  # Their ranks are far too high.
    delta = floats(32), floats(2), floats(2), floats(5), 1e-5
    return {
        "embed": [matrix(9, WIDTH), out],
        "angles": [floats(WIDTH // 2), out],
        "linear": [[matrix(WIDTH - 5, WIDTH), matrix(5, WIDTH)], x, *norm, plus, out.copy(), False],
        "combine": [x, *norm, gate, SILU, plus, 1.0, 0.0, out, True],
        "weigh": [scores, chosen, False, True, floats(2), weights, False],
        "experts": [*mixture, x, *norm, chosen, weights, plus, out, False],
        "recur": [states, 0, floats(ROWS, 30), *delta, floats(ROWS, 10)],
        "rotate": [x, angles, head, 1e-5, out, True],
        "store": [cache, 0, floats(ROWS, WIDTH + 2 * DIM), angles, head, head, 1e-5, out, head],
        "attend": [cache, 0, 9, x, out, False],
        "store_latent": [latents, 0, floats(ROWS, 2 * DIM), angles, head, 1e-5],
        "adapt": [[(slots, WIDTH - 5), (slots, 5)], False, x, *norm, plus, out.copy(), True],
        "join": [[floats(ROWS, 5), floats(ROWS, WIDTH - 5)], out, False],
        "select": [x, out],
    }


def recorded(device, calls):
    program = _native.Program(device)
    for name, arguments in calls.items():
        getattr(program, name)(*arguments)
    return program


def run(program, step=STEP):
    arrays = {name: np.array(ids, np.int32) for name, ids in step.items()}
    program.run(**arrays | {"tables": arrays["tables"][None]})


def arrays(calls):
    """Each call's name, with the place and value of each of its arrays."""
    places = ((name, *pair) for name, own in calls.items() for pair in enumerate(own))
    return [place for place in places if isinstance(place[2], np.ndarray)]


def changed(calls, name, at, value):
    return {name: [*calls[name][:at], value, *calls[name][at + 1 :]]}


def test_every_array_must_have_its_width_and_be_aligned(device, calls):
    run(recorded(device, calls))
    for name, at, array in arrays(calls):
        *rows, width = array.shape
        shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(array.shape)
        for wrong in (floats(*rows, width + 1), floats(*rows, 0), shifted):
            with pytest.raises(ValueError):  # noqa: PT011
                recorded(device, changed(calls, name, at, wrong))


def test_every_buffer_must_have_the_steps_rows(device, calls):
    for name, at, array in arrays(calls):
        if array.ndim == 2:
            with pytest.raises(ValueError, match="more rows"):
                run(recorded(device, changed(calls, name, at, array[:2])))


def test_no_buffer_may_overlap_the_output(device, calls):
    del calls["store_latent"]  # It has none.
    for name, at, array in arrays(calls):
        *_, (_, last, out) = (own for own in arrays({name: calls[name]}) if own[2].ndim == 2)
        if array.ndim == 2 and at != last:
            memory = floats(out.size + array.size - 1)
            call = changed(calls, name, last, memory[: out.size].reshape(out.shape))
            with pytest.raises(ValueError, match="overlaps"):
                recorded(device, changed(call, name, at, memory[-array.size :].reshape(ROWS, -1)))


@pytest.mark.parametrize("name", STEP)
def test_no_list_of_a_step_may_be_longer_or_shorter(device, calls, name):
    program = recorded(device, calls)
    for ids in (STEP[name][:-1], [*STEP[name], 0]):
        with pytest.raises(ValueError):  # noqa: PT011
            run(program, STEP | {name: ids})


def test_no_call_can_join_a_step_that_may_be_running(device, calls):
    run(program := recorded(device, calls))
    for name, arguments in calls.items():
        with pytest.raises(ValueError, match="no more calls"):
            getattr(program, name)(*arguments)


def test_sizes_whose_products_overflow_raise(device):
    nothing = Arena().allocate(64)
    with pytest.raises(ValueError, match="too large"):
        _native.Cache(device, KV, nothing, 0, 16, 1, 2**23, 512)
    with pytest.raises(ValueError, match="too large"):
        packed(device, floats(2**40, 0))
    with pytest.raises(ValueError, match="threads"):
        _native.Device("portable", 2**31 - 1)
    wide, cache = floats(0, 2**31), _native.Cache(device, KV, nothing, 0, 16, 1, 1, 2)
    with pytest.raises(ValueError, match="query heads"):
        _native.Program(device).store(cache, 0, wide, floats(0, 2), None, None, 0, wide)
    with pytest.raises(ValueError, match="too wide"):
        _native.Program(device).select(wide, wide)


def test_any_numbers_raise_or_run_and_the_program_goes_on(device, calls):
    draw, memory = random.Random(0), Arena().allocate(1 << 14)

    def astray(values, chance):
        return [
            draw.choice(EDGES) if type(v) is int and draw.random() < chance else v for v in values
        ]

    def outcome(program, step):
        try:
            run(program(), step)
        except ValueError:
            return "raised"
        return "ran"

    program, outcomes = recorded(device, calls), Counter()
    run(program)
    expected = calls["linear"][-2].copy()
    for _ in range(2000):
        own = {name: astray(arguments, 0.1) for name, arguments in calls.items()}
        with suppress(ValueError):
            cache = _native.Cache(device, KV, memory, *astray([0, 16, 1, 1, DIM], 0.2))
            own["store"][0] = own["attend"][0] = cache
        with suppress(ValueError):
            layers, *shape = astray([1, *DELTA], 0.1)
            own["recur"][0] = _native.States(memory, layers, _native.DeltaShape(*shape))
        outcomes["calls", outcome(partial(recorded, device, own), STEP)] += 1
        step = {name: astray(ids, 0.06) for name, ids in STEP.items()}
        outcomes["step", outcome(lambda: program, step)] += 1
    assert len(outcomes) == 4
    assert min(outcomes.values()) > 100
    calls["linear"][-2].fill(0)
    run(program)
    assert np.array_equal(calls["linear"][-2], expected)


def test_no_more_columns_can_be_chosen_than_there_are(device):
    with pytest.raises(ValueError, match="more columns"):
        _native.Program(device).top_k(floats(ROWS, 2), floats(ROWS, 3), False)


@pytest.mark.parametrize("slot", [-1, 3])
def test_nothing_is_copied_to_or_from_a_slot_outside_the_pool(device, slot):
    storage = Storage(device, KV, CacheShape((KvShape(1, 1, DIM),)), 3, 16)
    inside, outside = Slot(0, 0), Slot(0, slot)
    stored = memoryview(storage.export([inside]).arrived())
    for call, *arguments in [
        (storage.copy, inside, outside),
        (storage.copy, outside, inside),
        (storage.copy, None, outside),
        (storage.export, [outside]),
        (storage.restore, [outside], stored),
        (storage.export, [Slot(slot, 0)]),
        (storage.restore, [Slot(slot, 0)], stored),
    ]:
        with pytest.raises(IndexError):
            call(*arguments)
