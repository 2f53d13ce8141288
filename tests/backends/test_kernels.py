"""Each kernel against NumPy in float64, on every instruction set and in every precision."""

from types import SimpleNamespace

import numpy as np
import pytest

from reprise.backends.cpu import _native
from reprise.backends.cpu.memory import Arena

# Errors relative to the typical size of a result: a few times the format's rounding.
TOLERANCES = {"float32": 1e-5, "half": 8e-3, "int8": 3e-2}


@pytest.fixture(params=TOLERANCES)
def kit(request, instruction_set):
    device = _native.Device(instruction_set, _native.Precision[request.param], 3)
    rng = np.random.default_rng(0)

    def matrix(weights, bias=None, gated=False):
        return _native.Matrix(device, [weights], bias, gated, Arena().allocate)

    def cache(blocks, heads, dim):
        memory = Arena().allocate(blocks * device.block_bytes(16, 1, heads, dim))
        return _native.Cache(device, memory, 16, 1, heads, dim)

    def check(actual, expected):
        error = np.sqrt(np.mean((actual - expected) ** 2) / np.mean(expected**2))
        assert error < TOLERANCES[request.param]

    return SimpleNamespace(
        program=_native.Program(device),
        normal=lambda *shape: rng.standard_normal(shape, np.float32),
        matrix=matrix,
        cache=cache,
        check=check,
    )


def run(program, tokens, table=(), start=0):
    lists = tokens, [start], [len(tokens)], [0], [len(table)], table
    program.run(*(np.array(ids, np.int32) for ids in lists))


def norm(x, gain):
    return x / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True) + 1e-5) * gain


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 5), (13, 300, 130), (200, 577, 67)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear(kit, rows, inputs, outputs, gated):
    x, gain, residual = kit.normal(rows, inputs), kit.normal(inputs), kit.normal(rows, outputs)
    weights = kit.normal(outputs * (1 + gated), inputs)
    bias, out = kit.normal(len(weights)), np.empty_like(residual)
    kit.program.linear(kit.matrix(weights, bias, gated), x, gain, 1e-5, residual, out, False)
    run(kit.program, [0] * rows)

    y = norm(x, gain) @ weights.T + bias
    if gated:
        y = y[:, :outputs] / (1 + np.exp(-y[:, :outputs])) * y[:, outputs:]
    kit.check(out, y + residual)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows_when_every_product_is_at_its_largest(kit, sign):
    # In 8 bits, the rotation turns the spike into a flat row.
    x = np.ones((2, 512), np.float32)
    x[1] = np.arange(512) % 64 == 0
    out = np.empty((2, 2), np.float32)
    kit.program.linear(kit.matrix(x), sign * x, None, 0, None, out, False)
    run(kit.program, [0, 0])
    kit.check(out, sign * x @ x.T)


def test_no_sum_overflows_when_a_row_and_a_column_have_neighbouring_spikes(kit):
    # Winograd's inner product adds a row's value to a column's from the next lane.
    x = np.eye(8, 512, dtype=np.float32) + kit.normal(8, 512) / 1000
    out = np.empty((8, 8), np.float32)
    kit.program.linear(kit.matrix(x), x, None, 0, None, out, False)
    run(kit.program, [0] * 8)
    kit.check(out, x @ x.T)


@pytest.mark.parametrize("encoding", ["float32", "float16", "bfloat16"])
def test_embedding_reads_each_encoding(kit, encoding):
    table = kit.normal(70, 100)
    bits = (table.view(np.uint32) >> 16).astype(np.uint16)
    out = np.empty((3, 100), np.float32)
    if encoding == "bfloat16":
        source, exact = bits, (bits.astype(np.uint32) << 16).view(np.float32)
    else:
        source = exact = table.astype(encoding)
    kit.program.embed(kit.matrix(source), out)
    run(kit.program, [69, 0, 17])
    kit.check(out, exact[[69, 0, 17]].astype(float))


@pytest.mark.parametrize(("dim", "group", "window"), [(12, 3, 999), (64, 1, 70), (256, 2, 999)])
def test_attention_reads_scattered_blocks(kit, dim, group, window):
    rows, heads = 300, 2
    qkv = kit.normal(rows, heads * (group + 2) * dim)
    frequencies, gains = np.abs(kit.normal(dim // 2)) / 9, kit.normal(2, dim)
    angles = np.empty((rows, dim), np.float32)
    queries, out = np.empty((2, rows, heads * group * dim), np.float32)
    cache = kit.cache(19, heads, dim)
    kit.program.angles(frequencies, angles)
    kit.program.store(cache, 0, qkv, angles, *gains, 1e-5, queries)
    kit.program.attend(cache, 0, window, queries, out, False)
    run(kit.program, [0] * rows, np.random.default_rng(0).permutation(19))

    def rotate(x):
        turn = np.exp(1j * np.arange(rows, dtype=np.float32)[:, None, None] * frequencies)
        turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    q, k, v = np.split(qkv.reshape(rows, -1, dim), [heads * group, heads * (group + 1)], 1)
    q, k = rotate(norm(q, gains[0])), rotate(norm(k, gains[1]))
    scores = np.einsum("thd,shd->hts", q, k.repeat(group, 1)) / np.sqrt(dim)
    distance = np.arange(rows)[:, None] - np.arange(rows)
    weights = np.exp(scores) * ((distance >= 0) & (distance < window))
    weights /= weights.sum(-1, keepdims=True)
    kit.check(out, np.einsum("hts,shd->thd", weights, v.repeat(group, 1)).reshape(rows, -1))


def test_a_block_that_held_nan_does_not_spoil_its_next_user(kit):
    qkv, angles = np.full((16, 48), np.nan, np.float32), np.ones((16, 16), np.float32)
    queries, out = np.empty((2, 16, 16), np.float32)
    cache = kit.cache(1, 1, 16)
    kit.program.store(cache, 0, qkv, angles, None, None, 0, queries)
    kit.program.attend(cache, 0, 99, queries, out, False)
    run(kit.program, [0] * 16, [0])
    assert np.isnan(out).all()

    qkv[:] = kit.normal(16, 48)
    run(kit.program, [0], [0])
    kit.check(out[0], qkv[0, 32:])


@pytest.mark.parametrize(
    ("tokens", "table", "start", "complaint"),
    [
        ([9], [0], 0, "outside the vocabulary"),
        ([-1], [0], 0, "outside the vocabulary"),
        ([0], [2], 0, "outside the cache"),
        ([0], [0], 16, "too short"),
        ([0], [0], -1, "out of range"),
        ([0] * 5, [0], 0, "more rows"),
    ],
)
def test_a_bad_step_raises(kit, tokens, table, start, complaint):
    x = np.empty((4, 16), np.float32)
    kit.program.embed(kit.matrix(kit.normal(9, 16)), x)
    kit.program.attend(kit.cache(2, 1, 16), 0, 99, x, x.copy(), False)
    with pytest.raises(ValueError, match=complaint):
        run(kit.program, tokens, table, start)
