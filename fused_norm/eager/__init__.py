"""The kernels without a compiler: callable ops, the override of ATen's RMSNorm, and the provider for vLLM."""
