"""The backend for NVIDIA GPUs. PyTorch holds the memory, and Triton kernels do the work."""
