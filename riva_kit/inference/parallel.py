"""Predicting several images concurrently.

This scales better than torch's intra-op threads, and overlaps one image's decoding and fusion with another's network.
"""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import torch

from riva_kit.data.images import read_image, read_image_size
from riva_kit.utils.concurrency import map_in_threads

MAX_CONCURRENT_IMAGES = 4
MAX_CONCURRENT_PIXELS = 32_000_000  # bounds memory; larger images run sequentially


def map_in_parallel[K, T](
    function: Callable[[K], T], items: Collection[K], max_pixels: int, description: str
) -> list[T]:
    """Return `function(item)` for each item, in order. Each call processes an image of at most `max_pixels`."""
    core_count = torch.get_num_threads()
    candidates = range(1, min(MAX_CONCURRENT_IMAGES, len(items), MAX_CONCURRENT_PIXELS // max_pixels) + 1)
    thread_count = max(candidates, key=lambda count: (-(core_count % count), count), default=1)  # fewest idle cores
    torch.set_num_threads(core_count // thread_count)
    try:
        return map_in_threads(function, items, description, thread_count)
    finally:
        torch.set_num_threads(core_count)


def predict_in_parallel[K, T](
    function: Callable[[K, np.ndarray], T], images: dict[K, Path], description: str
) -> list[T]:
    """Return `function(key, rgb_array)` for each of `images`, in order."""
    max_pixels = max((width * height for width, height in map(read_image_size, images.values())), default=1)
    return map_in_parallel(lambda key: function(key, read_image(images[key])), images, max_pixels, description)
