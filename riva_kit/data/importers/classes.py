"""Finding the column that has the annotations' labels, and mapping the labels to a data set's classes."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

import pandas as pd

from riva_kit.data.dataset import (
    RIVA,
    RIVA_CLASSES,
    TRACK_B_CLASS,
    CellClass,
    Dataset,
    Grade,
    find_bethesda_class,
    normalize_class_name,
)
from riva_kit.data.importers.annotations import LABEL, join_labels
from riva_kit.data.names import clean_name
from riva_kit.messages import UserError, format_list, log_info, log_note

UNCLASSIFIED = "Unclassified"  # the class of an annotation without a label, if others have one
CLASS_KEY_PATTERN = re.compile(r"class|label|categor|type|diagnos|bethesda|choice|lesion|^cls$|^dx$", re.IGNORECASE)
# Values that name a shape or a generic object rather than a class, in the form of `normalize_class_name`.
SHAPE_NAMES = {"POINT", "KEYPOINT", "RECT", "RECTANGLE", "BOX", "BBOX", "POLYGON", "POLYLINE", "CIRCLE", "ELLIPSE"}
GENERIC_NAMES = {"CELL", "CELLS", "NUCLEUS", "NUCLEI", "OBJECT", "DEFAULT", "DETECTION", "ANNOTATION", *SHAPE_NAMES}
MIN_IDENTIFIER_COUNT = 9  # A column with this many values in an image, all distinct, contains object ids.
Columns = dict[str, pd.Series]  # by key, each without its empty values


def _format_value(value: object) -> str | None:
    """A class may be nested, as in {"name": NAME} or [NAME]."""
    if isinstance(value, dict):
        return _format_value(value.get("name") or value.get("label"))
    if isinstance(value, list):
        return join_labels(value) or None if all(isinstance(item, str) for item in value) else None
    if isinstance(value, bool) or not isinstance(value, str | int | float) or pd.isna(value):
        return None
    return clean_name(value if isinstance(value, str) else f"{value:g}") or None


def _format_key(key: str) -> str:
    return key.removesuffix(" choice").strip("()")


def _apply_predicate(values: pd.Series, predicate: Callable[[str], object]) -> pd.Series:
    return values.map({value: bool(predicate(value)) for value in values.unique()}).astype(bool)


def _is_bethesda(values: pd.Series) -> bool:
    common = values[values.isin(values.value_counts().index[:20])]  # This avoids looking up thousands of ids.
    return bool(_apply_predicate(common, find_bethesda_class).sum() >= len(values) / 2)


def _is_generic(values: pd.Series) -> pd.Series:
    return _apply_predicate(values, lambda value: normalize_class_name(value) in GENERIC_NAMES)


def _is_numeric(values: pd.Series) -> bool:
    return bool(pd.to_numeric(values, errors="coerce").notna().all())


def _may_contain_classes(key: str, values: pd.Series, images: pd.Series) -> bool:
    """Return False for a column of shape names, scores or object ids."""
    if key == LABEL or _is_bethesda(values):
        return True
    if (
        not CLASS_KEY_PATTERN.search(key)
        or _apply_predicate(values, lambda value: normalize_class_name(value) in SHAPE_NAMES).all()
    ):
        return False
    if _is_numeric(values) and (pd.to_numeric(values) % 1 != 0).any():
        return False
    by_image = values.groupby(images)
    is_unique = (by_image.nunique() == by_image.size()).all() and by_image.size().max() >= MIN_IDENTIFIER_COUNT
    is_unique |= values.is_unique and len(values) >= MIN_IDENTIFIER_COUNT
    return not (is_unique and values.str.contains(r"\d$").all())


def _filter_columns_if_any(columns: Columns, predicate: Callable[[pd.Series], object]) -> Columns:
    return {key: values for key, values in columns.items() if predicate(values)} or columns


def _find_candidates(columns: Columns, images: pd.Series) -> Columns:
    def varies_within_image(values: pd.Series) -> bool:  # A slide's diagnosis does not.
        return bool(values.groupby(images).nunique().max() > 1)

    columns = {key: values for key, values in columns.items() if _may_contain_classes(key, values, images)}
    columns = _filter_columns_if_any(columns, lambda values: not _is_generic(values).all())
    bethesda = {key: values for key, values in columns.items() if _is_bethesda(values)}
    if LABEL in columns:
        # LABEL applies where it is specific. Another column may supply the other rows, or conflict with it.
        specific_index = columns[LABEL].index[~_is_generic(columns[LABEL])]
        others = {
            key: values
            for key, values in columns.items()
            if key != LABEL
            and (not values.index.isin(specific_index).any() or (key in bethesda and varies_within_image(values)))
        }
        if LABEL not in bethesda and others.keys() & bethesda.keys():
            return {key: values for key, values in others.items() if key in bethesda}
        return others | {LABEL: columns[LABEL][specific_index] if others else columns[LABEL]}
    if any(map(varies_within_image, bethesda.values())):
        return _filter_columns_if_any(bethesda, varies_within_image)
    varying = {key: values for key, values in columns.items() if varies_within_image(values)}
    return bethesda | varying or _filter_columns_if_any(columns, lambda values: values.nunique() > 1)


def _find_name_column(columns: Columns, row_count: int) -> Columns:
    """Return the column `name` if every object has one, and they repeat as classes do."""
    names = columns.get("name", pd.Series(dtype=str))
    is_class = len(names) == row_count > 2 * names.nunique() > 2 and not names.str.contains(r"\d$").all()
    return {"name": names} if is_class else {}


def _are_equivalent(first: pd.Series, second: pd.Series) -> bool:
    """Test whether two columns encode the same classes on their common rows, as names and their ids do."""
    pairs = pd.concat([first, second], axis=1, join="inner").drop_duplicates()
    if _is_bethesda(first) and _is_bethesda(second):
        return all(
            (find_bethesda_class(a) or normalize_class_name(a)) == (find_bethesda_class(b) or normalize_class_name(b))
            for a, b in pairs.to_numpy()
        )
    return bool((pairs.nunique() == len(pairs)).all())


def _describe_columns(columns: Columns) -> str:
    return format_list(
        (f"{_format_key(key)} ({format_list(values.unique(), 3)})" for key, values in columns.items()), 10
    )


def choose_labels(
    source: Path, attributes: Sequence[Mapping[str, object]], images: Sequence[str], class_column: str | None
) -> list[str]:
    """Return each annotation's label, or "" where it has none. `class_column` is the user's choice, if any."""
    table = pd.DataFrame(list(attributes), range(len(attributes)), dtype=object).map(_format_value)
    columns = {str(key): values.dropna().astype(str) for key, values in table.items() if values.notna().any()}
    if class_column:
        chosen = {
            key: values
            for key, values in columns.items()
            if normalize_class_name(_format_key(key)) == normalize_class_name(class_column)
        }
        if not chosen:
            available = _describe_columns(columns) or "none"
            raise UserError(f"--class-column names {class_column}, but the candidates in {source} are: {available}.")
    else:
        candidates = _find_candidates(columns, pd.Series(images)) or _find_name_column(columns, len(table))
        ranking = sorted(candidates, key=lambda key: (not _is_bethesda(candidates[key]), _is_numeric(candidates[key])))
        chosen = {key: candidates[key] for key in ranking}
    labels = pd.Series(dtype=str)
    for values in chosen.values():
        if len(labels) and not _are_equivalent(labels, values):
            choices = " or ".join(map(_format_key, chosen))
            raise UserError(
                f"{source} has several columns or properties that may be the class: {_describe_columns(chosen)}."
                f" Add --class-column with {choices}."
            )
        labels = labels.combine_first(values)
    if LABEL in columns and not class_column:
        labels = labels.combine_first(columns[LABEL][~_is_generic(columns[LABEL])])
    if columns and not chosen:
        log_note(f"found no classes. If one of {_describe_columns(columns)} has them, name it with --class-column")
    elif len(columns) > 1 and [*chosen] != [LABEL]:
        log_info(f"the classes are read from {_format_key(next(iter(chosen)))}")
    return labels.reindex(table.index, fill_value="").tolist()


def _get_class_key(name: str) -> str:
    """Return the same key for all spellings of one class. `normalize_class_name` makes a label such as "-" empty."""
    return find_bethesda_class(name) or normalize_class_name(name) or name


def _require_known_classes(option: str, given_names: Iterable[str], class_names: list[str]) -> None:
    known_keys = {*map(_get_class_key, class_names)}
    if unknown := [name for name in given_names if _get_class_key(name) not in known_keys]:
        raise UserError(
            f"{option} names {format_list(unknown)}, but the classes are {format_list(class_names, 20)}. Correct it."
        )


def _get_class_names(labels: list[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Return the class name of each label, which is "" if `renames` excludes it."""
    renames_by_key = {_get_class_key(label): name for label, name in renames.items()}
    spellings: dict[str, str] = {}
    names = {}
    for label in labels:
        name = renames_by_key.get(_get_class_key(label), label)
        if name and not normalize_class_name(name):
            raise UserError(f"The class {name!r} needs a name with a letter or digit. Give it one with --classes.")
        names[label] = spellings.setdefault(_get_class_key(name), find_bethesda_class(name) or name)
    if renamed := [f"{label} is {name}" for label, name in names.items() if name and name != label]:
        log_info(f"classes: {format_list(renamed, 20)}")
    return names


def _build_classes(
    names: list[str], grades: Mapping[str, str], earlier_classes: Iterable[CellClass]
) -> tuple[CellClass, ...]:
    """Return RIVA's classes, with their ids, if `names` has any of them, and then the custom classes."""
    custom_classes = [CellClass(name) for name in names if name not in RIVA.names]
    classes = [*(RIVA_CLASSES if len(custom_classes) < len(names) else ()), *custom_classes]
    _require_known_classes("--grades", grades, [cell_class.name for cell_class in classes])
    if invalid_grades := sorted({*grades.values()} - {*get_args(Grade)}):
        raise UserError(f"--grades gives {format_list(invalid_grades)}. A grade is normal, low or high.")
    earlier = {cell_class.name: cell_class for cell_class in earlier_classes}
    if not grades and (ungraded := [custom.name for custom in custom_classes if custom.name not in earlier]):
        log_note(
            f"the custom classes {format_list(ungraded, 20)} have the grade normal, so a report will not flag them."
            " --grades CLASS=low or CLASS=high changes that, and --classes FROM=TO maps a class to another"
        )
    grades_by_key = {_get_class_key(name): cast(Grade, grade) for name, grade in grades.items()}
    return tuple(
        replace(cell_class, grade=grades_by_key.get(_get_class_key(cell_class.name), cell_class.grade))
        for cell_class in (earlier.get(default.name, default) for default in classes)
    )


def assign_classes(
    table: pd.DataFrame,
    listed_labels: list[str],
    renames: Mapping[str, str],
    grades: Mapping[str, str],
    earlier_classes: Iterable[CellClass],
) -> tuple[pd.DataFrame, Dataset]:
    """Return `table` with a class id for each "label", or -1 if `renames` excludes it, and a Dataset of the classes.

    Args:
        listed_labels: the format's list of labels, which determines the order of the custom classes.
        renames: the value of --classes.
        grades: the value of --grades.
        earlier_classes: those of an earlier import, whose grades and full names are kept.
    """
    labels = table["label"].replace("", UNCLASSIFIED if (table["label"] != "").any() else TRACK_B_CLASS)
    used_labels = {*labels.unique()}
    numbers_first = sorted(used_labels, key=lambda label: (len(label) if label.isdigit() else math.inf, label))
    ordered_labels = list(dict.fromkeys([*map(clean_name, listed_labels), *numbers_first]))
    _require_known_classes("--classes", renames, ordered_labels)
    names = _get_class_names([label for label in ordered_labels if label in used_labels], renames)
    if not (kept_names := list(dict.fromkeys(filter(None, names.values())))):
        raise UserError("--classes leaves out every annotation. Keep a class.")
    dataset = Dataset(_build_classes(kept_names, grades, earlier_classes))
    class_ids = {label: dataset.names.index(name) if name else -1 for label, name in names.items()}
    return table.assign(**{"class": labels.map(class_ids)}), dataset
