"""The fast path on NVIDIA's GPUs."""
