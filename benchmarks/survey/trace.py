"""The two ways in which the survey traces a model. Each returns its sites, and what went wrong."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

import fused_norm
from benchmarks.survey.groups import ROWS, Group
from benchmarks.survey.zeros import SkipProducts, copy_with, untouched_zeros
from fused_norm import compat
from fused_norm.dry_run import run_passes_only
from fused_norm.report import any_layer


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def explained(group: Group, model: nn.Module) -> dict[str, Any]:
    with _outcome() as outcome, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome["sites"] = _as_json(fused_norm.explain(model, **group.inputs(model, ROWS, "meta")).sites)
        if stops := [str(each.message) for each in caught if "the report stops" in str(each.message)]:
            outcome["stopped"] = stops[0]
    return outcome


def on_zeros(group: Group, model: nn.Module, with_our_pass: bool = True) -> dict[str, Any]:
    """Goes on where `explain` needs values. A graph's sites count each time that it runs, as layers may share one."""
    patches = {"fused_norm": with_our_pass, "fx_graph_cache": False}

    def backend(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        stand_in = GraphModule(gm, copy.deepcopy(gm.graph))
        with fused_norm.record() as report:
            compat.compile_fx(gm, example_inputs, inner_compile=run_passes_only, config_patches=patches)

        def run(*args: Any) -> Any:
            outcome["sites"] += _as_json(report.sites)
            report.sites = [replace(site, module=any_layer(site)) for site in report.sites]  # whichever runs it next
            return stand_in.forward(*args)

        return run

    torch._dynamo.reset()
    with _outcome() as outcome, fused_norm.config.patch(emulate="sm_90"):
        model = copy_with(model, untouched_zeros)
        with SkipProducts():
            torch.compile(model, backend=backend)(**group.inputs(model, group.ROWS_ON_ZEROS, "cpu"))
    return outcome


@contextlib.contextmanager
def _outcome() -> Iterator[dict[str, Any]]:
    outcome: dict[str, Any] = {"sites": [], "bugs": []}

    class Bugs(logging.Handler):
        """The pass recovers from its own exceptions, so only its log shows them."""

        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and record.exc_info[1]:
                outcome["bugs"].append(describe(record.exc_info[1]))

    logging.getLogger("fused_norm").addHandler(handler := Bugs())
    try:
        yield outcome
    except Exception as error:
        outcome["error"] = describe(error)
    finally:
        logging.getLogger("fused_norm").removeHandler(handler)


def _as_json(sites: list[fused_norm.Site]) -> list[dict[str, Any]]:
    return [vars(site) | {"absorbed": sorted(site.absorbed), "source": Path(site.source).name} for site in sites]
