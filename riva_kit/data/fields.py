"""A set of labelled fields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from riva_kit.data.boxes import IMAGE
from riva_kit.data.dataset import Dataset
from riva_kit.messages import UserError, format_list


@dataclass(frozen=True)
class Fields:
    """Image paths by field name, and the box table of their cells."""

    images: dict[str, Path]
    cells: pd.DataFrame

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[tuple[str, Path, pd.DataFrame]]:
        """Yield the name, path and cells of each field, including fields without cells."""
        rows = self.cells.groupby(IMAGE).indices
        for name, path in self.images.items():
            yield name, path, self.cells.iloc[rows.get(name, [])]

    def __add__(self, other: "Fields") -> "Fields":
        return Fields(self.images | other.images, pd.concat([self.cells, other.cells], ignore_index=True))

    def select(self, names: Iterable[str]) -> "Fields":
        """The fields with these `names`, in that order."""
        images = {name: self.images[name] for name in names}
        return Fields(images, self.cells[self.cells[IMAGE].isin(images)])

    def exclude(self, other: "Fields") -> "Fields":
        """The fields whose names are not in `other`."""
        return self.select(name for name in self.images if name not in other.images)

    @property
    def median_box_size(self) -> tuple[float, float]:
        return float(self.cells["width"].median()), float(self.cells["height"].median())


def split_by_slide(fields: Fields, fold_count: int, dataset: Dataset) -> list[Fields]:
    """Partition `fields` into `fold_count` folds with balanced classes, without dividing a slide.

    The greedy rule is implemented here so that kernels with different library versions get the same folds.
    """
    slides = pd.Series({name: dataset.get_slide(name) for name in fields.images})
    counts = pd.crosstab(fields.cells[IMAGE].map(slides).to_numpy(), fields.cells["class"].to_numpy())
    if len(counts) < fold_count:
        fix = f"Set the recipe's folds.parts to {len(counts)}" if len(counts) > 1 else "Label the cells of another one"
        raise UserError(
            f"{fold_count} folds need {fold_count} slides with cells, but the fields have {len(counts)}"
            f" ({format_list(counts.index)}). {fix}, or set slide_pattern in dataset.toml."
        )
    counts = counts.reindex(sorted({*slides}), fill_value=0).assign(fields=slides.value_counts())
    fractions = counts / counts.sum()
    fold_fractions = pd.DataFrame(0.0, index=range(fold_count), columns=fractions.columns)
    fold_by_slide = {}
    for slide in (fractions**2).sum(axis=1).sort_values(ascending=False, kind="stable").index:
        fold_by_slide[slide] = int((fold_fractions @ fractions.loc[slide]).round(12).argmin())
        fold_fractions.loc[fold_by_slide[slide]] += fractions.loc[slide]
    # The fold whose largest class fraction is smallest comes first: holding it out removes the least training data.
    order = fold_fractions.max(axis=1).round(12).sort_values(kind="stable").index
    return [fields.select(slides.index[slides.map(fold_by_slide) == fold]) for fold in order]
