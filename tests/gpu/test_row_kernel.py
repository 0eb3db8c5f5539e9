"""The row kernel against float64, through its launcher. `make sanitize` runs this file under compute-sanitizer."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import pytest
import torch
from helpers import error, rand, start_python
from kernel_cases import HALF, SPECS, layer_spec, spec, written

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.rows.config import RowSpec, choose_config
from fused_norm.ops import row_reference
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.program.pointwise import COMPARISONS, POINTWISE
from fused_norm.program.recipe import dtype_named
from fused_norm.program.reference import evaluate

SCALARS = 0.9, 0.75, 1.0
TABLE_ROWS = 11
MARGIN = 64  # poisoned elements on each side of an output


def launcher(row, chip="sm_90"):
    return row_launcher(row, "sm_90", choose_config(row, CHIPS[chip]))


@dataclass
class Case:
    row: RowSpec
    inputs: list  # each a tensor and its strides
    rows: int
    period: int

    @classmethod
    def random(cls, row, rows, padding=0):
        period = next(each for each in (7, 3, 2, 1) if rows % each == 0)

        def make(operand):
            terms = [operand.terms] * bool(operand.terms)
            if operand.dtype == "int64":
                lowest = -TABLE_ROWS * any(each.wraps for each in row.program.operands)
                return [(index := torch.randint(lowest, TABLE_ROWS, (rows, *terms), device="cuda")), *index.stride()]
            groups, width = rows // period, operand.column_period or (row.width if operand.has_columns else 1)
            counts = {"none": [], "each": [rows], "grouped": [groups], "periodic": [period], "indexed": [TABLE_ROWS]}
            sizes = counts.get(operand.rows, [groups, period]) + terms
            room = rand(*(size + 1 for size in sizes), width + padding, dtype=dtype_named(operand.dtype), device="cuda")
            tensor = (room + 0.25)[tuple(map(slice, [*sizes, width]))]
            return [tensor, *tensor.stride()[:-1], *[TABLE_ROWS] * (operand.rows == "indexed")]

        return cls(row, list(map(make, row.program.operands)), rows, period)

    @property
    def x(self):
        return self.inputs[0][0]

    @property
    def scalars(self):
        return SCALARS[: self.row.program.scalar_count]

    def with_rows(self, part):
        """For a program whose operands have each row or none."""
        inputs = [[tensor[part] if strides else tensor, *strides] for tensor, *strides in self.inputs]
        return replace(self, inputs=inputs, rows=len(inputs[0][0]))

    def run(self, launch=None, check_margins=True):
        program = self.row.program
        sizes = (self.rows * (1 if program.is_statistic(step) else self.row.width) for step, _ in program.stores)
        buffers = [
            torch.full((size + 2 * MARGIN,), torch.nan, dtype=dtype_named(store.dtype), device="cuda")
            for size, store in zip(sizes, program.stores, strict=True)
        ]
        outputs = [buffer[MARGIN:-MARGIN] for buffer in buffers]
        (launch or launcher(self.row))(self.inputs, outputs, self.rows, self.period, self.scalars)
        for buffer in buffers if check_margins else ():
            assert buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all()
        return outputs

    def truth(self):
        row, program = self.row, self.row.program
        operands = row_reference.matrices(row, self.inputs, self.rows, self.period)
        values = evaluate(program, row.width, operands, self.scalars, torch.float64)
        return [values[step].expand(self.rows, -1).flatten() for step, _ in program.stores]

    def check(self, outputs):
        """Each element is within one rounding of float64's, up to fp32's noise."""
        for ours, exact in zip(outputs, self.truth(), strict=True):
            rounding = torch.finfo(ours.dtype).eps / 2
            torch.testing.assert_close(ours.double(), exact, rtol=rounding + 2e-6, atol=6e-6, equal_nan=True)


def equal(ours, theirs):
    return all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("name", SPECS)
def test_against_float64(name):
    row = SPECS[name]
    for rows, padding in [(1, 0), (6, 8), (2**19 // max(row.width, 256) + 1, 0)]:
        case = Case.random(row, rows, padding)
        outputs = case.run()
        case.check(outputs)
        assert equal(outputs, case.run())
    emulated = case.run(row_launcher(row, None))
    assert error(outputs[0], emulated[0].double()) < torch.finfo(outputs[0].dtype).eps / 20 + 3e-7


@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_120"])
@pytest.mark.parametrize(
    "row", [layer_spec(5120), spec(12289, HALF), spec(16384), spec(24576)], ids=lambda row: row.width
)
def test_other_chips_configs_on_this_one(row, chip):
    case = Case.random(row, 70)
    case.check(case.run(launcher(row, chip)))


@pytest.mark.parametrize("name", ["part of a warp", "ragged warps", "cluster of 2"])
def test_a_rows_bits_do_not_depend_on_its_batch(name):
    batch = Case.random(SPECS[name], 70)
    alone = batch.with_rows(slice(37, 38))
    assert torch.equal(batch.run()[0].view(70, -1)[37], alone.run()[0])


@pytest.mark.parametrize("row", [spec(128, HALF), SPECS["several rows and warps"], layer_spec(5120, HALF)], ids=str)
def test_special_values_stay_in_their_rows(row):
    case = Case.random(row, 9)
    case.x[1, 5], case.x[3, -1], case.x[5], case.x[7] = torch.nan, torch.inf, 0, 1000 * case.x[7]
    outputs = case.run()
    for ours, exact in zip(outputs, case.truth(), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=torch.finfo(case.x.dtype).eps, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(("offset", "padding"), [(1, 8), (0, 1)])
@pytest.mark.parametrize("name", ["cluster of 2", "gate before, in groups", "modulated", "embedding"])
def test_misalignment_that_shows_only_at_launch(name, offset, padding):
    case, width = Case.random(SPECS[name], 6), SPECS[name].width
    for number, (source, *strides) in enumerate(case.inputs):
        if source.is_floating_point():
            moved = source.new_empty(*source.shape[:-1], width + padding)[..., offset : offset + width].copy_(source)
            inputs = [*case.inputs]
            inputs[number] = [moved, *moved.stride()[:-1], *strides[moved.ndim - 1 :]]
            assert equal(replace(case, inputs=inputs).run(), case.run())


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_against_their_reference(seed):
    random = Random(seed)
    kinds = [
        "each",
        *random.choices(["each", "none", "grouped", "periodic", "split", "indexed", "each.", "none."], k=4),
    ]

    def formula(b, eps, *values):
        values = list(values)
        for _ in range(2):
            for op in random.choices(list(POINTWISE), k=4):
                x, y = values[-1], b.step("add", b.step("abs", random.choice(values)), eps)  # in every op's domain
                step = b.step(op, *(y, x, y)[-POINTWISE[op].arity :])
                continuous = b.step("mul", step, b.step("sub", x, y)) if op in COMPARISONS else step
                values.append(b.step("add", x, continuous))
            values.append(b.norm(b.step("add", b.step("tanh", values[-1]), values[0]), eps, random.random() < 0.5))
        return values[-1], values[-6]

    row = written(random.choice([24, 200, 1023, 2048, 9000]), formula, " ".join(kinds), torch.float32)
    case = Case.random(row, 42, padding=8)
    for ours, expected in zip(case.run(), case.run(row_launcher(row, None)), strict=True):
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("index", [TABLE_ROWS, -1])
def test_an_index_out_of_bounds_fails_the_launch(index):
    process = start_python(f"""
        import sys, torch
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_row_kernel import SPECS, Case
        case = Case.random(SPECS["embedding"], 6)
        case.inputs[0][0][3] = {index}
        case.run()
    """)
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode and "CUDA error" in stderr and "index is out of bounds" in stdout


def test_no_rows():
    assert Case.random(SPECS["whole block"], 0).run()[0].numel() == 0


def test_the_current_stream():
    case, side = Case.random(SPECS["whole block"], 4), torch.cuda.Stream()
    launch, fresh = launcher(case.row), torch.randn_like(case.x)
    case.run(launch)
    torch.cuda.synchronize()

    def behind_slow_work(*args):
        torch.cuda._sleep(100_000_000)
        case.x.copy_(fresh)
        launch(*args)

    with torch.cuda.stream(side):
        outputs = case.run(behind_slow_work)
    torch.cuda.synchronize()
    case.check(outputs)


@pytest.mark.parametrize("width", [1000, 9000])
def test_the_first_launch_may_be_in_a_cuda_graph(width):
    case, graph = Case.random(spec(width), 4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = case.run(check_margins=False)
    case.x.normal_()
    graph.replay()
    case.check(outputs)


@pytest.mark.parametrize("name", ["whole block", "cluster of 8"])
def test_dependent_launches_see_the_last_ones_writes_in_a_graph_too(name):
    row, rows = SPECS[name], 3
    launch, start = launcher(row), Case.random(row, rows)

    def chain(between):
        buffers = torch.full((21, 2, rows, row.width), torch.nan, dtype=start.x.dtype, device="cuda")
        buffers[0, 0], buffers[0, 1] = start.x, start.inputs[1][0]
        for (x, residual), (y, h) in itertools.pairwise(buffers):
            launch([(x, row.width), (residual, row.width), (x[-1],)], (y, h), rows, 1, start.scalars)
            between()
        return buffers

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    graph.replay()
    assert torch.equal(replayed, expected)
    assert torch.equal(chain(lambda: None), expected)


@pytest.mark.parametrize("width", [128, 8192])
def test_more_than_two_billion_elements(width):
    row, rows = spec(width, residual=None, h=None), 2**32 // width + 3
    x = torch.empty(rows, width, dtype=torch.bfloat16, device="cuda").normal_()
    case = Case(row, [[x, width], [rand(width, device="cuda")]], rows, 1)
    y = case.run()[0].view(rows, width)
    for part in (slice(0, 3), slice(rows // 2 - 3, rows // 2 + 3), slice(rows - 6, rows)):
        case.with_rows(part).check([y[part].flatten()])
    del x, y, case
    torch.cuda.empty_cache()
