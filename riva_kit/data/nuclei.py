"""The type for detections, and neighbour search. Boxes have one size, so a detection is a point with class scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Nuclei:
    xy: np.ndarray  # (N, 2), in the image's pixels
    scores: np.ndarray  # (N, classes): the probability that a cell is there and has that class

    def __len__(self) -> int:
        return len(self.xy)

    def __getitem__(self, selection: np.ndarray) -> "Nuclei":
        return Nuclei(self.xy[selection], self.scores[selection])

    @property
    def presence(self) -> np.ndarray:
        """(N,): the probability of a cell of any class."""
        return self.scores.sum(1).clip(max=1)

    @staticmethod
    def concatenate(parts: Sequence["Nuclei"]) -> "Nuclei":
        """Concatenate one or more sets of nuclei."""
        xy, scores = [part.xy for part in parts], [part.scores for part in parts]
        return Nuclei(np.vstack(xy, dtype=float), np.vstack(scores, dtype=float))


GRID_SIZE = 2**18  # buckets per axis. Points beyond the grid go into its outermost buckets.
# Takes the indices of a group's seed and of the unassigned points near it, including the seed. Returns the members.
MemberSelector = Callable[[int, np.ndarray], np.ndarray]


def find_close_pairs(xy: np.ndarray, radius: float, partition: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The indices (P,) and (P,) of each pair of `xy` (N, 2) within `radius`, once, with the lower index first.

    Points with different values in `partition` (N,) never pair. This uses a grid and not SciPy's KDTree because
    importing SciPy would add 0.15 to 0.25 s to `riva fuse`, which otherwise does not load it.
    """
    xy = xy.astype(float)
    column, row = np.floor(xy / (radius * 1.0001) + GRID_SIZE / 2).clip(1, GRID_SIZE - 2).astype(int).T
    buckets = (partition * GRID_SIZE + row) * GRID_SIZE + column
    order = np.argsort(buckets)
    buckets, (x, y), indices = buckets[order], xy[order].T.copy(), np.arange(len(xy))
    # The candidates of a point: later points of its bucket, the next bucket, and the three buckets of the next row.
    starts = np.concatenate([indices + 1, buckets.searchsorted(buckets + GRID_SIZE - 1)])
    lengths = (
        np.concatenate([buckets.searchsorted(buckets + 2), buckets.searchsorted(buckets + GRID_SIZE + 2)]) - starts
    )
    first = np.tile(indices, 2).repeat(lengths)
    second = np.arange(len(first)) + (starts - lengths.cumsum() + lengths).repeat(lengths)
    is_close = (x[first] - x[second]) ** 2 + (y[first] - y[second]) ** 2 <= radius**2
    first, second = order[first[is_close]], order[second[is_close]]
    return np.minimum(first, second), np.maximum(first, second)


def group_greedily(
    xy: np.ndarray, strength: np.ndarray, radius: float, select_members: MemberSelector | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Repeatedly group the strongest unassigned point with the unassigned points within `radius` of it.

    Yields each group's seed and members, as indices into `xy` (N, 2). `strength` is (N,).
    """
    first, second = find_close_pairs(xy, radius)
    indices = np.arange(len(xy))
    pairs = np.sort(np.concatenate([first, second, indices]) * len(xy) + np.concatenate([second, first, indices]))
    neighbours, starts = pairs % len(xy), pairs.searchsorted(np.arange(len(xy) + 1) * len(xy)).tolist()
    is_unassigned = np.ones(len(xy), bool)
    for seed in np.argsort(-strength, kind="stable").tolist():
        if is_unassigned[seed]:
            candidates = neighbours[starts[seed] : starts[seed + 1]]
            candidates = candidates[is_unassigned[candidates]]
            members = select_members(seed, candidates) if select_members else candidates
            is_unassigned[members] = is_unassigned[seed] = False
            yield seed, members
