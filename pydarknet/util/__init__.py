"""Plumbing: files, limits, progress, interrupts and charts."""
