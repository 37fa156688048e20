"""Random calls of every case, on which the kernels and the formulas must agree."""
