"""Kernels for CUDA and ROCm cards."""
