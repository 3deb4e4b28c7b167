"""Data sets, their augmentation and their anchors."""
