"""`UserError`, logging to stderr, and the formatting of values in messages."""

import hashlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

MESSAGE_DIRECTORY_VARIABLE = "RIVA_SHOWN_MESSAGES"  # names a directory with one empty file per logged message


class UserError(Exception):
    """An error that the user can fix. The message gives the cause and the fix on one line."""


@contextmanager
def deduplicate_messages() -> Iterator[None]:
    """Enable `log_once`'s deduplication, also in child processes that inherit MESSAGE_DIRECTORY_VARIABLE."""
    with tempfile.TemporaryDirectory(prefix="riva-messages-") as directory:
        os.environ[MESSAGE_DIRECTORY_VARIABLE] = directory
        try:
            yield
        finally:
            del os.environ[MESSAGE_DIRECTORY_VARIABLE]


def is_deduplicating_messages() -> bool:
    return MESSAGE_DIRECTORY_VARIABLE in os.environ


def is_duplicate_message(message: str) -> bool:
    """Record `message`, and return whether it was already recorded. Always False outside `deduplicate_messages`."""
    if is_deduplicating_messages():
        file_name = hashlib.sha256(message.encode(errors="replace")).hexdigest()
        try:
            Path(os.environ[MESSAGE_DIRECTORY_VARIABLE], file_name).touch(exist_ok=False)
        except FileExistsError:
            return True
    return False


def log_info(message: str) -> None:
    """Write `message` to stderr."""
    if "tqdm" in sys.modules:  # tqdm redraws any active progress bar below the line.
        sys.modules["tqdm"].tqdm.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr)


def log_once(message: str) -> None:
    """Write `message` to stderr, unless it was already written inside the enclosing `deduplicate_messages` block."""
    if not is_duplicate_message(message):
        log_info(message)


def log_note(message: str) -> None:
    """Write a warning that does not stop the command, as `note: MESSAGE`, through `log_once`."""
    log_once(f"note: {message}")


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Return `a, b, c and 9 more`."""
    names = [str(item) for item in items]
    return ", ".join(names[:max_items]) + (f" and {len(names) - max_items} more" if len(names) > max_items else "")


def format_count(amount: float, noun: str) -> str:
    """Return `1 minute`, `2.5 minutes` or `13006 rows`."""
    number = f"{amount:.0f}" if amount >= 100 else f"{amount:.3g}"
    return f"{number} {noun}{'' if number == '1' else 's'}"


def format_command(*arguments: str | os.PathLike[str]) -> str:
    """Return a command line with each argument quoted for a POSIX shell."""
    return shlex.join(map(str, arguments))


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Return a text table in which each column is as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
