"""The GEMM: two main loops that share an epilogue."""
