"""Checks that box tables are comparable. A table that fails one parses correctly but gives an incorrect score."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath

import pandas as pd

from riva_kit.data.boxes import IMAGE, XYWH
from riva_kit.data.names import PathParts, match_names, split_path
from riva_kit.data.tables import reject_rows
from riva_kit.messages import UserError, format_list, log_note

PLACEHOLDER_CONF = 1e-8  # of the row that stands for an image with no detection
Label = Path | str  # identifies a table in messages


def require_pixel_centres(label: Label, boxes: pd.DataFrame) -> None:
    """Reject normalised coordinates, and corners in the size columns. Isolated outlier rows are accepted."""
    rows = boxes[boxes["conf"] > PLACEHOLDER_CONF] if "conf" in boxes else boxes
    is_normalised = (rows[XYWH].abs() <= 1.5).all(axis=1)
    if is_normalised.any():
        is_in_normalised_image = ~rows[IMAGE].isin(rows.loc[~is_normalised, IMAGE])
        problem = "the coordinates look normalised (width {width:g}). Write them in pixels."
        reject_rows(label, rows, is_in_normalised_image, problem)
    # A far corner exceeds x and y in every row. A real size does so only near the image's origin.
    is_corner = (rows["width"] > rows["x"]) & (rows["height"] > rows["y"])
    # An untrained model's field-sized boxes also do, but they would not be small if read as corners.
    if is_corner.mean() > 0.9 and (rows["width"] - rows["x"]).median() < rows[["x", "y"]].max(axis=None) / 2:
        problem = "width {width:g} and height {height:g} look like a far corner. Write the centre and the size."
        reject_rows(label, rows, is_corner, problem)


def require_annotations(label: Label, table: pd.DataFrame) -> None:
    """Reject a table of predictions that is given as ground truth. Annotations may have a `conf` of 1."""
    if "conf" in table and ("id" in table or (pd.to_numeric(table["conf"], errors="coerce").dropna() != 1).any()):
        raise UserError(f"{label} has a conf column, so it holds predictions. Give the annotations as the truth.")


def align_image_names(label: Label, boxes: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Replace each image name in `boxes` with the one of `names` that differs only by leading directories."""
    table_names = boxes[IMAGE].unique()
    new_names = dict(zip(table_names, table_names, strict=True)) | match_names(label, table_names, names)
    if all(old == new for old, new in new_names.items()):
        return boxes
    return boxes.assign(**{IMAGE: boxes[IMAGE].map(new_names).astype(str)})


def _split_without_case_and_suffix(image: str) -> PathParts:
    *directories, file_name = split_path(image.casefold())
    return (*directories, PureWindowsPath(file_name).stem)


def require_same_images(label: Label, boxes: pd.DataFrame, other_label: Label, other: pd.DataFrame) -> None:
    """Reject tables that spell one image's name in two ways, or that have no image in common."""
    names, other_names = {*boxes[IMAGE].unique()}, {*other[IMAGE].unique()}
    for unmatched, candidates in ((names - other_names, other_names), (other_names - names, names)):
        for name, match in match_names(
            label, sorted(unmatched), sorted(candidates), _split_without_case_and_suffix
        ).items():
            spelling, other_spelling = (name, match) if candidates is other_names else (match, name)
            raise UserError(f"{label} has {spelling} where {other_label} has {other_spelling}. Spell the names alike.")
    if names and other_names and not names & other_names:
        raise UserError(f"{label} shares no image with {other_label}: {min(names)} against {min(other_names)}.")


def require_fusable(tables: Mapping[Path, pd.DataFrame]) -> set[str]:
    """Check that the prediction `tables` can be fused, and return the union of their image names."""
    images: set[str] = set().union(*(boxes[IMAGE].unique() for boxes in tables.values()))
    for path, boxes in tables.items():
        require_pixel_centres(path, boxes)
    for first, second in itertools.combinations(tables.items(), 2):
        require_same_images(*first, *second)
    for path, boxes in tables.items():
        if missing := sorted(images - {*boxes[IMAGE].unique()}):
            log_note(f"{path} has no row for {format_list(missing)}, so it votes against every box there")
    return images
