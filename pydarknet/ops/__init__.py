"""Stateless tensor arithmetic: boxes, NMS, resizing, and the decode of the heads."""
