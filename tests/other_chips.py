"""The kernels for chips without WGMMA, and a way to run them on a Hopper."""

from dataclasses import replace

from gemm_cases import BLOCKS, FP8, QUANTIZED_CASES, SKINNY_CASES, gated

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.config import GemmConfig

OTHERS = {name: chip for name, chip in CHIPS.items() if not chip.has_wgmma}
_ALL = SKINNY_CASES | QUANTIZED_CASES | {
    "skinny blocks": (gated(640, 328, quantization=BLOCKS), GemmConfig(128, 2, 64)),
    "skinny promoted": (gated(1040, 328, quantization=replace(FP8, promotes=True)), GemmConfig(128, 1, 8)),
}  # fmt: skip


def gemm_cases(chip):
    def runs(spec, config):
        is_fp8 = spec.quantization and "float8" in spec.quantization.weights
        has_few_rows = config.is_skinny and not config.is_stacked
        return has_few_rows and not spec.quantizes_rows and (chip.converts_fp8 or not is_fp8)

    return {name: case for name, case in _ALL.items() if runs(*case)}


def on_hopper(chip):
    """With its limits, and without what it lacks."""
    return replace(chip, name="sm_90", arch=CHIPS["sm_90"].arch)
