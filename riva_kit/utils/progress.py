"""Progress bars, on stderr."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _LineProgressBar(tqdm):
    """Prints a new line for each update, for a stderr that is not a terminal, such as a kernel's log."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            print(self, file=sys.stderr, flush=True)
        return False


def create_progress_bar(
    description: str, total: float | None = None, items: Iterable[Any] | None = None, **options: Any
) -> tqdm:
    """Return a tqdm bar, which iterates over `items` if given. `options` go to tqdm; `unit` defaults to "field"."""
    bar_class, interval = (tqdm, 0.2) if sys.stderr.isatty() else (_LineProgressBar, 30)
    options = {"unit": "field", "mininterval": interval, "miniters": 0, "delay": interval} | options
    return bar_class(items, description, total, leave=False, **options)


def create_percent_bar(description: str) -> tqdm:
    """Return a bar from 0 to 100 without a rate, for work that has a time budget."""
    return create_progress_bar(description, 100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}")
