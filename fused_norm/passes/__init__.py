"""When the rules run, and how their ops reach generated code."""

from fused_norm.passes import lowering  # noqa: F401 (importing it registers the lowerings)
