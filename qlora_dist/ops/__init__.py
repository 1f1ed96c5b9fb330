"""Tensor functions that know nothing of trainers."""
