"""What happened to each norm."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

from fused_norm.printable import printable
from fused_norm.reasons import code_in
from fused_norm.records import TEXT, Schema, read_records

FORMAT_VERSION = 1
_PARTS = (
    "gemm",
    "add",
    "norm",
    "rope",
    "cache",
    "attention",
    "next_gemm",
    "activation",
    "quant",
    "loss",
    "backward",
)  # in their usual order
_NO_NORMS = {
    "activation": "quantized activations",
    "gemm": "GEMMs with no norm",
    "attention": "attentions",
    "loss": "losses",
}
_NO_GRAPH = (
    "fused-norm: no graph was compiled",
    "A graph is compiled at its first call, which must lie inside `record()` and use our backend.",
    "`torch.compile(model).generate(...)` runs the uncompiled model. In its place, call",
    "`model.generate(..., custom_generate=fused_norm.generate)`.",
)

_SITE: Schema = {
    "kind": TEXT,
    "fused": ("true or false", lambda value: isinstance(value, bool)),
    "absorbed": ("a list of texts", lambda value: isinstance(value, list) and all(type(each) is str for each in value)),
    "reason": ("text or null", lambda value: isinstance(value, str | None)),
    "module": TEXT,
    "source": TEXT,
}


@dataclass(kw_only=True)
class Site:
    """One norm, quantized activation, activated or quantized GEMM, attention of a few tokens, or loss, in a graph."""

    # "rms_norm", "layer_norm", "l2_norm", "statistic", "activation", "gemm", "attention", "loss" or "near_miss"
    kind: str
    fused: bool
    absorbed: set[str]  # what else our kernels took over, even if the norm itself is not fused
    reason: str | None  # why it was not fused, or why no more was absorbed
    module: str  # as in `named_modules()`; empty outside any submodule
    source: str  # "file:line"

    @property
    def code(self) -> str | None:
        """Of its reason. Unlike the wording, it stays the same from release to release."""
        return code_in(self.reason)


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)
    _awaits_a_graph: bool = field(default=False, init=False, repr=False, compare=False)

    def to_json(self) -> str:
        sites = [asdict(site) | {"absorbed": sorted(site.absorbed)} for site in self.sites]
        return json.dumps({"format_version": FORMAT_VERSION, "sites": sites}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Raises `ValueError`, with the cause, for anything but a report."""
        try:
            sites = read_records(text.encode() if isinstance(text, str) else text, FORMAT_VERSION, "sites", _SITE)
        except ValueError as error:
            raise ValueError(f"cannot read the report: {error}") from error
        for site in sites:
            site["absorbed"] = set(site["absorbed"])
        return cls([Site(**site) for site in sites])

    def __str__(self) -> str:
        if not self.sites and self._awaits_a_graph:
            return "\n".join(_NO_GRAPH)
        if not self.sites:
            return "fused-norm: no norms in the graphs that were compiled"
        groups: dict[tuple[str, ...], Counter[str]] = {}
        for site in self.sites:
            key = any_layer(site), site.kind, describe_outcome(site), os.path.basename(site.source), site.reason or ""
            groups.setdefault(tuple(map(printable, key)), Counter())[printable(site.module)] += 1
        rows = [("count", "module", "kind", "fused", "source", "reason")]
        for (pattern, *rest), modules in groups.items():
            module = pattern if len(modules) > 1 else next(iter(modules))
            rows.append((str(modules.total()), module or "-", *rest))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        totals = " and ".join(f"{count} {name}" for name, count in count_fused(self.sites).items())
        return "\n".join([f"fused-norm: {totals} fused", *lines])


def count_fused(sites: Sequence[Site]) -> dict[str, str]:
    """Such as "3 of 4": for the norms, and for each other kind of site that there is."""
    groups: dict[str, list[Site]] = {"norms": []}
    for site in sites:
        if site.kind != "near_miss":
            groups.setdefault(_NO_NORMS.get(site.kind, "norms"), []).append(site)
    return {name: f"{sum(site.fused for site in each)} of {len(each)}" for name, each in groups.items()}


def any_layer(site: Site) -> str:
    """Its module, with `*` for each index."""
    return re.sub(r"\b\d+\b", "*", site.module)


def describe_outcome(site: Site) -> str:
    parts = site.absorbed | {"norm"} if site.fused and site.kind not in _NO_NORMS else site.absorbed
    joined = "+".join([*(part for part in _PARTS if part in parts), *sorted(parts.difference(_PARTS))])
    return joined if site.fused else f"only {joined}" if parts else "no"


_recording: dict[int, Report] = {}


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collects a site for each norm in the forward graphs compiled inside the block, from Inductor's cache or not."""
    report = Report()
    report._awaits_a_graph = True
    _recording[id(report)] = report
    try:
        yield report
    finally:
        del _recording[id(report)]


def publish(sites: Iterable[Site]) -> None:
    """Once for each graph, even one that has no site."""
    sites = list(sites)
    for report in list(_recording.values()):
        report.sites.extend(sites)
        report._awaits_a_graph = False
