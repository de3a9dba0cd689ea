"""`riva score`: one or two prediction files against an annotation file."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from riva_kit.data.agreement import Label, align_image_names, require_annotations
from riva_kit.data.boxes import CELL_COLUMNS, IMAGE
from riva_kit.data.dataset import Dataset
from riva_kit.data.tables import parse_cells, read_columns, read_predictions
from riva_kit.data.tracks import resolve_track
from riva_kit.evaluation.bootstrap import (
    ScoreDifference,
    bootstrap_map,
    compute_interval,
    compute_paired_difference,
    get_resampling_unit,
)
from riva_kit.evaluation.metric import Score, compute_coco_score, require_comparable, select_truth
from riva_kit.messages import UserError


@dataclass(frozen=True)
class Comparison:
    """The paired comparison of a prediction file with a baseline file."""

    map50_95: float  # of the baseline
    difference: float  # the scored file's mAP50-95 minus the baseline's
    interval: list[float]  # the 95% interval of `difference`
    fraction_better: float  # of the resamples, in which the scored file is better


@dataclass(frozen=True, repr=False)
class ScoreResult(Score):
    """The COCO score of a prediction file: `map50_95`, `map50`, and in `per_class` the AP50-95 by class name.

    If they were requested, `interval` is the 95% bootstrap interval of `map50_95`, `interval_over` its resampling unit
    ("slides" or "fields"), and `against` the comparison with a baseline. `str(result)` is the output of `riva score`.
    """

    interval: list[float] | None = None
    interval_over: str | None = None
    against: Comparison | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `riva score --json` prints."""
        record = {key: value for key, value in asdict(self).items() if value is not None}
        if self.against:
            record["against"]["share_better"] = record["against"].pop("fraction_better")
        return record

    def __repr__(self) -> str:
        return format_score(self)


def format_score(result: ScoreResult) -> str:
    lines = [f"mAP50-95  {result.map50_95:.4f}", f"mAP50     {result.map50:.4f}"]
    lines += [f"  {name:<7} {ap:.4f}" for name, ap in result.per_class.items()]
    if result.interval:
        lines.append(f"95% interval over {result.interval_over}: {result.interval[0]:.4f} to {result.interval[1]:.4f}")
        lines.append("A class that is absent from a resample is excluded from that resample's mean.")
    if baseline := result.against:
        difference = ScoreDifference(baseline.difference, baseline.interval, baseline.fraction_better)
        lines.append(f"Against the other file ({baseline.map50_95:.4f}): {difference}")
    return "\n".join(lines)


def read_truth(path: Path, dataset: Dataset) -> pd.DataFrame:
    """Read an annotation file. Raises a UserError if it contains predictions."""
    table = read_columns(path, CELL_COLUMNS)
    require_annotations(path, table)
    return parse_cells(path, table, dataset)


def read_comparable_predictions(path: Path, truth_path: Path, truth: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Read a prediction file, with the image names of `truth`. Raises a UserError if images or units differ."""
    boxes = align_image_names(path, read_predictions(path, dataset), truth[IMAGE].unique())
    require_comparable(path, boxes, truth_path, truth)
    return boxes


def score_files(
    predictions_path: Path,
    truth_path: Path,
    dataset: Dataset,
    track: str | None = None,
    with_interval: bool = False,
    against: Path | None = None,
    excluded_fields: Collection[str] = (),
) -> ScoreResult:
    """Score a prediction file, and compare it with the baseline file `against`, which implies `with_interval`.

    If `track` is None, it is detected from the classes in the files. `excluded_fields`, spelled as in the truth, are
    not scored.
    """
    truth = read_truth(truth_path, dataset)
    paths = [path for path in (predictions_path, against) if path]
    tables = [read_comparable_predictions(path, truth_path, truth, dataset) for path in paths]
    if excluded_fields:
        truth, *tables = (table[~table[IMAGE].isin(excluded_fields)] for table in (truth, *tables))
        if truth.empty:
            raise UserError("No annotated field is left to score. Predict fields of a slide that the run has not seen.")
    tables_by_path: dict[Label, pd.DataFrame] = dict(zip(paths, tables, strict=True))
    truth = select_truth(truth, tables_by_path)
    track = resolve_track(track, tables_by_path, dataset)
    truth, *tables = map(track.convert_boxes, (truth, *tables))
    class_names = track.convert_dataset(dataset).names
    result = ScoreResult(**asdict(compute_coco_score(tables[0], truth, class_names)))
    if with_interval or against:
        samples = bootstrap_map(dataset, truth, *tables)
        unit = get_resampling_unit(dataset, truth)
        result = replace(result, interval=compute_interval(samples[0]), interval_over=unit)
    if against:
        baseline_map = compute_coco_score(tables[1], truth, class_names).map50_95
        gain = compute_paired_difference(result.map50_95 - baseline_map, *samples)
        result = replace(result, against=Comparison(baseline_map, gain.value, gain.interval, gain.fraction_better))
    return result
