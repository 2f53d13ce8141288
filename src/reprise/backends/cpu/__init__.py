"""The CPU backend. The kernels themselves are in csrc/."""
