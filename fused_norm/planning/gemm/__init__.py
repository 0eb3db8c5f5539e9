"""The plans that take a GEMM from cuBLAS."""
