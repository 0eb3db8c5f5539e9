"""Kernels in which each row belongs to the threads of a warp, a block or a cluster."""
