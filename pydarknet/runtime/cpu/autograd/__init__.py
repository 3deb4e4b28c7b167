"""Training on our CPU kernels: autograd functions that stand in for a network's own blocks."""
