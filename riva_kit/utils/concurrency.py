"""Mapping a function over items in a thread pool."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from riva_kit.utils.progress import create_progress_bar

MAX_DEFAULT_THREADS = 8


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], description: str, thread_count: int | None = None
) -> list[R]:
    """Return `function(item)` for each item, in order, and show a progress bar labelled `description`.

    `thread_count` defaults to the CPU count. Threads suit image decoding and hashing, which release the GIL.
    """
    item_list = list(items)
    pool = ThreadPoolExecutor(thread_count or min(os.cpu_count() or 1, MAX_DEFAULT_THREADS))
    try:
        return list(create_progress_bar(description, len(item_list), pool.map(function, item_list)))
    finally:
        pool.shutdown(cancel_futures=True)  # An exception or Ctrl-C cancels the pending items.
