"""The start-up check."""
