"""The reader for annotation and submission CSVs. It accepts the dialects of Excel, R and pandas."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.boxes import BOX_COLUMNS, CELL_COLUMNS, IMAGE, XYWH
from riva_kit.data.dataset import Dataset, read_nearest_dataset
from riva_kit.data.names import clean_name, strip_directories
from riva_kit.data.text import escape_spreadsheet_text, read_text, unescape_spreadsheet_text
from riva_kit.messages import UserError, format_list
from riva_kit.utils.files import write_text

ColumnAliases = Mapping[str, Sequence[str]]  # the accepted headers of each column, in order of preference
KNOWN_COLUMNS: ColumnAliases = {name: [name] for name in ("id", *BOX_COLUMNS, "class_name")}
NUMERIC_COLUMNS = [*XYWH, "conf"]
CORNER_COLUMNS = ["left", "top", "right", "bottom"]
TEXT_COLUMNS = (IMAGE, "class_name", "slide", "annotator")
MAX_HEADER_ROW = 30
UNKNOWN_PREFIX = "other:"  # of the columns that `keep_unknown` adds
MISSING_VALUES = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"]  # as R and others write one


def reject_rows(path: Path | str, table: pd.DataFrame, is_invalid: pd.Series, problem: str) -> None:
    """Raise UserError for the first row in `is_invalid`. `problem` is a format string over that row's columns."""
    if is_invalid.any():
        rows = table.index[is_invalid]
        others = f" (also {'row' if len(rows) == 2 else 'rows'} {format_list(rows[1:], 3)})" if len(rows) > 1 else ""
        raise UserError(f"{path}, row {rows[0]}{others}: {problem.format_map(table[is_invalid].iloc[0].to_dict())}")


def _normalize_header(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _find_header(
    path: Path, text: str, columns: ColumnAliases, keep_unknown: bool = False
) -> tuple[int, str, list[str]]:
    """The header's line index, the separator and the column names, chosen to maximise the known headers."""
    lines = text.split("\n", MAX_HEADER_ROW)[:MAX_HEADER_ROW]
    candidates = [
        (line_index, separator, [_normalize_header(cell) for cell in cells])
        for line_index, line in enumerate(lines)
        for separator in ",;\t|"
        for cells in csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    ]
    known_headers = {header for headers in columns.values() for header in headers}
    line_index, separator, names = max(candidates, key=lambda candidate: len({*candidate[2]} & known_headers))
    if not {*names} & known_headers:
        raise UserError(f"{path} has no header row. Start it with the column names, such as {','.join(CELL_COLUMNS)}.")
    columns_by_header = {
        next((header for header in headers if header in names), None): column for column, headers in columns.items()
    }
    if repeated := [header for header in columns_by_header if header and names.count(header) > 1]:
        raise UserError(f"{path} has the column {repeated[0]} twice. Remove one.")
    unknown = {name: UNKNOWN_PREFIX + name for name in names if keep_unknown and name and names.count(name) == 1}
    return line_index, separator, [columns_by_header.get(name) or unknown.get(name, "") for name in names]


def _map_distinct(column: pd.Series, clean: Callable[[str], object]) -> pd.Series:
    return column.map({value: clean(str(value)) for value in column.dropna().unique()})


def _restore_text(table: pd.DataFrame, class_columns: list[str]) -> pd.DataFrame:
    """Treat `None` and `NA` as class names, except in rows without a position, and unescape spreadsheet text."""
    positions = table.filter([*XYWH, *CORNER_COLUMNS])
    is_empty_field = positions.isna().all(axis=1) & (positions.shape[1] > 0)
    for name in class_columns:
        table[name] = table[name].mask(is_empty_field & table[name].isin(MISSING_VALUES))
    for name in table:
        if table[name].dtype.kind == "O":
            table[name] = _map_distinct(table[name], unescape_spreadsheet_text).astype(table[name].dtype)
    return table


def read_columns(
    path: Path,
    required: Sequence[str],
    columns: ColumnAliases = KNOWN_COLUMNS,
    text_columns: Collection[str] = TEXT_COLUMNS,
    keep_unknown: bool = False,
) -> pd.DataFrame:
    """The known columns in the file's order, unchecked. The index is the row number that a spreadsheet shows.

    With `keep_unknown`, every other column that has a unique header is kept as text, named UNKNOWN_PREFIX + header.
    """
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    header_index, separator, names = _find_header(path, text, columns, keep_unknown)
    text_names = [name for name in names if name in text_columns or name.startswith(UNKNOWN_PREFIX)]
    class_columns = [name for name in names if name in ("class", *text_names) and name not in (IMAGE, "slide")]
    # Class names may replace class ids, except in a submission.
    present = [*names, "class"] if "class_name" in names and "id" not in required else names
    if missing := [name for name in required if name not in present]:
        raise UserError(f"{path} lacks the column {format_list(missing)}. It needs {','.join(required)}.")
    overflow_column = len(names)  # A value in this additional column indicates a row that is too long.
    try:
        table = pd.read_csv(
            io.StringIO(separator * overflow_column + "\n" + text.split("\n", header_index)[-1].partition("\n")[2]),
            sep=separator,
            dtype={index: str for index, name in enumerate(names) if name in text_names},
            keep_default_na=False,
            na_values={
                index: [""] if name in class_columns else ["", *MISSING_VALUES]
                for index, name in enumerate([*names, ""])
            },
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            header=0,
            names=range(overflow_column + 1),
        )
    except pd.errors.ParserError as error:
        cause = re.sub(r"line (\d+)", lambda line: f"row {int(line[1]) + header_index}", str(error).strip())
        raise UserError(f"{path} is not a table ({cause}). Quote values that contain a {separator!r}.") from error
    overflow_problem = (
        f"more values than columns. Quote values that contain a {separator!r}, and write decimals with a point."
    )
    if not isinstance(table.index, pd.RangeIndex):  # pandas reads the first row's extra values as an index
        raise UserError(f"{path}, row {header_index + 2}: {overflow_problem}")
    table.index += header_index + 2
    reject_rows(path, table, table.pop(overflow_column).notna(), overflow_problem)
    table = table.set_axis(names, axis=1)[[name for name in names if name]]
    return _restore_text(table, class_columns).dropna(how="all")


def _strip_thousands_separators(number: str) -> str:
    """Remove unambiguous thousands separators, as in 1 024,5 and 1.024,5 and 1,024.5."""
    number = unicodedata.normalize("NFKC", number).strip().replace("\N{MINUS SIGN}", "-")
    grouped = re.fullmatch(r"-?\d{1,3}([ '])\d{3}([.,]\d+)?|-?\d{1,3}([.,])\d{3}(?!\3)[.,]\d+", number)
    return number.replace(grouped[1] or grouped[3], "") if grouped else number


def _has_decimal_commas(table: pd.DataFrame) -> bool:
    """Whether no number has a decimal point, and at least one comma cannot be a thousands separator."""
    numbers = [
        _strip_thousands_separators(str(value))
        for _, column in table.filter([*NUMERIC_COLUMNS, *CORNER_COLUMNS]).items()
        for value in column.unique()
    ]
    # pandas has already converted the integers of a column with blanks to floats.
    has_point = any(re.search(r"\.(?!0$)", number) for number in numbers)
    return not has_point and any("," in text and not re.fullmatch(r"-?[1-9]\d?,\d{3}", text) for text in numbers)


def parse_numbers(path: Path, table: pd.DataFrame, column: str) -> pd.Series:
    """Parse `column` as floats. Raises UserError for a value that is not finite or has an ambiguous comma."""
    values = table[column]
    if values.dtype.kind not in "iuf":
        text = _map_distinct(values, _strip_thousands_separators).astype(str)
        has_comma = text.str.contains(",", regex=False, na=False)
        if has_comma.any() and not _has_decimal_commas(table):
            problem = f"{column} is {{{column}!r}}, and its comma is ambiguous in this file. Write it like 1024.5."
            reject_rows(path, table, has_comma, problem)
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    reject_rows(path, table, ~np.isfinite(values), f"{column} is {{{column}!r}}. It must be a finite number.")
    return values.astype(float)


def _parse_classes(path: Path, table: pd.DataFrame, dataset: Dataset) -> pd.Series:
    ids_from_names, names = None, [name.replace("{", "{{").replace("}", "}}") for name in dataset.names]
    if "class_name" in table:
        ids_from_names = _map_distinct(table["class_name"], dataset.get_class_id)
        ids_from_names = ids_from_names.mask((ids_from_names == -1) & table["class_name"].isin(MISSING_VALUES))
        problem = f"unknown class {{class_name!r}}. Use one of {', '.join(names)}, or list yours in dataset.toml."
        reject_rows(path, table, ids_from_names == -1, problem)
    if ids_from_names is not None and "class" not in table:
        reject_rows(path, table, ids_from_names.isna(), "the class is empty. Fill it in.")
        return ids_from_names.astype(int)
    ids = parse_numbers(path, table, "class")
    problem = f"class is {{class}}. It must be an integer in 0..{len(names) - 1}."
    reject_rows(path, table, ~ids.isin(range(len(names))), problem)
    if ids_from_names is not None:
        order = ", ".join(f"{class_id} {name}" for class_id, name in enumerate(names))
        problem = f"class_name {{class_name}} contradicts class {{class}}. The ids are {order}."
        reject_rows(path, table, ids_from_names.notna() & (ids_from_names != ids), problem)
    return ids.astype(int)


def _detect_class_name_column(table: pd.DataFrame) -> pd.DataFrame:
    """Rename the `class` column to `class_name` if it contains no number."""
    if "class_name" in table or table["class"].dtype.kind in "iuf":
        return table
    has_ids = pd.to_numeric(table["class"].astype(str).str.replace(",", "."), errors="coerce").notna().any()
    return table if has_ids else table.rename(columns={"class": "class_name"})


def parse_boxes(path: Path, table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Convert the result of `read_columns` to a validated box table."""
    reject_rows(path, table, table[IMAGE].isna(), f"{IMAGE} is empty. Fill it in or delete the row.")
    boxes = pd.DataFrame({IMAGE: _map_distinct(table[IMAGE], clean_name).astype(str)})
    for column in NUMERIC_COLUMNS:
        if column in table:
            boxes[column] = parse_numbers(path, table, column)
    boxes["class"] = _parse_classes(path, table, dataset)
    is_degenerate = (boxes["width"] <= 0) | (boxes["height"] <= 0)
    reject_rows(path, boxes, is_degenerate, "the box is {width:g} x {height:g}. Sizes must be positive.")
    if "conf" in boxes:
        reject_rows(path, boxes, ~boxes["conf"].between(0, 1), "conf is {conf:g}. It must be in 0..1.")
    return boxes


def _read_declared_box_size(path: Path) -> tuple[float, float] | None:
    """The `box_size` of the data directory that contains `path`. A run's `box_size` applies only to predictions."""
    is_in_data_directory = any(sibling.name.lower() == "train.csv" for sibling in path.parent.iterdir())
    return read_nearest_dataset(path).box_size if is_in_data_directory else None


def apply_box_size(cells: pd.DataFrame, size: tuple[float, float] | None) -> pd.DataFrame:
    """Resize every box to `size` around its centre. Returns `cells` unchanged if `size` is None."""
    return cells.assign(width=float(size[0]), height=float(size[1])) if size else cells


def parse_cells(path: Path, table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Convert the result of `read_columns` to annotations. A row with only a file name is a field without cells."""
    table = _detect_class_name_column(table.drop(columns="conf", errors="ignore"))
    cell_rows = table.dropna(how="all", subset=[*XYWH, "class" if "class" in table else "class_name"])
    cells = parse_boxes(path, cell_rows, dataset)
    is_normalised = (cells[["width", "height"]] <= 1).all(axis=None)  # Resizing would hide this error from the checks.
    return cells if is_normalised else apply_box_size(cells, _read_declared_box_size(path))


def read_cells(path: str | Path, dataset: Dataset | None = None) -> pd.DataFrame:
    """Read an annotation CSV as a box table. `dataset` gives the classes, and defaults to the nearest dataset.toml.

    Directories in the image names are kept only if the file names are not unique.
    """
    path = Path(path)
    dataset = dataset or read_nearest_dataset(path)
    cells = parse_cells(path, read_columns(path, CELL_COLUMNS), dataset)
    cells[IMAGE] = cells[IMAGE].map(strip_directories(cells[IMAGE].unique())).astype(str)
    cells.attrs["classes"] = dataset.names  # `score` names its results by them.
    return cells


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV in which a spreadsheet evaluates no text as a formula. `read_columns` reads it back unchanged."""
    escaped = {
        name: _map_distinct(column, escape_spreadsheet_text)
        for name, column in table.items()
        if column.dtype.kind == "O"
    }
    table = table.assign(**escaped).rename(columns=escape_spreadsheet_text)
    write_text(path, table.to_csv(index=False, lineterminator="\n"))


def write_cells(cells: pd.DataFrame, path: Path) -> None:
    write_table(cells[CELL_COLUMNS], path)


def read_predictions(path: str | Path, dataset: Dataset | None = None) -> pd.DataFrame:
    """Read a submission CSV as a box table. `dataset` gives the classes, and defaults to the nearest dataset.toml."""
    path = Path(path)
    return parse_boxes(
        path, _detect_class_name_column(read_columns(path, BOX_COLUMNS)), dataset or read_nearest_dataset(path)
    )
