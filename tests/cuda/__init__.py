"""The CUDA path without a GPU: compiled by NVRTC, and run on the CPU under a C++ shim."""
