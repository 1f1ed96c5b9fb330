"""Fused tensor operations, each with a reference implementation."""
