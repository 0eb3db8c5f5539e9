"""Benchmarks for an NVIDIA GPU: `python -m benchmarks --help`."""
