"""Accuracy, as Darknet and COCO measure it."""
