"""What a kernel does around its reductions, as data. Nothing here knows of graphs or of the CuTe DSL."""
