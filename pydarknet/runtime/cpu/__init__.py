"""The fast path on a CPU: oneDNN's convolutions, and Numba kernels of our own."""
