"""`fused-norm explain`."""

import argparse
import os
from collections.abc import Sequence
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
    parser.add_argument("--json", type=_path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", type=_path, metavar="FILE", help="also write a page that draws each kind of site")


def run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.html)):
        _check_destination(path)
    workload, chip = Workload.from_arguments(arguments), flags.chosen_chip(arguments)
    _check_apart(arguments.json, arguments.html, workload.config_files)
    findings = Findings(wants_figures=arguments.html is not None)
    report = workload.trace(chip, findings)
    if arguments.json:
        _write(arguments.json, report.to_json() + "\n")
    if arguments.html:
        _write(arguments.html, render_page(workload.name, workload.describe(chip), findings.figures))
    workload.announce(chip)
    print(report)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the tilde in `--json=~/report.json`


def _check_destination(path: Path) -> None:
    """Before the trace, which takes a while."""
    try:
        if path.is_dir():
            raise CommandError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise CommandError(f"cannot write {path}: there is no folder {path.parent}")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _check_apart(json: Path | None, html: Path | None, inputs: Sequence[Path]) -> None:
    for flag, path in ("--json", json), ("--html", html):
        if path and any(_is_same_file(path, each) for each in inputs):
            raise CommandError(f"{flag} {path} would overwrite the model's config")
    if json and html and _is_same_file(json, html):
        raise CommandError(f"--json {json} and --html {html} are the same file")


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
