"""`fused-norm explain`."""

import argparse
from pathlib import Path

from fused_norm.cli import flags
from fused_norm.cli.errors import CommandError
from fused_norm.cli.workload import Workload
from fused_norm.page.document import render_page
from fused_norm.passes.findings import Findings

SUMMARY = "show which norms would fuse and why the others would not; needs no GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workload(parser)
    flags.add_chip(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page that draws each kind of site")


def run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.html)):
        _check_destination(path)
    workload, chip = Workload.from_arguments(arguments), flags.chosen_chip(arguments)
    findings = Findings(wants_figures=arguments.html is not None)
    report = workload.trace(chip, findings)
    if arguments.json:
        _write(arguments.json, report.to_json() + "\n")
    if arguments.html:
        _write(arguments.html, render_page(workload.name, workload.describe(chip), findings.figures))
    workload.announce(chip)
    print(report)


def _check_destination(path: Path) -> None:
    """Before the trace, which takes a while."""
    try:
        if path.is_dir():
            raise CommandError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise CommandError(f"cannot write {path}: there is no folder {path.parent}")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
