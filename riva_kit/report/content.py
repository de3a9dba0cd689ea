"""The content of a report, independent of HTML: the cell table, and the galleries, slides and CSV derived from it."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.boxes import IMAGE, XYWH
from riva_kit.data.dataset import Dataset
from riva_kit.data.text import escape_spreadsheet_text
from riva_kit.evaluation.metric import Score, compute_coco_score
from riva_kit.evaluation.nuclei import NONE, get_abnormal_class_ids
from riva_kit.evaluation.thresholds import PredictedFields, ScreeningMetrics, Thresholds, fit_thresholds
from riva_kit.report.analysis import ErrorAnalysis, analyse_errors
from riva_kit.report.images import Field
from riva_kit.report.models import ModelResults

PAGE_SIZES = {"cells": 100, "slides": 15, "cellsPerSlide": 10}  # the items that a gallery shows per "more" click
CROP_SIZE_FACTOR = 1.6  # in box widths; enough to include the cytoplasm around a nucleus
MIN_CROP_SIZE, MAX_CROP_SIZE = 32, 512  # in pixels
SUSPICIOUS_CELLS_PER_ROUND = 40


@dataclass(frozen=True)
class NucleiCsv:
    header: str
    lines: dict[int, str]  # by cell index

    @property
    def text(self) -> str:
        return self.header + "".join(self.lines.values())


def _format_csv_line(values: Iterable[object]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(values)  # With its default terminator, the writer quotes both "\r" and "\n".
    return buffer.getvalue().removesuffix("\r\n") + "\n"


def _build_nuclei_csv(cells: pd.DataFrame, dataset: Dataset) -> NucleiCsv:
    class_names = dict(enumerate(map(escape_spreadsheet_text, dataset.names)))
    marked = cells[cells["marked"]]
    table = marked.assign(class_name=marked["class"].map(class_names), flagged=marked["flagged"].astype(int))
    table[IMAGE] = table[IMAGE].map(escape_spreadsheet_text)
    columns = [IMAGE, *XYWH, "conf", "class_name", "class", *class_names, "presence", "abnormal", "flagged"]
    if "label" in table:
        table["label"] = table["label"].map(class_names | {NONE: ""})
        columns.append("label")
    table = table[columns].rename(columns=class_names)
    header = "\N{BYTE ORDER MARK}" + _format_csv_line(table.columns)  # Excel needs the BOM to decode UTF-8.
    return NucleiCsv(header, {index: _format_csv_line(values) for index, *values in table.itertuples(name=None)})


@dataclass(frozen=True)
class Gallery:
    title: str
    cell_indices: list[int]  # in display order
    menu_group: str
    is_grouped_by_slide: bool


def _format_confusion_title(label: int, class_id: int, names: list[str]) -> str:
    if label == NONE:
        return f"Named {names[class_id]}, with no labelled cell"
    return f"Labelled {names[label]}, " + ("missed" if class_id == NONE else f"named {names[class_id]}")


def _build_galleries(cells: pd.DataFrame, dataset: Dataset) -> dict[str, Gallery]:
    """Return the galleries in menu order, by their keys in the URL fragment `#show=KEY`."""
    galleries, names, has_flags = {}, dataset.names, bool(get_abnormal_class_ids(dataset))
    marked, flagged = cells["marked"], cells["flagged"]

    def add_gallery(key: str, title: str, rows: pd.DataFrame, group: str = "Review", by_slide: bool = False) -> None:
        galleries[key] = Gallery(title, rows.index.tolist(), group, by_slide)

    if has_flags:
        add_gallery("flagged", "Flagged for review", cells[flagged], by_slide=True)
    add_gallery("marked", "All marked nuclei", cells[marked], by_slide=True)
    for class_id, rows in cells[marked].groupby("class"):
        add_gallery(f"named_{class_id}", f"Named {names[class_id]}", rows, "By name")
    if "label" not in cells:
        return galleries

    by_confidence = cells.sort_values("conf", ascending=False, kind="stable")
    add_gallery("all", "All marked nuclei and missed cells", cells, by_slide=True)
    add_gallery("mistakes", "Mistakes, the most confident first", by_confidence[by_confidence["is_error"]])
    add_gallery("missed", "Missed cells", cells[~marked])
    if has_flags:
        add_gallery("false-flags", "False flags", cells[flagged & ~cells["labelled_abnormal"]])
        add_gallery("unflagged", "Abnormal cells that are not flagged", cells[cells["labelled_abnormal"] & ~flagged])
    for label, rows in cells[cells["label"] != NONE].groupby("label"):
        add_gallery(f"label_{label}", f"Labelled {names[label]}", rows, "By label")
    for (label, class_id), rows in by_confidence.groupby(["label", "class"]):
        title = _format_confusion_title(label, class_id, names)
        add_gallery(f"confusion_{label}_{class_id}", title, rows, "Confusion matrix")
    return galleries


@dataclass(frozen=True)
class SlideSummary:
    name: str
    fields: list[str]  # image names
    marked_count: int
    flagged_count: int
    missed_count: int
    score: Score | None  # None if the slide has no annotations


@dataclass(frozen=True)
class Report:
    title: str
    predicted: PredictedFields
    images: dict[str, Path]
    held_out: PredictedFields | None = None  # of a run; if given, the thresholds are fitted on it, not on `predicted`
    recall: float | None = None
    models: ModelResults | None = None
    notes: Sequence[str] = ()

    @property
    def calibration_set(self) -> PredictedFields:
        """The fields on which the thresholds are fitted, if they have annotations."""
        return self.held_out or self.predicted

    @cached_property
    def thresholds(self) -> Thresholds:
        return fit_thresholds(self.calibration_set, bool(get_abnormal_class_ids(self.predicted.dataset)), self.recall)

    @property
    def calibration_overlap_count(self) -> int:
        """The number of fields in `predicted` that a threshold was fitted on."""
        presence, abnormal = self.thresholds.presence, self.thresholds.abnormal
        is_fitted = presence.is_fitted or (abnormal and abnormal.is_fitted)
        return len(self.calibration_set.fields.intersection(self.predicted.fields)) if is_fitted else 0

    @cached_property
    def cells(self) -> pd.DataFrame:
        return self.predicted.build_cell_table(self.thresholds.rule)

    @cached_property
    def fields(self) -> list[Field]:
        """Ordered by their most suspicious marked nucleus, independently of the truth. Fields without one are last."""
        names = dict.fromkeys([*self.cells.loc[self.cells["marked"], IMAGE], *self.images])
        return [Field.from_file(name, self.images[name]) for name in names]

    @cached_property
    def slides(self) -> list[SlideSummary]:
        """Ordered by their first field. If the paths identify no slides, each field counts as one."""
        dataset, truth = self.predicted.dataset, self.predicted.truth
        get_slide = dataset.for_files(self.images).get_slide

        def group_by_slide(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
            return defaultdict(lambda: table[:0], iter(table.groupby(table[IMAGE].map(get_slide))))

        field_names = defaultdict(list)
        for field in self.fields:
            field_names[get_slide(field.name)].append(field.name)
        cells, predictions = group_by_slide(self.cells), group_by_slide(self.predicted.predictions)
        truths = {} if truth is None else group_by_slide(truth)
        return [
            SlideSummary(
                name,
                field_names[name],
                marked_count=int(cells[name]["marked"].sum()),
                flagged_count=int(cells[name]["flagged"].sum()),
                missed_count=int((~cells[name]["marked"]).sum()),
                score=compute_coco_score(predictions[name], truths[name], dataset.names) if name in truths else None,
            )
            for name in field_names
        ]

    @property
    def has_slides(self) -> bool:
        return len(self.slides) < len(self.fields)

    @cached_property
    def galleries(self) -> dict[str, Gallery]:
        return _build_galleries(self.cells, self.predicted.dataset)

    @property
    def default_gallery_key(self) -> str:
        """The key of the first non-empty gallery."""
        return next((key for key, gallery in self.galleries.items() if gallery.cell_indices), "marked")

    @cached_property
    def nuclei_csv(self) -> NucleiCsv:
        return _build_nuclei_csv(self.cells, self.predicted.dataset)

    @cached_property
    def analysis(self) -> ErrorAnalysis | None:
        return analyse_errors(self.predicted, self.cells)

    @cached_property
    def screening(self) -> ScreeningMetrics | None:
        """The metrics of the flags on `predicted`."""
        has_metrics = self.analysis and self.thresholds.abnormal
        return ScreeningMetrics.from_cells(self.cells, len(self.predicted.fields)) if has_metrics else None

    @cached_property
    def box_width(self) -> float:
        return float(self.cells["width"].median()) if len(self.cells) else 0.0

    @cached_property
    def crop_size(self) -> int:
        return int(np.clip(CROP_SIZE_FACTOR * self.box_width, MIN_CROP_SIZE, MAX_CROP_SIZE))

    def _split_default_gallery(self) -> list[list[int]]:
        """Return the default gallery's cell indices for each slide that has any, or as one list without slides."""
        cell_indices = self.galleries[self.default_gallery_key].cell_indices
        if not self.has_slides:
            return [cell_indices]
        cells = self.cells.loc[cell_indices]
        slide_names = cells[IMAGE].map({name: slide.name for slide in self.slides for name in slide.fields})
        return [rows.index.tolist() for _, rows in cells.groupby(slide_names, sort=False)]

    def sort_cells_by_crop_priority(self) -> pd.DataFrame:
        """Return `cells` in the order in which they get full-resolution crops, which covers each gallery's start.

        The initially visible cells are first. Each later round takes the next SUSPICIOUS_CELLS_PER_ROUND cells, and
        the next cell of each slide and of each gallery.
        """
        rounds = np.arange(len(self.cells)) // SUSPICIOUS_CELLS_PER_ROUND
        slide_queues = self._split_default_gallery()
        for queue in [*slide_queues, *(gallery.cell_indices for gallery in self.galleries.values())]:
            rounds[queue] = np.minimum(rounds[queue], np.arange(len(queue)))
        for queue in slide_queues[: PAGE_SIZES["slides"]]:
            rounds[queue[: PAGE_SIZES["cellsPerSlide" if self.has_slides else "cells"]]] = -1
        return self.cells.iloc[np.argsort(rounds, kind="stable")]
