"""Training with Darknet's recipe."""
