import sys

from fused_norm import support

if support.problem:  # every command needs the passes, whose modules would fail to import for a stranger reason
    sys.exit(f"fused-norm: {support.describe()}")
