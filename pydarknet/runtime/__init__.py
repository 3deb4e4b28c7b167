"""Rewrites a copy of a network for speed."""
