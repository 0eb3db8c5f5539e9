import ast
import graphlib
from collections import defaultdict

import pytest
from helpers import ROOT

MODULES = {
    path.relative_to(ROOT).with_suffix("").parts[: -1 if path.stem == "__init__" else None]: path
    for path in (ROOT / "fused_norm").rglob("*.py")
}


def imported_at_the_top(path):
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.Import):
            yield from (tuple(each.name.split(".")) for each in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            source = tuple(statement.module.split("."))
            yield from (inner if (inner := (*source, each.name)) in MODULES else source for each in statement.names)


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_imports_form_no_circle(depth):
    needs = defaultdict(set)
    for module, path in MODULES.items():
        needs[module[:depth]] |= {each[:depth] for each in imported_at_the_top(path) if each in MODULES}
    order = list(graphlib.TopologicalSorter({name: others - {name} for name, others in needs.items()}).static_order())
    assert order.index(("fused_norm", "report")) < order.index(("fused_norm", "backend"))
