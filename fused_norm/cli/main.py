"""Runs a command, and turns a failure into one line and an exit status."""

import logging
import os
import sys
from collections.abc import Sequence

from fused_norm.cli import bench, doctor, explain, precompile, terminal, tune
from fused_norm.cli.errors import CommandError
from fused_norm.cli.parser import UsageError, parse

log = logging.getLogger(__name__)

COMMANDS = {"explain": explain, "bench": bench, "tune": tune, "precompile": precompile, "doctor": doctor}


@terminal.relaying()
def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(argv)
        COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except UsageError as error:
        terminal.complain(str(error))
        return 2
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
