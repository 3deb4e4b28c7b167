"""The fast path on a CPU: kernels of our own, and torch's for the layers that they do not take."""
