"""Kernels over attention heads."""
