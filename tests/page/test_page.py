"""The page: its estimates, its text, and how a browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import add_rms, block_inputs, decoder, mlp_block, rand, rms, row_inputs, tokens, trace

import fused_norm
from fused_norm.dry_run import dry_run
from fused_norm.page import changes
from fused_norm.page.document import render_page
from fused_norm.page.figures import in_units
from fused_norm.passes.findings import Findings
from fused_norm.planning.row_fusion import RowFusion

MARKUP = "\"'></title></text></svg><img src=x onerror=document&period;title=1><script>alert(1)</script>"


def figures_of(fn, *args, dynamic=None, **settings):
    findings = Findings(wants_figures=True)
    with fused_norm.config.patch(settings):
        report = dry_run(fn, args, {}, findings, dynamic)
    assert sorted(map(repr, report.sites)) == sorted(repr(site) for each in findings.figures for site in each.sites)
    return findings.figures


def titles(launches):
    return [launch.title for launch in launches]


def test_a_chain_is_counted_from_its_tensors():
    rows, depth, width, hidden = 1024, 64, 128, 192
    (figure,) = figures_of(mlp_block, *block_inputs(rows), force=True)
    assert titles(figure.before) == ["GEMM", "reduction", "GEMM", "GEMM", "pointwise"]
    assert titles(figure.after) == ["fused GEMM", "fused GEMM"]
    first, projection = rows * depth + width * depth + rows * width, rows * width + hidden * width + rows * hidden
    elements = [first, 4 * rows * width + width, projection, projection, 3 * rows * hidden]
    assert [launch.moved for launch in figure.before] == [2 * count for count in elements]
    # The first product and both projections are neither written nor read, and y is read once. Partial sums are new.
    assert figure.bytes_saved == 2 * (3 * rows * width + 4 * rows * hidden) - 2 * 4 * rows
    assert figure.launches_saved == 3


def test_the_row_kernel_saves_nothing_over_inductors_one_kernel():
    def offset_weight(x, residual, weight):
        return add_rms(x @ x.T, residual, 1 + weight)

    (figure,) = figures_of(offset_weight, *row_inputs(64, 64), gemm_norm=False)
    assert (titles(figure.before), titles(figure.after)) == (["reduction"], ["row kernel"])
    assert figure.bytes_saved == 0


def test_a_dynamic_graph_is_drawn_on_the_route_of_its_first_call():
    (figure,) = figures_of(mlp_block, *block_inputs(300, depth=1024, width=2048, hidden=4096), dynamic=True)
    assert "next_gemm" in figure.sites[0].absorbed
    assert titles(figure.after) == ["GEMM", "row kernel", "GEMM", "GEMM", "row kernel"]
    assert (figure.launches_saved, figure.bytes_saved) == (0, 0)


def test_a_scale_for_the_whole_tensor_takes_two_launches():
    def quantized(x, weight):
        y = rms(x, weight).float()
        scale = y.abs().amax() / 448
        return (y / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    (figure,) = figures_of(quantized, rand(64, 256), rand(256), force=True)
    assert [launch.detail for launch in figure.after] == ["the tensor's maximum", "norm + quantize"]


def test_repeated_layers_share_a_card_and_so_do_sites_in_one_launch(qwen3_figures):
    page = render_page("", "", qwen3_figures)
    cards = [re.findall(r"<h2>(.*?)</h2> (?:<span[^>]*>&times;(\d))?", card) for card in page.split("<section>")[1:]]
    assert sorted(cards) == [
        [("layers.*.input_layernorm", "2")],
        [("layers.*.post_attention_layernorm", "3")],
        [("layers.*.self_attn.q_norm", "3"), ("layers.*.self_attn.k_norm", "3")],
        [("layers.0.input_layernorm", "")],
        [("norm", "")],
    ]
    assert "embedding + norm" in page and "<b>13 of 13</b> norms fused" in page


def test_an_embedding_reads_only_its_rows_of_the_table():
    (figure,) = figures_of(lambda ids, table, w: rms(F.embedding(ids, table), w), tokens(8), rand(5000, 64), rand(64))
    assert titles(figure.after) == ["row kernel"] and figure.bytes_saved == 0


def test_the_dump_has_the_page(tmp_path):
    trace(add_rms, *row_inputs(8, 64), dump_dir=tmp_path, add_norm=False, plain_norm=False)
    page = (tmp_path / "graph_0" / "report.html").read_text()
    assert all(text in page for text in ("Unchanged", "add_norm is off", "torch.rsqrt(wide.pow(2)", "estimates"))


def test_nothing_is_estimated_unless_a_page_is_wanted(monkeypatch):
    monkeypatch.setattr(changes.Changes, "__init__", lambda *args: pytest.fail("nobody asked for a page"))
    assert trace(add_rms, *row_inputs(8, 64)).site.fused
    assert fused_norm.explain(add_rms, *row_inputs(8, 64)).sites[0].fused


@pytest.mark.plants_a_bug
def test_a_bug_in_the_estimates_costs_only_the_drawings(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(changes, "estimate_launches", lambda *args: 1 / 0)
    assert trace(add_rms, *row_inputs(8, 64), dump_dir=tmp_path).site.fused
    page = (tmp_path / "graph_0" / "report.html").read_text()
    assert "add + norm" in page and "<svg" not in page and "undrawn" in caplog.text


@pytest.mark.plants_a_bug
def test_a_pass_that_was_undone_is_drawn_unchanged(monkeypatch):
    rewrite = RowFusion.rewrite
    monkeypatch.setattr(RowFusion, "rewrite", lambda self: rewrite(self) and 1 / 0)
    (figure,) = figures_of(add_rms, *row_inputs(8, 64))
    assert figure.before == figure.after and titles(figure.before) == ["reduction"]


def test_units():
    assert list(map(in_units, [0, 999, 999_999, 16_777_216, 2 * 10**15])) == ["0 B", "999 B", "1 MB", "16.8 MB", "2,000.00 TB"]  # fmt: skip


@pytest.fixture(scope="module")
def qwen3_figures():
    with torch.no_grad():
        return figures_of(decoder("qwen3", num_hidden_layers=3), tokens(2, 8))


@pytest.fixture
def page_full_of_markup(qwen3_figures, tmp_path):
    """With markup in each place that a name, a reason or a line of the user's can reach."""
    (source := tmp_path / '"><img src=x>.py').write_text(f"# {MARKUP}\n")
    last = qwen3_figures[-1]
    site = replace(last.sites[0], module=MARKUP, reason=MARKUP, source=f"{source}:1")
    launch = last.before[0]
    reads = tuple(replace(each, name=MARKUP) for each in launch.reads)
    before = (replace(launch, title="<img src=x>", detail=MARKUP, reads=reads),)
    return render_page(MARKUP, MARKUP, [*qwen3_figures, replace(last, sites=(site,), before=before)])


def test_names_are_escaped(page_full_of_markup):
    assert not re.search(r"<img|<script|https?:|url\(|href=", page_full_of_markup)
    assert f"<h2>{html.escape(MARKUP)}</h2>" in page_full_of_markup


def test_control_characters_stay_text(qwen3_figures):
    last, raw = qwen3_figures[-1], "\0\x1b\u202e"
    before = (replace(last.before[0], title=f"launch{raw}"),)
    figure = replace(last, sites=(replace(last.sites[0], module=f"module{raw}"),), before=before)
    page = render_page(f"title{raw}", "", [figure])
    assert all(rf"{place}\x00\x1b\u202e" in page for place in ("title", "module", "launch"))
    assert not set(raw) & set(page)


PROBE = """<script>
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const box = element => element.getBoundingClientRect();
const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
const apart = (a, b) => a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top;
const overlaps = svg => all("rect", svg).flatMap((a, i, rects) => rects.slice(0, i).filter(b => !apart(box(a), box(b))));
document.body.textContent = JSON.stringify({
  title: document.title,
  headings: all("h2").map(each => each.textContent),
  injected: all("img, script").length - 1,
  drawings: all("svg").filter(svg => box(svg).height > 50).length,
  fills: new Set(all(".kernel rect").map(rect => getComputedStyle(rect).fill)).size,
  spilt: all("text").filter(text => !inside(box(text), box(text.parentNode.querySelector("rect")))).map(each => each.textContent),
  clipped: all("rect").filter(rect => !inside(box(rect), box(rect.closest("svg")))).length,
  overlaps: all("svg").flatMap(overlaps).length,
  scrolls: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser(page_full_of_markup, tmp_path):
    # The page's policy would stop the probe, and hide any markup that got through.
    page, policies = re.subn(r'<meta http-equiv="Content-Security-Policy".*?>', "", page_full_of_markup)
    assert policies == 1
    (path := tmp_path / "page.html").write_text(page.replace("</body>", f"{PROBE}</body>"), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --window-size=700,900 --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert {MARKUP, "layers.*.self_attn.q_norm"} <= set(seen.pop("headings"))
    drawn = dict(title=f"fused-norm: {MARKUP}", drawings=page.count("<svg role"), fills=3)
    assert seen == drawn | dict(injected=0, spilt=[], clipped=0, overlaps=0, scrolls=False)
