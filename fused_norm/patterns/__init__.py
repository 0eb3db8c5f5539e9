"""What is recognised, and the rules that rewrite it."""

from fused_norm.patterns.add_norm import AddNorm
from fused_norm.patterns.plain_norm import PlainNorm
from fused_norm.patterns.rule import Rule

# Tried in order, so a site that fails one rule's guards falls back one step.
RULES: tuple[type[Rule], ...] = AddNorm, PlainNorm
