"""`fused-norm explain`."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fused_norm.cli import hardware, terminal
from fused_norm.cli.errors import CommandError
from fused_norm.cli.quantization import CannotQuantize
from fused_norm.cli.workload import Workload
from fused_norm.page.document import render_page
from fused_norm.passes.findings import Findings
from fused_norm.report import Report

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.html)):
        _check_destination(path)
    workload, chip = Workload.from_arguments(arguments), hardware.chosen_chip(arguments)
    _check_apart(arguments.json, arguments.html, workload.config_files)
    findings = Findings(wants_figures=arguments.html is not None)
    try:
        report = workload.trace(chip, findings)
    except CannotQuantize as error:
        log.debug("the quantized model failed", exc_info=True)
        workload, findings = replace(workload, unquantized=True), Findings(wants_figures=findings.wants_figures)
        report = workload.trace(chip, findings)
        terminal.complain(f"warning: {error.problem}; this report is of the same architecture unquantized")
    if arguments.json:
        _write(arguments.json, _as_json(report, workload.describe_weights()) + "\n")
    if arguments.html:
        _write(arguments.html, render_page(workload.name, workload.describe(chip), findings.figures))
    workload.announce(chip)
    print(report.render(terminal.width()))


def _as_json(report: Report, weights: str | None) -> str:
    text = report.to_json()
    return json.dumps({"weights": weights} | json.loads(text), indent=2) if weights else text


def _check_destination(path: Path) -> None:
    """Before the trace, which takes a while."""
    try:
        if path.is_dir():
            raise CommandError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise CommandError(f"cannot write {path}: there is no folder {path.parent}")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _check_apart(report: Path | None, page: Path | None, inputs: Sequence[Path]) -> None:
    for flag, path in ("--json", report), ("--html", page):
        if path and any(_is_same_file(path, each) for each in inputs):
            raise CommandError(f"{flag} {path} would overwrite the model's config")
    if report and page and _is_same_file(report, page):
        raise CommandError(f"--json {report} and --html {page} are the same file")


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) and first.is_file()  # a terminal or a pipe can take both
    except OSError:  # it is not there yet
        return os.path.realpath(first) == os.path.realpath(second)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
