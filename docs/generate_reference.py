"""Generate docs/reference.md from the argument parser and the recipe schema. `make docs` runs this."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from riva_kit.cli import create_parser
from riva_kit.cli.arguments import KERNEL_OPTIONS, RECIPE_OPTIONS, SHARED_OPTIONS
from riva_kit.cli.kaggle import create_submit_parser
from riva_kit.models._config import ModelConfig
from riva_kit.models._registry import get_kind, list_kinds
from riva_kit.recipes.schema import Extra, Folds, Fusion, Kaggle, PseudoLabels

REFERENCE_PATH = Path(__file__).with_name("reference.md")
INTRODUCTION = "# Reference\n\n`make docs` generates this page. `riva COMMAND --help` also shows an example."
RECIPE_INTRODUCTION = (
    "## Recipe keys\n\nA [recipe](recipes.md) sets `extends` (`best` or `paper`) and `name`, and may repeat any table"
    " under `[sizes.SIZE]`. Defaults follow `=`; the built-in recipes override many."
)
# Each group includes the previous one.
OPTION_GROUPS = {"recipe options": RECIPE_OPTIONS, "kernel options": KERNEL_OPTIONS}
SECTIONS = {"fusion": Fusion, "folds": Folds, "kaggle": Kaggle, "extra.NAME": Extra, "pseudo_labels": PseudoLabels}
# The recipe loader consumes this key, so the schema lacks it.
ENABLED_FIELD = FieldInfo(default=True, description="Whether the recipe includes the model.")


def list_commands(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    """Return the leaf parsers under `parser`."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    children = [child for group in groups for child in group.choices.values()]
    return [command for child in children for command in list_commands(child)] or [parser]


def format_usage(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    values = [] if action.nargs == 0 else [f"{value}..." if action.nargs == "+" else str(value)]
    return " ".join([*(["/".join(action.option_strings)] if action.option_strings else []), *values])


def format_description(text: str) -> str:
    """Give help texts and field descriptions one style: a phrase without a leading "the" or a final period."""
    text = re.sub(r"^[A-Z](?=[a-z]*\b)", lambda initial: initial[0].lower(), text)
    return text.removeprefix("the ").removesuffix(".")


def format_argument(action: argparse.Action) -> str:
    return f"- `{format_usage(action)}`: {format_description(str(action.help).replace('%%', '%'))}"


def list_arguments(command: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in command._actions if action.dest != "help"]


def format_command(command: argparse.ArgumentParser, shared_lines: Mapping[str, str]) -> Iterator[str]:
    """Yield a command's blocks. `shared_lines` maps each line that is listed once to its flag."""
    arguments = list_arguments(command)
    positionals = [format_usage(action) for action in arguments if not action.option_strings]
    required_flags = [action.option_strings[-1] for action in arguments if action.option_strings and action.required]
    lines = [format_argument(action) for action in arguments]
    flags = [shared_lines[line] for line in lines if line in shared_lines]
    group = next((name for name in reversed(OPTION_GROUPS) if {*OPTION_GROUPS[name]} <= {*flags}), "")
    shared = [*([group] if group else []), *(f"`{flag}`" for flag in flags if flag not in OPTION_GROUPS.get(group, ()))]
    lists = {"Requires": [f"`{flag}`" for flag in required_flags], "Shared:": shared}
    sentences = [f"{label} {', '.join(items)}." for label, items in lists.items() if items]
    yield f"### `{' '.join([command.prog, *positionals])}`"
    yield " ".join([str(command.description), *sentences])
    yield "\n".join(line for line in lines if line not in shared_lines)


def format_commands() -> Iterator[str]:
    commands = [*list_commands(create_parser()), create_submit_parser()]
    options = [action for command in commands for action in list_arguments(command) if action.option_strings]
    line_counts = Counter(map(format_argument, options))
    shared_lines: dict[str, str] = {}
    # Of two options with one flag, only the one in SHARED_OPTIONS, or else the more frequent, is listed as shared.
    for action in sorted(options, key=lambda action: -line_counts[format_argument(action)]):
        flag, line = action.option_strings[-1], format_argument(action)
        is_canonical = action.help == SHARED_OPTIONS[flag]["help"] if flag in SHARED_OPTIONS else line_counts[line] > 1
        if is_canonical and flag != "--force" and flag not in shared_lines.values():
            shared_lines[line] = flag
    lines_by_flag = {flag: line for line, flag in shared_lines.items()}

    yield "## Shared options"
    titles = ["Recipe options:", "Kernel options are the recipe options and:", "Others:"]
    for title, flags in zip(titles, [*OPTION_GROUPS.values(), list(lines_by_flag)], strict=True):
        yield title
        yield "\n".join(lines_by_flag.pop(flag) for flag in flags if flag in lines_by_flag)
    yield "## Commands"
    for command in commands:
        yield from format_command(command, shared_lines)


def format_keys(fields: Mapping[str, FieldInfo]) -> list[str]:
    lines = []
    for key, field in fields.items():
        if not field.exclude:
            has_default = isinstance(field.default, bool | int | float | str) and field.default != ""
            usage = f"{key}={json.dumps(field.default)}" if has_default else key
            description = format_description(field.description or "")
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            if description and any(f"`{choice}`" not in description for choice in choices):
                description += f" (`{'|'.join(map(str, choices))}`)"
            lines.append(f"- `{usage}`: {description}")
    return lines


def format_recipe_keys() -> Iterator[str]:
    yield RECIPE_INTRODUCTION
    common_lines = format_keys(ModelConfig.model_fields | {"enabled": ENABLED_FIELD})
    groups = {"`[models.NAME]` and `[kinds.KIND]`": common_lines}
    lines_by_kind = {kind: format_keys(get_kind(kind).model_fields) for kind in list_kinds()}
    for line in dict.fromkeys(line for lines in lines_by_kind.values() for line in lines if line not in common_lines):
        kinds = [f"`{kind}`" for kind, lines in lines_by_kind.items() if line in lines]
        groups.setdefault(f"{'Kinds' if len(kinds) > 1 else 'Kind'} {' and '.join(kinds)}", []).append(line)
    groups |= {f"`[{name}]`": format_keys(section.model_fields) for name, section in SECTIONS.items()}
    for title, lines in groups.items():
        yield f"### {title}"
        yield "\n".join(lines)


def render_reference() -> str:
    return "\n\n".join(filter(None, [INTRODUCTION, *format_commands(), *format_recipe_keys()])) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
