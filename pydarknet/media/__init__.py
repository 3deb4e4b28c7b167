"""Images and video in, drawings out."""
