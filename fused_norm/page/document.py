"""One HTML file that needs no network and no scripts. Every name from the user's model is escaped."""

import linecache
import os
from collections.abc import Hashable, Sequence
from html import escape
from importlib import resources

from fused_norm.page.diagram import draw
from fused_norm.page.figures import Figure, Launch, in_units
from fused_norm.printable import printable_lines
from fused_norm.report import Site, any_layer, count_fused, describe_outcome, has_obstacle

_KINDS = {"rms_norm": "RMSNorm", "layer_norm": "LayerNorm", "l2_norm": "L2 norm", "near_miss": "near miss"}
_LEGEND = {
    "library": "library call",
    "inductor": "Inductor's kernel",
    "ours": "fused-norm's kernel",
    "inner": "tensor passed through memory",
    "outer": "input or output",
}
_METHOD = (
    "Launches and bytes are estimates from the forward graph, not measurements. Each GEMM counts as one launch, and so "
    "does each connected group of reductions and pointwise ops between GEMMs. A launch reads its inputs and writes its "
    "outputs once; caches are ignored. Weights are counted but not drawn. Dynamic sizes are those of the first call."
)


def render_page(title: str, subtitle: str, figures: Sequence[Figure]) -> str:
    kinds: dict[Hashable, list[Figure]] = {}
    for figure in figures:
        kinds.setdefault(_likeness(figure), []).append(figure)
    by_saving = sorted(kinds.values(), key=lambda alike: -len(alike) * alike[0].bytes_saved)
    cards = "\n".join(map(_card, by_saving)) or '<p class="empty">There are no norms in this graph.</p>'
    legend = "".join(f'<li><i class="{style}"></i>{escape(text)}</li>' for style, text in _LEGEND.items())
    page = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fused-norm: {escape(title)}</title>
<style>
{resources.files("fused_norm.page").joinpath("style.css").read_text(encoding="utf-8")}</style>
</head>
<body>
<header>
<p class="product">fused-norm</p>
<h1>{escape(title)}</h1>
<p class="quiet">{escape(subtitle)}</p>
<ul class="totals">{_totals(figures)}</ul>
<p class="method quiet">{_METHOD}</p>
<ul class="legend quiet">{legend}</ul>
</header>
<main>
{cards}
</main>
</body>
</html>
"""
    return printable_lines(page)


def _likeness(figure: Figure) -> Hashable:
    """Equal for the same site in repeated layers."""
    sites = [(any_layer(site), site.kind, describe_outcome(site), site.source, site.reason) for site in figure.sites]
    sides = [tuple((launch.title, launch.moved) for launch in side) for side in (figure.before, figure.after)]
    return *sites, *sides


def _totals(figures: Sequence[Figure]) -> str:
    counts = count_fused([site for figure in figures for site in figure.sites])
    totals = [(count, f"{name} fused") for name, count in counts.items()]
    launches, moved = sum(each.launches_saved for each in figures), sum(each.bytes_saved for each in figures)
    totals.append((str(abs(launches)), f"{_launch_noun(launches)} {_saved(launches)}, estimated"))
    totals.append((in_units(abs(moved)), f"of memory traffic {_saved(moved)}, estimated"))
    return "".join(f"<li><b>{number}</b> {meaning}</li>" for number, meaning in totals)


def _card(alike: Sequence[Figure]) -> str:
    figure = alike[0]
    sites = "".join(_site(repeats) for repeats in zip(*(each.sites for each in alike), strict=True))
    if not any(site.fused or site.absorbed for site in figure.sites):
        return f'<section>{sites}<div class="panes">{_pane("Unchanged", figure.before)}</div></section>'
    panes = _pane("Stock Inductor", figure.before) + _pane("With fused-norm", figure.after)
    saving = _saving(figure.launches_saved, figure.bytes_saved)
    savings = f"<span>{saving}</span>"
    if not (figure.launches_saved or figure.bytes_saved):
        savings = '<span class="quiet">As many launches and bytes as stock</span>'
    elif len(alike) > 1:
        in_all = _saving(len(alike) * figure.launches_saved, len(alike) * figure.bytes_saved)
        savings = f"<span>Each: {saving}</span> <span>All {len(alike)}: {in_all}</span>"
    return f'<section>{sites}<div class="panes">{panes}</div><p class="saving">{savings}</p></section>'


def _site(repeats: Sequence[Site]) -> str:
    site = repeats[0]
    module = site.module if all(each.module == site.module for each in repeats) else any_layer(site)
    count = f'<span class="count">&times;{len(repeats)}</span>' if len(repeats) > 1 else ""
    state = "fused" if site.fused else "partly" if site.absorbed else "declined"
    outcome = "not fused" if state == "declined" else describe_outcome(site).replace("+", " + ")
    question = "What differs" if site.kind == "near_miss" else "Why no more" if site.fused else "Why unfused"
    reason = f'<p class="reason"><b>{question}</b> {escape(site.reason or "")}</p>' if has_obstacle(site) else ""
    return (
        f'<div class="site"><h2>{escape(module or "(top level)")}</h2> {count} '
        f'<span class="quiet">{escape(_KINDS.get(site.kind, site.kind))}</span> '
        f'<span class="outcome {state}">{escape(outcome)}</span>{_source(site.source)}{reason}</div>'
    )


def _source(source: str) -> str:
    path, _, number = source.rpartition(":")
    if not number.isdigit():
        return ""
    line = linecache.getline(path, int(number)).strip()
    place = f'<span class="quiet" title="{escape(source)}">{escape(os.path.basename(source))}</span>'
    return f'<p class="source">{place} <code>{escape(line)}</code></p>'


def _pane(heading: str, launches: Sequence[Launch]) -> str:
    if not launches:
        return ""
    total = f"{len(launches)} {_launch_noun(len(launches))}, {in_units(sum(launch.moved for launch in launches))}"
    description = f"{heading}: {'; '.join(f'{launch.title} ({launch.detail})' for launch in launches)}"
    caption = f'<figcaption><b>{heading}</b> <span class="quiet">{total}</span></figcaption>'
    return f"<figure>{caption}{draw(launches, description)}</figure>"


def _saving(launches: int, moved: int) -> str:
    launch_part = f"<b>{abs(launches)} {_launch_noun(launches)}</b> {_saved(launches)}"
    return f"{launch_part}, <b>{in_units(abs(moved))}</b> {_saved(moved)}"


def _saved(amount: int) -> str:
    return "added" if amount < 0 else "saved"


def _launch_noun(count: int) -> str:
    return "launch" if abs(count) == 1 else "launches"
