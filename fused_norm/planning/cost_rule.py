"""Microseconds for our GEMM, for cuBLAS and for a pass over memory, on an H100 SXM in bf16.

`python -m benchmarks.fit_costs` measures the kernels and prints the coefficients. Those for quantized operands
are fitted to timings of Llama 8B's four products.
"""

import math
from collections.abc import Sequence

from fused_norm.kernels.gemm.candidates import CONFIGS, SKINNY_ROWS
from fused_norm.kernels.gemm.config import TILE_M, GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.ops.target import Target
from fused_norm.program.recipe import dtype_named

MULTIPROCESSORS = 132
_KERNEL = 4.6, 0.403, 0.0126, 0.545, 0.191, 0.176, 0.242  # for each of `_kernel_terms`
_LIBRARY = 3.68, 1.37, 0.292  # a launch, a GFLOP, a MB
_PASS = 0.848, 0.287  # a launch, a MB
_SKINNY = 1.18, 0.0218, 0.288, 0.0304, 0.48, 0.0108  # named in `skinny_time`
_STACKED = 2.15, 0.0056, 0.013, 0.3, 0.0108  # named in `stacked_time`; the first three are from an H200
_SKINNY_LIBRARY = 3.59, 0.328, 0.0156  # a launch, a MB of weights, that times rows / 64
_DECODING = 2.08, 0.331, 0.139, 0.138, 0.0216  # named in `decoding_time`
_INT4_LIBRARY, _INT8PACK_LIBRARY = (3.0, 0.18, 0.066), (3.0, 5.8, 2.15)  # named in `stock_time`
_SCALING, _PROMOTING, _BLOCKS = 1.0, 1.17, 1.5  # k-tiles for each tile; and two factors on the time of each
_BLOCK_STEP = 0.42  # a skinny tile's k-tile, which waits for the scales of its blocks
_ROWWISE_STEP = 0.3  # a k-tile of cuBLAS's with scales for each row, where it does not split K
_INT8_LIBRARY, _PROMOTING_LIBRARY, _TRITON_BLOCKS = 1.65, 1.15, 2.2  # over the time of `_scaled_mm` with short sums
_HIDDEN_INSTRUCTIONS = 3  # of the 4 that an SM can issue for each accumulator during one k-tile
SHORTEST_PASS = 1.9  # Inductor's norm of one row
_STALL = 1.2  # a million elements of an activation's backward: the most that two timed shapes exceeded the fit
_DEFERRED_MEAN = 12.0  # for the longer epilogues on both sides: what four encoders lost, a norm, against the fit


def is_fitted_to(target: Target) -> bool:
    return target.chip.is_measured and target.multiprocessors == MULTIPROCESSORS


def _kernel_terms(spec: GemmSpec, config: GemmConfig, rows: int) -> list[float]:
    """A launch, the last epilogue, megabytes, the most k-tiles of a block, and the load that lowers the clock."""
    row_tiles = math.ceil(rows / (TILE_M * config.cluster)) * config.cluster
    waves = row_tiles * sum(config.column_tiles(spec)) / MULTIPROCESSORS
    to_hide_epilogue = max(2 * _epilogue_bytes(spec), spec.epilogue.instructions / _HIDDEN_INSTRUCTIONS) / spec.products
    k_tiles = max(_k_tiles(spec), to_hide_epilogue) * config.tile_n / 256
    last_epilogue = config.output_n(spec) * _epilogue_bytes(spec) / 512
    load = [waves * k_tiles if config.tile_n == each.tile_n else 0.0 for each in CONFIGS]
    return [1.0, last_epilogue, _megabytes(spec, rows), math.ceil(waves) * k_tiles, *load]


def _k_tiles(spec: GemmSpec) -> float:
    """With the time for which scales keep the tensor cores waiting."""
    if not spec.quantization:
        return spec.k_tiles
    return spec.k_tiles * (_BLOCKS if spec.quantization.group else _PROMOTING if spec.promotes else 1) + _SCALING


def kernel_time(spec: GemmSpec, config: GemmConfig, rows: int, coefficients: Sequence[float] = _KERNEL) -> float:
    fitted = sum(a * b for a, b in zip(coefficients, _kernel_terms(spec, config, rows), strict=True))
    stall = _STALL * rows * spec.ns[0] / 1e6 if spec.computes_on_loads else 0.0
    return max(fitted, pass_time(_megabytes(spec, rows) * 1e6)) + stall + _DEFERRED_MEAN * spec.defers_mean


def library_time(rows: int, k: int, width: int, coefficients: Sequence[float] = _LIBRARY) -> float:
    launch, per_gigaflop, per_megabyte = coefficients
    arithmetic = per_gigaflop * 2e-9 * rows * k * width
    traffic = per_megabyte * 2e-6 * (rows * k + k * width + rows * width)
    return launch + (arithmetic**3 + traffic**3) ** (1 / 3)


def skinny_time(spec: GemmSpec, config: GemmConfig, rows: int, coefficients: Sequence[float] = _SKINNY) -> float:
    """Memory limits it, or with few blocks the rate at which one SM loads."""
    launch, per_row, per_megabyte, with_rows, ramp, per_kilobyte = coefficients
    megabytes = _weight_megabytes(spec, sum(spec.weight_ns))
    memory = megabytes * (per_megabyte + with_rows * rows / 64) + ramp * megabytes**0.5
    one_block = per_kilobyte * 1e-3 * _depth_bytes(spec) / config.cluster * (config.tile_n + rows)
    one_block = max(one_block, _block_time(spec, config))
    return launch + per_row * config.tile_m + (memory**3 + one_block**3) ** (1 / 3)


def stacked_time(spec: GemmSpec, config: GemmConfig, coefficients: Sequence[float] = _STACKED) -> float:
    """Its blocks all run at once, so it is the same for any rows."""
    launch, per_row, per_row_exchanged, per_megabyte, per_kilobyte = coefficients
    memory = per_megabyte * _weight_megabytes(spec, sum(spec.weight_ns))
    one_block = per_kilobyte * 1e-3 * _depth_bytes(spec) / config.cluster * (config.tile_n + config.tile_m)
    one_block = max(one_block, _block_time(spec, config))
    epilogue = (per_row + per_row_exchanged * (config.cluster > 1)) * config.tile_m * spec.products
    return launch + epilogue + (memory**3 + one_block**3) ** (1 / 3)


def skinny_library_time(rows: int, k: int, width: int, coefficients: Sequence[float] = _SKINNY_LIBRARY) -> float:
    return coefficients[0] + 2e-6 * k * width * (coefficients[1] + coefficients[2] * rows / 64)


def decoding_time(spec: GemmSpec, config: GemmConfig, rows: int, coefficients: Sequence[float] = _DECODING) -> float:
    """Memory limits it, or the work on each weight, which every row of tiles repeats."""
    launch, per_megabyte, per_million, with_rows, per_row = coefficients
    row_tiles = math.ceil(rows / config.tile_m)
    blocks = config.skinny_blocks(spec) * row_tiles
    with_idle = math.ceil(blocks / MULTIPROCESSORS) * MULTIPROCESSORS / blocks
    millions = 1e-6 * spec.k * sum(spec.weight_ns) * row_tiles * with_idle
    work = millions * (per_million + with_rows * config.tile_m / 64)
    memory = per_megabyte * _weight_megabytes(spec, sum(spec.weight_ns))
    return launch + per_row * config.tile_m * spec.products + (memory**3 + work**3) ** (1 / 3)


def dequantizing_time(spec: GemmSpec, width: int) -> float:
    return pass_time(1e6 * _weight_megabytes(spec, width) + 2 * spec.k * width)


def written_out_time(spec: GemmSpec, rows: int, width: int) -> float:
    return dequantizing_time(spec, width) + stock_time(spec.dequantized(), rows, width)


def stock_time(spec: GemmSpec, rows: int, width: int) -> float:
    """Of one product, with the passes that its quantization takes."""
    plain, quantization = skinny_library_time if rows <= SKINNY_ROWS[-1] else library_time, spec.quantization
    if not quantization:
        adapter = library_time(rows, spec.rank, width) + pass_time(2 * rows * width) if spec.rank else 0.0
        return plain(rows, spec.k, width) + adapter
    if quantization.is_int4 or quantization.is_int8pack:
        launch, per_million, with_rows = _INT4_LIBRARY if quantization.is_int4 else _INT8PACK_LIBRARY
        return launch + 1e-6 * spec.k * width * (per_million + with_rows * rows)
    if spec.decodes:
        return written_out_time(spec, rows, width)
    time = plain(rows, spec.k // 2, width)
    if not quantization.has_library:
        time *= _TRITON_BLOCKS if quantization.group else _INT8_LIBRARY
    elif quantization.promotes and rows > TILE_M:
        time *= _PROMOTING_LIBRARY
    if quantization.has_library and quantization.span == 1:
        time = max(time, _LIBRARY[0] + _ROWWISE_STEP * spec.k_tiles)
    return time + SHORTEST_PASS * spec.quantizes_rows


def _block_time(spec: GemmSpec, config: GemmConfig) -> float:
    """Of a skinny tile with scales for blocks."""
    waves = math.ceil(config.skinny_blocks(spec) / MULTIPROCESSORS)
    return (
        _BLOCK_STEP * waves * config.k_tiles_per_block(spec) if spec.quantization and spec.quantization.group else 0.0
    )


def _depth_bytes(spec: GemmSpec) -> float:
    """Of a column of its weights."""
    return spec.k * (spec.quantization.bits / 8 if spec.quantization else 2)


def _weight_megabytes(spec: GemmSpec, width: int) -> float:
    return 1e-6 * _depth_bytes(spec) * width


def pass_time(moved_bytes: float, coefficients: Sequence[float] = _PASS) -> float:
    return coefficients[0] + coefficients[1] * moved_bytes / 1e6


def _epilogue_bytes(spec: GemmSpec) -> int:
    """For each element of the output."""
    dtypes = [operand.dtype for operand in spec.loaded if operand.is_streamed]
    dtypes += [store.dtype for store in spec.epilogue.whole_stores]
    return sum(dtype_named(dtype).itemsize for dtype in dtypes) + spec.addend * spec.dtype.itemsize


def _megabytes(spec: GemmSpec, rows: int) -> float:
    inputs = _depth_bytes(spec) * (rows + sum(spec.ns) * spec.products)
    return (inputs + rows * sum(spec.ns) * _epilogue_bytes(spec)) / 1e6
