"""What the commands share: parser helpers, common options, and formatting options for a suggested command."""

import argparse
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
lazy import shutil

from riva_kit.messages import format_command

Arguments = argparse.Namespace
Command = Callable[[Arguments], str]  # It prints its result and returns the suggested next step.


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def parse_positive(text: str) -> float:
    if not 0 < (value := _parse_float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def parse_fraction(text: str) -> float:
    if not 0 < (value := _parse_float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a fraction above 0 and at most 1")
    return value


SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--recipe": {"help": "best (default), paper, or a TOML file"},
    "--set": {
        "action": "append",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "override a recipe key, such as centre.scale=0.8; repeatable",
    },
    "--size": {"choices": ["kaggle", "cpu", "demo"], "help": "the models' size (default: by the hardware)"},
    "--minutes": {"type": parse_positive, "help": "the time budget of all models together"},
    "--sipakmed": {"metavar": "SOURCE", "help": "SIPaKMeD's directory (on Kaggle, its dataset), or stand-in"},
    "--track": {"choices": ["a", "b"], "help": "a (default) classifies each cell; b only detects it"},
    "--competition": {"help": "track-a (default), track-b, preliminary, or any slug"},
    "--train-competition": {"metavar": "COMPETITION", "help": "the training data's source (default: --competition)"},
    "--test-folder": {"metavar": "NAME", "help": "the test images' directory, if the data has several"},
    "--images": {"type": Path, "metavar": "DIR", "help": "the images, or the download that contains them"},
    "--dataset": {
        "type": Path,
        "metavar": "PATH",
        "help": "a dataset.toml or its directory (default: the nearest to the inputs, or RIVA's)",
    },
    "--smoke": {"action": "store_true", "help": "train full-size models for four minutes, and forecast the real run"},
    "--docker-image": {"metavar": "IMAGE", "help": "the image that a smoke run printed (default: Kaggle's choice)"},
}
RECIPE_OPTIONS = ("--recipe", "--set", "--size", "--minutes", "--sipakmed")
KERNEL_OPTIONS = (*RECIPE_OPTIONS, "--track", "--competition", "--train-competition", "--test-folder", "--smoke")


class CommandParser(argparse.ArgumentParser):
    def set_command(self, command: Command, summary: str, example: str, is_resumable: bool = False) -> None:
        self.description, self.epilog = f"{summary[0].upper()}{summary[1:]}.", f"example:\n  {example}"
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.set_defaults(command=command, is_resumable=is_resumable)

    def add_shared_options(self, *flags: str) -> None:
        for flag in flags:
            self.add_argument(flag, **SHARED_OPTIONS[flag])

    def add_path(self, name: str, metavar: str, help: str, **options: Any) -> None:
        self.add_argument(name, type=Path, metavar=metavar, help=help, **options)

    def add_flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def add_policy_flags(self, with_force: bool = False) -> None:
        """Add the mutually exclusive flags that decide what happens to stored weights."""
        group = self.add_mutually_exclusive_group()
        group.add_argument("--keep", action="store_true", help="use stored weights although their code has changed")
        group.add_argument("--retrain", action="store_true", help="retrain models whose settings, data or code changed")
        if with_force:
            group.add_argument("--force", action="store_true", help="retrain the models of a finished run")


class CommandGroup:
    """The subcommands of one parser."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self.subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=CommandParser)

    def add_command(
        self, name: str, command: Command, summary: str, example: str, is_resumable: bool = False
    ) -> CommandParser:
        parser = self.subparsers.add_parser(name, help=summary)
        parser.set_command(command, summary, example, is_resumable)
        return parser

    def add_group(self, name: str, summary: str, epilog: str) -> CommandGroup:
        return CommandGroup(self.subparsers.add_parser(name, help=summary, description=summary, epilog=epilog))


def get_options(args: Arguments, *flags: str) -> dict[str, Any]:
    """Return the JSON value of each of `flags` that was given, by its argparse name."""
    values = {name: getattr(args, name, None) for name in (flag[2:].replace("-", "_") for flag in flags)}
    return {name: str(value) if isinstance(value, Path) else value for name, value in values.items() if value}


def format_options(options: Mapping[str, Any]) -> list[str]:
    """Return the command-line words for `options`, which are keyed by argparse name. Falsy values are omitted."""
    words = []
    for name, values in options.items():
        flag = f"--{name.replace('_', '-')}"
        for value in filter(None, values if isinstance(values, list) else [values]):
            text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
            words += [flag] if value is True else [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def format_submit_command(path: Path, options: Mapping[str, Any]) -> str:
    """Return the submit.py command for `path`. A wheel has the script inside the package, and a checkout beside it."""
    package_directory = Path(__file__).parents[1]
    script = package_directory / "project" / "submit.py"
    script = script if script.is_file() else package_directory.parent / "submit.py"
    script = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
    # Outside an activated environment, `python` is an interpreter that lacks riva_kit.
    is_on_path = Path(shutil.which("python") or "").parent == Path(sys.executable).parent
    return format_command("python" if is_on_path else sys.executable, script, path, *format_options(options))
