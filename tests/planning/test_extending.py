"""The examples in docs/contributing/extending.md, run as they are printed."""

from helpers import ROOT, checked, examples_in, rms, row_inputs, trace
from quantizers import after_add_norm, assert_kept, quant_inputs

from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.building import first_build_problem
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.program import pointwise, recipe

PAGE = "docs/contributing/extending.md"
ROW, FORMAT = examples_in(PAGE)


def defined_in(source, name):
    exec(source, namespace := {})
    return namespace[name]


def site_of_format(source):
    int4, inputs = defined_in(source, "int4"), quant_inputs(8, 256)

    def quantize(y, _):
        return int4(y)

    run = trace(after_add_norm(quantize), *inputs)
    assert_kept(run.output, quantize, inputs[-1])
    return run.site


def test_a_pointwise_op_needs_only_its_row(monkeypatch):
    def block(x, residual, weight):
        return rms(x.sinh() + residual, weight)

    inputs = row_inputs(8, 64)
    assert not trace(block, *inputs).site.fused
    monkeypatch.setitem(pointwise.POINTWISE, *eval(ROW, vars(pointwise)).popitem())
    run = checked(block, *inputs)
    (node,) = run.graphs[0].find_nodes(op="call_function", target=rows)
    assert run.site.absorbed == {"add"}
    assert first_build_problem(from_nodes(RowsCall, node.args, node.kwargs).kernels(CHIPS["sm_90"])) is None


def test_the_format_needs_no_code():
    assert site_of_format(FORMAT).absorbed == {"add", "quant"}


def test_a_new_step_is_named_in_the_report_and_fuses_once_listed(monkeypatch, request):
    source = FORMAT.replace("ceil", "trunc")
    assert f'"{site_of_format(source).reason}"' in (ROOT / PAGE).read_text(encoding="utf-8").replace("\n", " ")

    monkeypatch.setitem(recipe.OPERATIONS, "trunc", recipe.FLOATS)
    recipe.missing_operation.cache_clear()
    request.addfinalizer(recipe.missing_operation.cache_clear)
    assert site_of_format(source).absorbed == {"add", "quant"}
