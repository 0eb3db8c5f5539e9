"""Parses the command line, and turns a failure into one line and an exit status."""

import argparse
import importlib.metadata
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from fused_norm.cli import bench, doctor, explain, precompile, terminal, tune
from fused_norm.cli.errors import CommandError

log = logging.getLogger(__name__)

COMMANDS = {"explain": explain, "bench": bench, "tune": tune, "precompile": precompile, "doctor": doctor}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a new flag would break an abbreviation

    def error(self, message: str) -> NoReturn:
        terminal.complain(f"{message}; see `{self.prog} --help`")
        self.exit(2)


@terminal.relaying()
def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except CommandError as error:
        log.debug("the command failed", exc_info=True)
        terminal.complain(str(error))
        return 1
    except KeyboardInterrupt:
        terminal.complain("interrupted")
        return 130
    except BrokenPipeError:  # as after `| head`; Python would flush once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fused-norm", description="A torch.compile backend that fuses norms into CuTe DSL kernels.")
    version = next((each.version for each in importlib.metadata.distributions(name="fused-norm")), "(not installed)")
    parser.add_argument("--version", action="version", version=f"fused-norm {version}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    return parser
