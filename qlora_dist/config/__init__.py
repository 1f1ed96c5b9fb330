"""Frozen, typed settings, one class for each part. Nothing here imports torch."""
