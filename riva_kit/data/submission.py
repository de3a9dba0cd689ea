"""Writing and validating the challenge's submission CSV."""

import csv
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.agreement import PLACEHOLDER_CONF, require_pixel_centres
from riva_kit.data.boxes import BOX_COLUMNS, IMAGE, XYWH, concat_boxes, create_box_table
from riva_kit.data.dataset import RIVA, Dataset
from riva_kit.data.images import read_image_size
from riva_kit.data.tables import parse_boxes, read_columns, reject_rows
from riva_kit.data.text import escape_spreadsheet_text
from riva_kit.data.tracks import Track
from riva_kit.messages import UserError, format_list
from riva_kit.utils.files import write_atomically

SUBMISSION_COLUMNS = ["id", *BOX_COLUMNS]


def add_placeholders(boxes: pd.DataFrame, images: Collection[str]) -> pd.DataFrame:
    """Add a row of near-zero confidence for each of `images` without a box: Kaggle rejects a file that omits one."""
    missing = np.array(sorted({*images} - {*boxes[IMAGE].unique()}), dtype=object)
    corner_box = np.tile([50, 50, 100, 100], (len(missing), 1))
    return concat_boxes(
        [boxes, create_box_table(missing, corner_box, np.full(len(missing), PLACEHOLDER_CONF), np.zeros(len(missing)))]
    )


def read_column_order(sample_path: Path | None) -> list[str]:
    """The column order of the sample submission, or the default order if `sample_path` is None."""
    return (
        SUBMISSION_COLUMNS
        if sample_path is None
        else [name for name in read_columns(sample_path, SUBMISSION_COLUMNS) if name in SUBMISSION_COLUMNS]
    )


def sort_and_round(boxes: pd.DataFrame) -> pd.DataFrame:
    """Sort and round `boxes` as the CSV stores them, so that a score is the same before and after saving."""
    ordered = boxes.sort_values([IMAGE, "conf"], ascending=[True, False], kind="stable", ignore_index=True)
    return ordered.round(dict.fromkeys(XYWH, 3) | {"conf": 9})


def write_submission_chunks(chunks: Iterable[pd.DataFrame], path: Path, columns: list[str] = SUBMISSION_COLUMNS) -> int:
    """Write `chunks` of a box table that may not fit in memory. Returns the row count."""
    row_count = 0
    with write_atomically(path) as partial_path, partial_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        for rows in chunks:
            numbered = sort_and_round(rows).assign(id=range(row_count, row_count + len(rows)))
            numbered[IMAGE] = numbered[IMAGE].map(escape_spreadsheet_text)
            writer.writerows(zip(*(numbered[column].tolist() for column in columns), strict=True))
            row_count += len(rows)
    return row_count


def write_submission(boxes: pd.DataFrame, path: str | Path, columns: list[str] = SUBMISSION_COLUMNS) -> None:
    """Write the box table `boxes` atomically as the challenge's CSV."""
    write_submission_chunks([boxes], Path(path), columns)


def _check_images(path: Path, boxes: pd.DataFrame, images: dict[str, Path]) -> None:
    problem = "{image_filename} is not one of the test images. Predict on this competition's test directory."
    reject_rows(path, boxes, ~boxes[IMAGE].isin(images), problem)
    if missing := sorted(images.keys() - {*boxes[IMAGE].unique()}):
        raise UserError(f"{path} has no row for {format_list(missing)}. Give every test image at least one.")
    sizes = (
        pd.DataFrame({name: read_image_size(image_path) for name, image_path in images.items()})
        .T.loc[boxes[IMAGE]]
        .to_numpy()
    )
    is_outside = (np.abs(boxes[["x", "y"]] - sizes / 2) > (sizes + boxes[["width", "height"]].to_numpy()) / 2).any(
        axis=1
    )
    reject_rows(
        path, boxes, is_outside, "the box at {x:g}, {y:g} is entirely outside {image_filename}. Check its scale."
    )


def validate_submission(
    path: Path, images: dict[str, Path] | None = None, track: str = "a", dataset: Dataset = RIVA
) -> pd.DataFrame:
    """Return the submission's boxes, or raise UserError for the first invalid row. `images` enables coverage checks."""
    table = read_columns(path, SUBMISSION_COLUMNS)
    if table.empty:
        raise UserError(f"{path} has no rows. Give every test image at least one.")
    boxes = parse_boxes(path, table, dataset)
    reject_rows(path, table, table["id"].isna(), "id is empty. Number the rows 0, 1, 2 and so on.")
    reject_rows(path, table, table["id"].duplicated(), "id {id} is repeated. Number the rows 0, 1, 2 and so on.")
    if not Track(track).has_classes:
        reject_rows(path, boxes, boxes["class"] != 0, "class is {class}, but Track B has only 0. Use --track b.")
    require_pixel_centres(path, boxes)
    if images is not None:
        _check_images(path, boxes, images)
    return boxes
