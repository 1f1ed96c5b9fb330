"""Parses a row's columns, messages and values."""
