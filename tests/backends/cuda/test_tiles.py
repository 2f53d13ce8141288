"""A product's tile grows with the batch, so by law 1 no tile may change a bit."""

import pytest
import torch
from triton import cdiv

from reprise.backends.cuda.device import Device
from reprise.backends.cuda.kernels import linear
from reprise.backends.cuda.ops import launch

# The interpreter has no bfloat16, so there this checks the kernel's order of sums and no more.
DEVICE = Device(float32=not torch.cuda.is_available())
ROWS, INPUTS, OUTPUTS = 70, 150, 130


def product(x, weights, gate, tile):
    count = torch.tensor([len(x)], dtype=torch.int32, device=DEVICE.place)
    out = DEVICE.empty(len(x), OUTPUTS, dtype=torch.float32)
    grid = cdiv(len(x), tile.rows), cdiv(OUTPUTS, tile.outputs)
    sizes = INPUTS, OUTPUTS, gate, tile.outputs, tile.rows, linear.DEPTH
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(linear.linear, grid, count, x, weights, None, None, out, *sizes, **options)
    return out


@pytest.mark.parametrize("gate", [None, "silu"])
def test_every_tile_gives_the_same_bits(gate):
    torch.manual_seed(0)
    x, weights = DEVICE.empty(ROWS, INPUTS).normal_(), DEVICE.empty(2 * OUTPUTS, INPUTS).normal_()
    tiles = {DEVICE.linear_tile(rows, bool(gate)) for rows in range(1, 4097)}
    assert len({(tile.outputs, tile.rows) for tile in tiles}) >= 3

    first, *others = (product(x, weights, gate, tile) for tile in tiles)
    gates, ups = (x.double() @ weights.double().T).split(OUTPUTS, 1)
    expected = torch.nn.functional.silu(gates) * ups if gate else gates
    assert torch.allclose(first.double(), expected, rtol=1e-3, atol=1e-2)
    for other in others:
        assert torch.equal(other, first)
