"""The command line: arguments in, API calls out. Imports are lazy, so that `--help` and light commands start fast."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence

from riva_kit import __version__
from riva_kit.cli import data, files, kaggle, runs
from riva_kit.cli.arguments import CommandGroup
from riva_kit.messages import UserError, log_info
lazy from riva_kit.utils.process import configure_process

EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141  # a shell's exit statuses for SIGINT and SIGPIPE


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "riva",
        description="Detect and classify cells for the RIVA challenge.",
        epilog="Start with `riva dry-run`, which needs no data. `riva COMMAND --help` shows an example.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = CommandGroup(parser)
    for module in (runs, data, files, kaggle):
        module.add_commands(commands)
    return parser


def _run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> None:
    args = parser.parse_args(argv)
    configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale cannot encode every class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Libraries create many long-lived objects, and scanning them for cycles is much of a short command's time.
    gc.set_threshold(50_000)
    try:
        try:
            next_step = args.command(args)
        finally:
            sys.stdout.flush()
        log_info(f"Next: {next_step}")
    except BrokenPipeError:  # The consumer, such as `head`, has closed the pipe.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(EXIT_BROKEN_PIPE)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        log_info("Interrupted. Run the same command to resume." if args.is_resumable else "Interrupted.")
        sys.exit(EXIT_INTERRUPTED)


def main(argv: Sequence[str] | None = None) -> None:
    _run_command(create_parser(), argv)


def submit_main(argv: Sequence[str] | None = None) -> None:
    _run_command(kaggle.create_submit_parser(), argv)
