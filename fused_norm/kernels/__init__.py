"""CuTe DSL kernels, which know nothing of graphs. Chips, specs, launch configs and the cache import no cutlass."""
