"""The stock architectures and the catalogue of official weights."""
