"""Back ends whose rows live in an array library's memory: stock operations, and CUDA kernels."""
