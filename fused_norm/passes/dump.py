"""Writes a graph before and after our pass, their diff, its report and its page."""

import difflib
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from torch.fx import Graph

from fused_norm import compat, config
from fused_norm.page.document import render_page
from fused_norm.page.figures import Figure
from fused_norm.report import Report

log = logging.getLogger(__name__)


def wants_files() -> bool:
    return bool(config.dump_dir) or compat.inductor_config.trace.enabled


def wants_graphs() -> bool:
    return wants_files() or compat.is_tracing_to_file()


def render(graph: Graph) -> str:
    return graph.python_code("self", verbose=True, include_stride=True, include_device=True).src.strip() + "\n"


def dump(before: str, after: str, report: Report, figures: Sequence[Figure]) -> None:
    diff = "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), "before.py", "after.py"))
    graphs = {"before.py": before, "after.py": after, "changes.diff": diff}
    for name, text in graphs.items():
        compat.trace_artifact(f"fused_norm_{Path(name).stem}", "string", text.__str__)
    dump_dir, debug_dir = config.dump_dir and os.path.expanduser(config.dump_dir), compat.debug_dir()
    for parent in filter(None, (dump_dir, debug_dir and debug_dir / "fused_norm")):
        try:
            folder = _next_folder(Path(parent))
            page = render_page(folder.name, "A forward graph of torch.compile", figures)
            for name, text in (graphs | {"report.json": report.to_json(), "report.html": page}).items():
                (folder / name).write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            log.warning("cannot write the graph dump: %s", error)


def _next_folder(parent: Path) -> Path:
    """Creating the folder claims it, so processes that share `parent` overwrite nothing."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        folder = parent / f"graph_{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError("unreachable")
