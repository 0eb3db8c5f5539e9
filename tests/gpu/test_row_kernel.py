"""The row kernel against float64, through its launcher. `make sanitize` runs this file under compute-sanitizer."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import error, rand
from kernel_cases import HALF, SPECS, layer_spec, spec

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.row_config import RowSpec, choose_config
from fused_norm.ops.row_launcher import ACTIVATIONS, kernel_launcher, run_reference

EPS, SCALE, OFFSET = 0.9, 0.75, 1.0
MARGIN = 64  # poisoned elements on each side of an output


def launcher(row):
    return kernel_launcher(row, CHIPS["sm_90"], choose_config(row, CHIPS["sm_90"]))


@dataclass
class Case:
    row: RowSpec
    x: torch.Tensor
    residual: torch.Tensor | None
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    branch_weight: torch.Tensor | None = None

    @classmethod
    def random(cls, row, rows, padding=0):
        def make(dtype, count, padding=0):
            width = row.width * row.groups
            return dtype and (rand(count, width + padding, dtype=dtype, device="cuda") + 0.25)[:, :width]

        return cls(
            row,
            make(row.x, rows, padding),
            make(row.residual, rows, 2 * padding),
            make(row.weight, 1),
            make(row.bias, 1),
            make(row.branch and row.branch.weight, 1),
        )

    def run(self, launch=None, check_margins=True):
        row, rows = self.row, len(self.x) * self.row.groups
        saves = row.save_rstd, row.save_mean, row.branch and row.branch.save_rstd
        statistics = [(torch.float32 if saved else None, 1) for saved in saves]
        buffers = [
            dtype and torch.full((rows * width + 2 * MARGIN,), torch.nan, dtype=dtype, device="cuda")
            for dtype, width in [(row.y, row.width), (row.h, row.width), *statistics]
        ]
        outputs = [None if buffer is None else buffer[MARGIN:-MARGIN] for buffer in buffers]
        strides = self.x.stride(0), 0 if self.residual is None else self.residual.stride(0)
        inputs, branch = (self.x, self.residual, self.weight, self.bias), (self.branch_weight, outputs[4], 0.3, 0.5)
        (launch or launcher(row))(*inputs, *outputs[:4], rows, *strides, EPS, SCALE, OFFSET, branch)
        for buffer in buffers:
            if buffer is not None and check_margins:
                assert buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all()
        return outputs

    def truth(self):
        row = self.row

        def read(tensor, absent=None):
            return absent if tensor is None else tensor.double().unflatten(-1, (row.groups, -1))

        def joined(values):
            residual = read(self.residual)
            return values * ACTIVATIONS[row.gate](residual) if row.gate else SCALE * values + residual

        h = read(self.x)
        branch_rstd = (h.square().mean(-1, keepdim=True) + 0.3) ** -0.5
        h = h * branch_rstd * (read(self.branch_weight, 0.5) + 0.5) if row.branch else h
        h = joined(h) if row.residual and not row.residual_is_late else h
        gamma = read(self.weight, 1 - OFFSET) + OFFSET
        normed, gamma = (h * gamma, 1) if row.weight_is_early else (h, gamma)
        mean = normed.mean(-1, keepdim=True) if row.centered else h.new_zeros(())
        moment = (normed - mean).square().mean(-1, keepdim=True)
        rstd = (moment.clamp(min=EPS) if row.eps_is_floor else moment + EPS) ** -0.5
        y = (normed - mean) * rstd * gamma + read(self.bias, 0)
        return joined(y) if row.residual_is_late else y, h, rstd, mean, branch_rstd

    def check(self, outputs):
        """Each element is within one rounding of float64's, up to fp32's noise."""
        for ours, exact in zip(outputs, self.truth(), strict=True):
            if ours is not None:
                rounding = torch.finfo(ours.dtype).eps / 2
                torch.testing.assert_close(
                    ours.double(), exact.flatten(), rtol=rounding + 2e-6, atol=4e-6, equal_nan=True
                )


def equal(ours, theirs):
    return all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("name", SPECS)
def test_against_float64(name):
    row = SPECS[name]
    for rows, padding in [(1, 0), (3, 8), (2**19 // max(row.width, 256) + 1, 0)]:
        case = Case.random(row, rows, padding)
        outputs = case.run()
        case.check(outputs)
        assert equal(outputs, case.run())
    emulated = case.run(lambda *args: run_reference(row, *args))
    assert error(outputs[0], emulated[0].double()) < torch.finfo(row.y).eps / 20 + 3e-7


@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_120"])
@pytest.mark.parametrize(
    "row", [layer_spec(5120), spec(12289, HALF), spec(16384), spec(24576)], ids=lambda row: row.width
)
def test_other_chips_configs_on_this_one(row, chip):
    case = Case.random(row, 70)
    case.check(case.run(kernel_launcher(row, CHIPS["sm_90"], choose_config(row, CHIPS[chip]))))


@pytest.mark.parametrize("name", ["part of a warp", "ragged warps", "cluster of 2"])
def test_a_rows_bits_do_not_depend_on_its_batch(name):
    batch = Case.random(SPECS[name], 70)
    alone = replace(batch, x=batch.x[37:38], residual=batch.residual[37:38])
    assert torch.equal(batch.run()[0].view(70, -1)[37], alone.run()[0])


@pytest.mark.parametrize("row", [spec(128, HALF), SPECS["several rows and warps"], layer_spec(5120, HALF)], ids=str)
def test_special_values_stay_in_their_rows(row):
    case = Case.random(row, 9)
    case.x[1, 5], case.x[3, -1], case.x[5], case.x[7] = torch.nan, torch.inf, 0, 1000 * case.x[7]
    outputs = case.run()
    for ours, exact in zip(outputs, case.truth(), strict=True):
        if ours is not None:
            torch.testing.assert_close(
                ours.double(), exact.flatten(), rtol=torch.finfo(row.y).eps, atol=1e-3, equal_nan=True
            )


@pytest.mark.parametrize("operand", ["x", "residual", "weight", "bias", "stride"])
def test_misalignment_that_shows_only_at_launch(operand):
    case = Case.random(layer_spec(256), 5)
    name = "x" if operand == "stride" else operand
    source = getattr(case, name)
    room = source.new_empty(len(source), 257 if operand == "stride" else 264)
    moved = (room[:, :256] if operand == "stride" else room[:, 1:257]).copy_(source)
    assert equal(replace(case, **{name: moved}).run(), case.run())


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
        buffers = torch.full((21, 2, rows, row.width), torch.nan, dtype=row.y, device="cuda")
        buffers[0, 0], buffers[0, 1] = start.x, start.residual
        for (x, residual), (y, h) in itertools.pairwise(buffers):
            launch(x, residual, x[-1], None, y, h, None, None, rows, row.width, row.width, EPS, SCALE, 0.0)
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
    x = torch.empty(rows, width, dtype=row.x, device="cuda").normal_()
    case = replace(Case.random(row, 1), x=x)
    y = case.run()[0].view(rows, width)
    for part in (slice(0, 3), slice(rows // 2 - 3, rows // 2 + 3), slice(rows - 6, rows)):
        replace(case, x=x[part]).check([y[part].flatten(), *[None] * 4])
    del x, y, case
    torch.cuda.empty_cache()
