"""Fused CUDA kernels: their source, their grids and their arguments. Nothing here needs CuPy."""
