"""Metrics of generated completions."""
