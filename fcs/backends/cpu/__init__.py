"""The back end for the CPU, on Numba's kernels."""
