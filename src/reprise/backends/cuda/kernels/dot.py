"""The one product that the other kernels use."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + left @ right. An element's bits do not depend on its place in the tile."""
    if _INTERPRETED:
        # There, tl.dot is NumPy's BLAS, which adds up the rows at a tile's edge in another order.
        sums += tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        sums = tl.dot(left, right, sums, "ieee")
    return sums
