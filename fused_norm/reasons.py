"""Why a site is not fused, or no further. The codes are stable, and `docs/troubleshooting.md` explains them."""

import enum
import re


class Cause(enum.Enum):
    BATCH_INVARIANT = "batch-invariant"
    BOUNDARY = "boundary"
    BUG = "bug"
    BUILD = "build"
    DEPENDENCY = "dependency"
    DEVICE = "device"
    DTYPE = "dtype"
    DYNAMIC_FLOAT = "dynamic-float"
    DYNAMIC_SIZE = "dynamic-size"
    KERNEL_LIMIT = "kernel-limit"
    LAYOUT = "layout"
    NEIGHBOUR = "neighbour"
    NOT_A_NORM = "not-a-norm"
    NOT_FASTER = "not-faster"
    NOT_MEASURED = "not-measured"
    NOTHING_TO_ADD = "nothing-to-add"
    NUMERICS = "numerics"
    QUANTIZER = "quantizer"
    RECOMPUTATION = "recomputation"
    SETTING = "setting"
    SHARDED = "sharded"

    def __call__(self, words: str) -> str:
        """A reason: the words and then the code, unless they already have one of their own."""
        return words if code_in(words) else f"{words} [{self.value}]"

    def of(self, problem: str | None) -> str | None:
        return problem and self(problem)


_CODE = re.compile(rf"\[({'|'.join(cause.value for cause in Cause)})\]")


def code_in(reason: str | None) -> str | None:
    """The first, where it joins several reasons."""
    return found[1] if (found := _CODE.search(reason or "")) else None
