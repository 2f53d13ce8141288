"""The nonlinear functions."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "gelu":
        # Its tanh approximation, written with the sigmoid.
        y = x * tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    elif NAME == "silu":
        y = x * tl.sigmoid(x)
    else:
        y = tl.sigmoid(x)
    return y


@triton.jit
def capped(x: tl.tensor, cap: float) -> tl.tensor:
    """cap * tanh(x / cap)."""
    return 2 * cap * tl.sigmoid(x * (2 / cap)) - cap
