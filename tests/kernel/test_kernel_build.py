"""The kernels compile for sm_90a, and their configs fit the chip. No GPU is needed."""

import functools
import io
import re
import struct
from dataclasses import replace

import pytest
from attention_cases import ATTENTION_SPECS
from gemm_cases import CASES, INT8, QUANTIZED_CASES, SKINNY_CASES, int4
from helpers import some
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    BACKWARD_PROGRAMS,
    BACKWARD_SPECS,
    BF16,
    BY_TMA,
    FP32,
    HALF,
    QUANT_SPECS,
    ROPE_INTO_A_CACHE,
    ROPE_SPECS,
    SPECS,
    activation_spec,
    backward_spec,
    spec,
)
from other_chips import OTHERS, gemm_cases, on_hopper
from quantizers import every_step, quant_spec, with_recipe

from fused_norm.kernels import cache
from fused_norm.kernels.attention.config import exceeded_attention_limit
from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.candidates import CONFIGS, configs_for, skinny_config
from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.heads.config import exceeded_rope_limit
from fused_norm.kernels.rows.backward_config import choose_backward_config, exceeded_backward_limit
from fused_norm.kernels.rows.config import choose_config, exceeded_limit
from fused_norm.kernels.units import WARP
from fused_norm.ops.attention_launcher import attention_kernel
from fused_norm.ops.backward_launcher import BackwardPlan
from fused_norm.ops.building import Kernel, first_build_problem
from fused_norm.ops.dropout import mask_kernels
from fused_norm.ops.gemm.launchers import FinalReduce, OurGemm
from fused_norm.ops.rope_launcher import rope_kernel
from fused_norm.ops.row_launcher import row_kernels
from fused_norm.patterns.terms import cast
from fused_norm.program.library import activation

HOPPER = CHIPS["sm_90"]
FRAME_SIZE = b"\x04\x11\x08\x00"


def stack_bytes(kernels):
    """Builds them, and reads the largest frame from their cubins. The PTX shows no spills."""
    kernels = list(kernels)
    assert first_build_problem(kernels) is None
    files = (cache.path_of(*kernel).read_bytes() for kernel in kernels)
    records = (each for code in files for each in struct.iter_unpack("<4sII", attributes_of(code)))
    return max(size for kind, _, size in records if kind == FRAME_SIZE)


def attributes_of(code):
    """Of the cubin within an object file."""
    from elftools.elf.elffile import ELFFile

    return ELFFile(io.BytesIO(code[code.index(b"\x7fELF", 1) :])).get_section_by_name(".nv.info").data()


@pytest.mark.parametrize("name", SPECS)
def test_it_compiles_and_loads(name):
    assert exceeded_limit(SPECS[name], HOPPER) is None
    looks_up = any(operand.rows == "indexed" for operand in SPECS[name].program.operands)
    assert stack_bytes(row_kernels(SPECS[name], HOPPER)) <= 8 * looks_up  # for the message about an index


@pytest.mark.parametrize("name", ["whole block", "cluster of 8"])
def test_a_store_into_a_cat_spills_nothing(name):
    assert stack_bytes(row_kernels(replace(SPECS[name], spaced=(0, 1)), HOPPER)) == 0


def ptx_of(kernel, folder, chip=HOPPER):
    cache.compiled(kernel, chip, f"--enable-tvm-ffi --keep-ptx --dump-dir {folder}")
    return next(folder.glob("*.ptx")).read_text()


@pytest.mark.parametrize(("name", "uses_cluster"), [("whole block", False), ("fp32", False), ("cluster of 8", True)])
def test_rows_move_128_bits_at_a_time_after_the_wait(name, uses_cluster, tmp_path):
    from fused_norm.kernels.rows.kernel import RowKernel

    ptx = ptx_of(RowKernel(SPECS[name], choose_config(SPECS[name], HOPPER)), tmp_path)
    assert all(re.search(r"v4\.[bf]32|v2\.b64|v8\.b16", load) for load in re.findall(r"ld\.global\S*", ptx))
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global") < ptx.index("griddepcontrol.launch_dependents")
    assert ("st.async" in ptx) == uses_cluster


@pytest.mark.parametrize("case", QUANT_SPECS)
def test_quantizers_compile(case):
    row, names = QUANT_SPECS[case]
    assert exceeded_limit(quant_spec(names[0], row), HOPPER) is None
    assert stack_bytes(row_kernels(quant_spec(names[-1], row), HOPPER)) == 0


@pytest.mark.parametrize(("name", "converts"), [("sm_89", False), ("sm_90", False), ("sm_100", True), ("sm_120", True)])
def test_e2m1_is_converted_by_the_hardware_that_can(name, converts, tmp_path):
    from fused_norm.kernels.rows.kernel import RowKernel

    row, chip = quant_spec("nvfp4", spec(7168)), CHIPS[name]
    assert ("e2m1x2" in ptx_of(RowKernel(row, choose_config(row, chip)), tmp_path, chip)) == converts


def test_every_step_that_the_rules_accept_compiles():
    total = functools.reduce(lambda a, b: ("add", "float32", a, b), (cast(each, "float32") for each in every_step()))
    row = quant_spec("per token", spec(64))
    assert first_build_problem(row_kernels(with_recipe(row, replace(row.recipe, factor=total)), HOPPER)) is None


@settings(max_examples=2000)
@given(
    width=st.integers(1, 9000) | st.integers(1, 2**17).map(lambda n: 8 * n),
    dtype=st.sampled_from([HALF, BF16, FP32]),
    stream=st.sampled_from([None, BF16, FP32]),
)
def test_every_config_covers_its_row_and_can_launch(width, dtype, stream):
    row = spec(width, dtype, residual=stream, h=stream)
    config = choose_config(row, HOPPER)
    assert (exceeded_limit(row, HOPPER) is None) == (width <= 458752)
    assert config.threads % WARP == 0 and config.threads <= 1024 and config.cluster <= HOPPER.max_cluster
    assert config.threads_per_row % WARP == 0 or (WARP % config.threads_per_row == 0 and config.cluster == 1)
    assert row.alignment % config.vector == 0
    assert config.steps(width) * config.vector * config.threads_per_row * config.cluster >= width
    assert config.row_in_shared or config.steps(width) * config.vector <= 32


@pytest.mark.parametrize(
    ("width", "adds", "lanes"),
    [(14, True, 4), (30, True, 8), (128, True, 16), (30, False, 4), (72, False, 8), (520, False, 64), (31, False, 8)],
)
def test_a_narrow_row_gets_the_lanes_that_were_timed_best(width, adds, lanes):
    row = spec(width) if adds else spec(width, residual=None, h=None)
    assert choose_config(row, HOPPER).threads_per_row == lanes


@settings(max_examples=500)
@given(width=st.integers(1, 1200), dtype=st.sampled_from([BF16, FP32]))
def test_a_rounded_sum_is_reduced_in_the_order_of_its_norm_alone(width, dtype):
    rows = spec(width, dtype, rounds_sum=True), spec(width, dtype, residual=None, h=None)
    added, alone = (replace(choose_config(row, HOPPER), rows_per_block=1) for row in rows)
    assert added == alone


@pytest.mark.parametrize("chip", [HOPPER, CHIPS["sm_89"]], ids=lambda chip: chip.name)
@pytest.mark.parametrize("name", ["per 128", "static", "per token", "torchao per tensor"])
def test_only_a_row_with_nothing_to_reduce_spreads_past_a_cluster(name, chip):
    config = choose_config(quant_spec(name, activation_spec(14336)), chip)
    assert config.cluster == (14 if name in ("per 128", "static") else min(4, chip.max_cluster))


@pytest.mark.parametrize("name", ["tiny", "addend", "qkv"])
def test_the_gemm_compiles_to_tma_and_wgmma(name, tmp_path):
    from fused_norm.kernels.gemm.persistent import Gemm

    gemm, config = CASES[name]
    ptx = ptx_of(Gemm(gemm, config, HOPPER), tmp_path)
    assert f"wgmma.mma_async.sync.aligned.m64n{config.tile_n}k16" in ptx and "cp.async.bulk.tensor" in ptx
    assert ("multicast" in ptx) == (config.cluster > 1)
    assert ptx.count("atom.") == ptx.count("atom.relaxed.gpu.global.inc") == 1 and ".local" not in ptx  # for a tile
    assert config.stages(gemm, HOPPER) >= 4


@pytest.mark.parametrize(
    "name",
    [
        "stage_one",
        "stage_one_ragged",
        "kept",
        "silu_gradient",
        "gate_of_each_sample",
        "dropout",
        "head",
        "smoothed_head",
        "adapted_qkv",
        "adapted_gated",
    ],
)
def test_the_widest_tile_that_may_be_picked_does_not_spill(name):
    gemm, _ = CASES[name]
    assert stack_bytes(OurGemm(gemm, configs_for(gemm, 8192)[0]).kernels(HOPPER)) == 0


@pytest.mark.parametrize("name", some(QUANTIZED_CASES, every=2))
def test_a_quantized_gemm_that_may_be_picked_does_not_spill(name):
    gemm, config = QUANTIZED_CASES[name]
    config = config if config.is_skinny else configs_for(gemm, 8192)[0]
    assert stack_bytes(OurGemm(gemm, config).kernels(HOPPER)) == 0


def test_a_spill_is_seen():
    assert stack_bytes(OurGemm(CASES["stage_one_ragged"][0], CONFIGS[0]).kernels(HOPPER)) > 0


@pytest.mark.parametrize("name", SKINNY_CASES)
def test_the_skinny_gemm_compiles_and_lets_the_next_kernel_start_only_after_its_own_wait(name, tmp_path):
    from fused_norm.kernels.gemm.skinny import SkinnyGemm

    gemm, config = SKINNY_CASES[name]
    ptx = ptx_of(SkinnyGemm(gemm, config, HOPPER), tmp_path)
    assert f"wgmma.mma_async.sync.aligned.m64n{config.tile_m}k16" in ptx
    assert ("st.async" in ptx) == (config.cluster > 1)
    assert "atom." not in ptx and ".local" not in ptx
    assert ptx.index("griddepcontrol.wait") < ptx.index("griddepcontrol.launch_dependents")


@given(
    chip=st.sampled_from(list(CHIPS.values())),
    depth=st.integers(1, 4000),
    width=st.integers(1, 20000),
    gated=st.booleans(),
    rows=st.integers(1, 64),
    quantization=st.sampled_from([None, int4(32), Quantization("int8"), INT8]),
)
def test_every_skinny_config_has_work_and_room_for_its_ring(chip, depth, width, gated, rows, quantization):
    gemm = GemmSpec(
        BF16, 8 * depth, (8 * width,), activation("silu", BF16, gated), 1 + gated, quantization=quantization
    )
    config = skinny_config(gemm, rows)
    assert rows <= config.tile_m and config.cluster <= min(gemm.k_tiles, HOPPER.max_cluster)
    assert config.stages(gemm, chip) >= min(2, -(-gemm.k_tiles // config.cluster))  # a stage is freed a turn late


@pytest.mark.parametrize("chip", OTHERS.values(), ids=OTHERS)
def test_the_few_row_kernels_compile_for_every_other_chip_and_spill_nothing(chip):
    cases = list(gemm_cases(chip).values())[::7]
    assert stack_bytes(kernel for case in cases for kernel in OurGemm(*case).kernels(chip)) == 0
    assert stack_bytes([attention_kernel(ATTENTION_SPECS["llama"], chip)]) <= 8  # for the message about a position


def test_ampere_splits_k_with_no_float_atomic_and_nothing_that_it_lacks(tmp_path):
    chip = on_hopper(CHIPS["sm_80"])
    (kernel,) = OurGemm(*SKINNY_CASES["skinny qkv"]).kernels(chip)
    ptx = ptx_of(cache.instance_of(*kernel[:2]), tmp_path, chip)
    assert {each[-3:] for each in re.findall(r"\b(?:atom|red)\.\S+", ptx)} == {"b64", "u64"}
    assert not re.search(r"cluster|griddepcontrol|cp\.async\.bulk|wgmma|try_wait|elect\.", ptx)


@pytest.mark.parametrize("name", ROPE_SPECS)
def test_rope_compiles(name):
    assert exceeded_rope_limit(ROPE_SPECS[name]) is None
    assert stack_bytes([rope_kernel(ROPE_SPECS[name], HOPPER)]) == 0


def test_rope_into_a_cache_compiles():
    assert stack_bytes([rope_kernel(ROPE_INTO_A_CACHE, HOPPER)]) <= 8  # for the message about a position


@pytest.mark.parametrize("name", ATTENTION_SPECS)
def test_attention_compiles(name):
    attention = ATTENTION_SPECS[name]
    assert exceeded_attention_limit(attention, HOPPER) is None and exceeded_rope_limit(attention.heads) is None
    assert stack_bytes([attention_kernel(attention, HOPPER)]) <= 8 * bool(attention.positions)


@pytest.mark.parametrize("name", BACKWARD_SPECS | BACKWARD_PROGRAMS)
def test_the_backward_compiles(name):
    backward = (BACKWARD_SPECS | BACKWARD_PROGRAMS)[name]
    assert exceeded_backward_limit(backward, HOPPER) is None
    config = choose_backward_config(backward, HOPPER)
    assert stack_bytes(BackwardPlan(backward, config, config.workers(132)).kernels(HOPPER)) == 0


@pytest.mark.parametrize(("name", "chip"), [("heads", "sm_90"), ("cluster of 8", "sm_100"), ("autocast", "sm_120")])
def test_the_backward_can_stage_its_rows_by_tma(name, chip, tmp_path):
    from fused_norm.kernels.rows.backward import NormBackward

    backward = BY_TMA[name]
    config = replace(choose_backward_config(backward, CHIPS[chip]), uses_tma=True)
    assert exceeded_backward_limit(backward, CHIPS[chip], config) is None
    assert "TMA" in exceeded_backward_limit(backward, CHIPS["sm_89"], config)
    assert "cp.async.bulk" in ptx_of(NormBackward(backward, config), tmp_path, CHIPS[chip])


@pytest.mark.parametrize("chip", [chip for chip in CHIPS.values() if chip is not HOPPER], ids=lambda chip: chip.name)
def test_a_spread_of_kernels_compiles_for_every_other_chip(chip):
    rows = [SPECS[name] for name in ("part of a warp", "odd width", "cluster of 2", "sandwich")]
    rows += [spec(20480), quant_spec("int8 per token", spec(4096)), quant_spec("per 128", spec(7168))]
    kernels = [row_kernels(row, chip)[0] for row in rows if exceeded_limit(row, chip) is None]
    assert len(kernels) == len(rows) - (not chip.converts_fp8)
    for backward in (BACKWARD_SPECS[name] for name in ("heads", "two vectors a thread")):
        assert exceeded_backward_limit(backward, chip) is None
        config = choose_backward_config(backward, chip)
        kernels += BackwardPlan(backward, config, config.workers(chip.multiprocessors)).kernels(chip)
    assert first_build_problem([*kernels, rope_kernel(ROPE_SPECS["queries and keys"], chip)]) is None


@settings(max_examples=1000)
@given(chip=st.sampled_from(list(CHIPS.values())), width=st.integers(1, 2**14).map(lambda n: 8 * n), wide=st.booleans())
def test_what_passes_the_guards_is_within_the_chips_limits(chip, width, wide):
    row, backward = spec(width, FP32 if wide else BF16), backward_spec(width, FP32 if wide else BF16)
    forward_config, backward_config = choose_config(row, chip), choose_backward_config(backward, chip)
    if exceeded_limit(row, chip) is None:
        assert forward_config.cluster <= chip.max_cluster and forward_config.shared_bytes(row) <= chip.shared_memory
    else:
        assert width > 24000
    if exceeded_backward_limit(backward, chip) is None:
        assert backward_config.row.cluster <= chip.max_cluster and backward_config.stages >= 2
        assert backward_config.shared_bytes(backward) <= chip.shared_memory
    else:
        assert width > 2048


def test_the_final_reduce_compiles():
    assert first_build_problem(FinalReduce(5, True).kernels(HOPPER)) is None


def test_the_dropout_mask_and_the_heads_merge_compile():
    merges = (Kernel("gemm.merge_powers.MergePowers", each, HOPPER) for each in ((594, False), (2, True)))
    assert stack_bytes([*mask_kernels(HOPPER), *merges]) == 0
