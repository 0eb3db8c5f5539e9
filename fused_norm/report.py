"""What happened to each norm."""

import contextlib
import json
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

from fused_norm.printable import printable
from fused_norm.reasons import Cause, code_in
from fused_norm.records import TEXT, Schema, read_records

FORMAT_VERSION = 1
USUAL_WIDTH = 80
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
    "Only the first call of a model with our backend compiles, so record that one.",
    "`torch.compile(model).generate(...)` runs the uncompiled model. Instead, call",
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
        return self.render()

    def render(self, width: int = USUAL_WIDTH) -> str:
        """In lines of at most `width` characters. Nothing else, such as the terminal, changes the text."""
        if not self.sites:
            lines = _NO_GRAPH if self._awaits_a_graph else ["fused-norm: no norms in the graphs that were compiled"]
            return "\n".join(_wrap(line, width) for line in lines)
        groups: dict[tuple[str | None, ...], list[Site]] = {}
        for site in self.sites:
            key = any_layer(site), site.kind, describe_outcome(site), os.path.basename(site.source), site.reason
            groups.setdefault(key, []).append(site)
        digits = len(str(max(map(len, groups.values()))))
        totals = " and ".join(f"{count} {name}" for name, count in count_fused(self.sites).items())
        lines = [_wrap(f"fused-norm: {totals} fused", width)]
        for sites in groups.values():
            count = f"{len(sites):>{digits}} x "
            lines.append(_wrap(_describe_place(sites), width, count))
            lines += (_wrap(line, width, " " * len(count)) for line in _describe_fate(sites[0]))
        return "\n".join(lines)


def _describe_place(alike: Sequence[Site]) -> str:
    site = alike[0]
    module = any_layer(site) if any(each.module != site.module for each in alike) else site.module
    details = ", ".join(filter(None, [site.kind, os.path.basename(site.source)]))
    return f"{module} ({details})" if module else details


def _describe_fate(site: Site) -> list[str]:
    """The reason of a fused site is about its neighbours, so it gets a line and a label of its own."""
    if not site.fused and not site.absorbed:
        return [f"not fused: {site.reason}" if site.reason else "not fused"]
    outcome = describe_outcome(site) or site.kind
    verdict, label = ("fused", "why no more") if site.fused else ("partly fused", "why not the rest")
    return [f"{verdict}: {outcome}", *([f"{label}: {site.reason}"] if has_obstacle(site) else [])]


def has_obstacle(site: Site) -> bool:
    """A norm that had nothing more to take has a reason too, but showing it would read like a decline."""
    return bool(site.reason) and site.code != Cause.NOTHING_TO_ADD.value


def _wrap(text: str, width: int, margin: str = "") -> str:
    hanging = " " * (len(margin) + 2)
    width = max(width, len(hanging) + 1)
    # A reason's code has hyphens, and must stay whole to be searched for.
    return textwrap.fill(
        printable(text), width, initial_indent=margin, subsequent_indent=hanging, break_on_hyphens=False
    )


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
