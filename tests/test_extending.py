"""The examples in docs/extending.md, run as they are printed."""

import re

from helpers import ROOT, checked, rms, row_inputs, trace
from quantizers import after_add_norm, assert_kept, quant_inputs

from fused_norm.kernels import recipe
from fused_norm.passes import fusion

PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
RULE, FORMAT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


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


def test_the_rule_needs_only_to_be_listed(monkeypatch):
    def block(x, residual, weight):
        return residual - rms(x, weight)

    inputs = row_inputs(8, 64)
    assert not trace(block, *inputs).site.absorbed
    monkeypatch.setattr(fusion, "RULES", (defined_in(RULE, "NormSub"), *fusion.RULES))
    assert checked(block, *inputs).site.absorbed == {"add"}


def test_the_format_needs_no_code():
    assert site_of_format(FORMAT).absorbed == {"add", "quant"}


def test_a_new_step_is_named_in_the_report_and_fuses_once_listed(monkeypatch, request):
    source = FORMAT.replace("ceil", "trunc")
    assert f'"{site_of_format(source).reason}"' in PAGE.replace("\n", " ")

    monkeypatch.setitem(recipe.OPERATIONS, "trunc", recipe.FLOATS)
    recipe.missing_operation.cache_clear()
    request.addfinalizer(recipe.missing_operation.cache_clear)
    assert site_of_format(source).absorbed == {"add", "quant"}
