"""Converting the arguments of the Python API, which no command-line parser has checked."""

import math
import os
from numbers import Real
from pathlib import Path

from riva_kit.messages import UserError


def parse_path(name: str, value: object) -> Path:
    """Return the argument `name` as a path. A leading ~ is expanded, as a shell does for the commands."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} has the type {type(value).__name__}. Give a path, as a str or a Path.")
    path = value if isinstance(value, Path) else Path(value)
    return Path(os.path.expanduser(path)) if str(path).startswith("~") else path  # noqa: PTH111 (never raises)


def parse_optional_path(name: str, value: object) -> Path | None:
    return None if value is None else parse_path(name, value)


def parse_positive(name: str, value: object, maximum: float = math.inf) -> float | None:
    """Return the optional argument `name` as a built-in float, which unlike a numpy scalar can be stored as JSON."""
    if value is None:
        return None
    if not (isinstance(value, Real) and 0 < float(value) <= maximum and math.isfinite(value)):
        limit = f" of at most {maximum:g}" if math.isfinite(maximum) else ""
        raise UserError(f"{name} is {value!r}. Give a positive number{limit}.")
    return float(value)
