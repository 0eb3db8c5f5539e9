"""Pairs the norms that ran with the sites that were reported, and adds up the survey."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

from benchmarks.survey.groups import GROUP_NAMES

Result = dict[str, Any]
NORM_KINDS = "rms_norm", "layer_norm", "l2_norm", "statistic"


def found(ran: dict[str, int], trace: Result) -> list[Result]:
    """The sites that stand for a norm that ran, one each, so that a site too many cannot hide a miss.

    A site's path may start below the model, and has `*` for the index where layers share a graph.
    """
    unpaired, paired = [name.partition(":")[0] for name in Counter(ran).elements()], []
    for site in sorted(trace.get("sites", []), key=lambda site: -len(site["module"])):
        paths = [path for path in unpaired if not site["module"] or fnmatchcase(f".{path}", f"*.{site['module']}")]
        if site["kind"] in NORM_KINDS and paths:
            unpaired.remove(min(paths, key=len))
            paired.append(site)
    return paired


def best_trace(result: Result) -> list[Result]:
    return max((found(result["ran"], result.get(way, {})) for way in ("explained", "on_zeros")), key=len)


def summary(results: Iterable[Result]) -> str:
    """The figures of each group and of all, and then the families to look at."""
    results = sorted(results, key=lambda result: (GROUP_NAMES.index(result["group"]), result["family"]))
    groups = {name: list(members) for name, members in groupby(results, key=lambda result: result["group"])}
    sections = [_figures(name, members) for name, members in groups.items()]
    if len(groups) > 1:
        sections.append(_figures("all", results))
    notes = (f"  {result['group']}/{result['family']}: {note}" for result in results for note in _notes(result))
    return "\n\n".join([*sections, "\n".join(["== To look at", *notes])])


def _figures(title: str, results: list[Result]) -> str:
    counted = [result for result in results if "ran" in result]
    ran = sum(sum(result["ran"].values()) for result in counted)
    sites = [site for result in counted for site in best_trace(result)]
    totals = {
        "found": len(sites),
        "found by explain alone": sum(len(found(result["ran"], result.get("explained", {}))) for result in counted),
        "fused": sum(site["fused"] for site in sites),
        "left, but the GEMMs after it fuse": sum(bool(site["absorbed"]) and not site["fused"] for site in sites),
    }
    parts = Counter(part for site in sites if site["fused"] for part in site["absorbed"])
    reasons = Counter(_without_details(site["reason"]) for site in sites if not site["fused"])
    return "\n".join(
        [
            f"== {title}: {len(counted)} of {len(results)} families run, with {ran} norms",
            *(f"{count:6}  {name} ({count / max(ran, 1):.1%})" for name, count in totals.items()),
            "\nFused norms that absorb",
            *(f"{count:6}  {part}" for part, count in parts.most_common()),
            "\nFound and not fused",
            *(f"{count:6}  {reason}" for reason, count in reasons.most_common()),
            f"\nFamilies that run no norm: {sum(not result['ran'] for result in counted)}",
            f"Families in which no norm fuses: {sum(map(_fuses_nothing, counted))}",
        ]
    )


def _fuses_nothing(result: Result) -> bool:
    return bool(result["ran"]) and not any(site["fused"] for site in best_trace(result))


def _without_details(reason: str) -> str:
    return re.sub(r"\b\d+\b", "N", reason.partition(";")[0])


def _notes(result: Result) -> Iterator[str]:
    if "error" in result:
        yield f"failed at the stage '{result['stage']}': {result['error']}"
    if "ran" in result and (missed := sum(result["ran"].values()) - len(best_trace(result))):
        yield f"{missed} of {sum(result['ran'].values())} norms not found"
    if "ran" in result and _fuses_nothing(result):
        yield "no norm fuses"
    for way in ("explained", "on_zeros", "stock_on_zeros"):
        trace = result.get(way, {})
        yield from (f"{way}: {trace[key]}" for key in ("stopped", "error") if key in trace)
        yield from (f"{way}: a bug in fused-norm: {bug}" for bug in trace.get("bugs", []))
    if "stock_on_zeros" in result and "error" not in result["stock_on_zeros"]:
        yield "a crash that stock does not have"
