"""`fused_norm::_gemm`: matrix products, and a program that runs on them."""
