"""Assigning imported fields to slides, and slides to splits."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from riva_kit.data.boxes import IMAGE
from riva_kit.data.dataset import DEFAULT_SLIDE_PATTERN, Dataset, read_first_dataset
from riva_kit.data.fields import Fields, split_by_slide
from riva_kit.data.slides import find_split, infer_slides_from_directories, infer_slides_from_names
from riva_kit.messages import UserError, format_count, format_list, log_note

SLIDES_PER_VAL_SLIDE = 5


def find_stated_slides(
    paths: list[str], pattern: str | None, annotated_slides: dict[str, str], dataset: Dataset
) -> dict[str, str]:
    """Return the slide of each of `paths`, by `pattern`, `annotated_slides` or the directories; {} if none gives it."""
    if pattern is None:
        pure_paths = {path: PurePosixPath(path) for path in paths}
        return annotated_slides or infer_slides_from_directories(pure_paths, dataset.is_class_name)
    try:
        get_slide = Dataset(slide_pattern=pattern).get_slide
    except ValueError as error:
        raise UserError(f"--slides: {error}.") from error
    if pattern and (unmatched := [path for path in paths if not re.search(pattern, path)]):
        raise UserError(f"--slides {pattern} finds no slide in {format_list(unmatched)}. Correct the pattern.")
    return {path: get_slide(path) for path in paths}


def assign_slides(dataset: Dataset, names: list[str], stated_slides: dict[str, str]) -> Dataset:
    """Return `dataset` with `stated_slides`, or else the slides inferred from `names` if they group any two fields.

    A single slide is recorded too, so that training can detect that val is not independent of train.
    """
    slides = infer_slides_from_names(names, DEFAULT_SLIDE_PATTERN, dataset.is_class_name) | stated_slides
    if not stated_slides and len({*slides.values()}) in (0, len(names)):
        if len(names) > 1:
            log_note("the image paths give no slides, so val's score may be optimistic. Give each slide a directory")
        return replace(dataset, slide_pattern="", slides={})
    dataset = replace(dataset, slide_pattern=DEFAULT_SLIDE_PATTERN, slides={})
    is_redundant = not stated_slides and all(dataset.get_slide(name) == slide for name, slide in slides.items())
    return dataset if is_redundant else replace(dataset, slides=slides)


def _find_source_splits(fields: Fields, image_source: Path, stated_splits: Mapping[Path, str]) -> dict[str, str]:
    """Return the split of each field that `stated_splits` or a directory under `image_source` assigns to one."""
    splits = {
        name: split
        for name, path in fields.images.items()
        if (split := stated_splits.get(path) or find_split(path.relative_to(image_source).parent.as_posix()))
    }
    if len({splits.get(name) for name in fields.images}) < 2:
        return {}
    # If the source has no val split, val is taken from its train split.
    return splits if "val" in splits.values() else {name: "test" for name in splits if splits[name] == "test"}


def _find_earlier_splits(fields: Fields, dataset: Dataset, directory: Path) -> dict[str, str]:
    """Return each field's split in the import in `directory`, first by slide: added images can change field names."""
    by_name = {path.name: split for split in ("train", "val") for path in (directory / "images" / split).glob("[!.]*")}
    by_slide = dict(zip(map(read_first_dataset([directory]).get_slide, by_name), by_name.values(), strict=True))
    splits = {name: by_slide.get(dataset.get_slide(name)) or by_name.get(name) for name in fields.images}
    return {name: split for name, split in splits.items() if split}


def _get_slide_splits(field_splits: Mapping[str, str], dataset: Dataset, origin: str) -> dict[str, str]:
    """Return the split of each slide whose fields agree. `origin` names `field_splits` in the note about the others."""
    slide_splits = defaultdict(set)
    for name, split in field_splits.items():
        slide_splits[dataset.get_slide(name)].add(split)
    if divided := sorted(slide for slide, splits in slide_splits.items() if len(splits) > 1):
        log_note(
            f"{origin} divides {format_count(len(divided), 'slide')} ({format_list(divided)}), which would inflate"
            " the score. Each is now entirely in train or in val"
        )
    return {slide: min(splits) for slide, splits in slide_splits.items() if len(splits) == 1}


def _fill_val(fields: Fields, dataset: Dataset, assigned: Mapping[str, str]) -> dict[str, str]:
    """Return `assigned`, with unassigned labelled slides added until val has about 1 in SLIDES_PER_VAL_SLIDE."""
    labelled = {name: dataset.get_slide(name) for name in fields.cells[IMAGE].unique()}
    splits = [assigned.get(slide) for slide in {*labelled.values()}]
    missing_count = (len(splits) - splits.count("test")) / SLIDES_PER_VAL_SLIDE - splits.count("val")
    if None not in splits or ("val" in splits and missing_count < 0.5):
        return dict(assigned)
    fold_count = min(max(round(splits.count(None) / missing_count), 1), splits.count(None))
    if fold_count == 1 and "train" not in splits:
        return dict(assigned)
    unassigned = fields.select(name for name, slide in labelled.items() if slide not in assigned)
    return {**assigned, **{labelled[name]: "val" for name in split_by_slide(unassigned, fold_count, dataset)[0].images}}


def split_fields(
    fields: Fields, dataset: Dataset, image_source: Path, output_directory: Path, stated_splits: Mapping[Path, str]
) -> dict[str, Fields]:
    """Return train, val and, if the source has one, test. No slide is in two splits, unless it is the only one.

    A slide keeps its split in the source, or else that of the earlier import in `output_directory`. The others
    fill val. `stated_splits` has the split that the annotations state for each source image.
    """
    if len(slides := {*map(dataset.get_slide, fields.images)}) == 1 < len(fields):
        log_note(f"every field is from the slide {min(slides)}, so training gives no score. Import a second slide")
        dataset = replace(dataset, slide_pattern="", slides={})
    source = _get_slide_splits(_find_source_splits(fields, image_source, stated_splits), dataset, "the source's split")
    earlier_field_splits = _find_earlier_splits(fields, dataset, output_directory)
    earlier = _get_slide_splits(earlier_field_splits, dataset, f"{output_directory}'s split")
    preferred = earlier | source
    without_train = {slide: split for slide, split in preferred.items() if split != "train"}
    for assigned in (preferred, without_train, {}):  # Relax the constraints until train and val both have cells.
        slide_splits = _fill_val(fields, dataset, assigned)
        field_splits = {name: slide_splits.get(dataset.get_slide(name), "train") for name in fields.images}
        if {"train", "val"} <= {field_splits[name] for name in fields.cells[IMAGE].unique()}:
            break
    if moved := sorted(slide for slide, split in preferred.items() if slide_splits.get(slide, "train") != split):
        log_note(f"these slides change their split, because train and val both need cells: {format_list(moved)}")
    if moved := sorted(slide for slide, split in earlier.items() if source.get(slide, split) != split):
        log_note(f"the source's split replaces that of the earlier import for {format_list(moved)}")
    return {
        split: fields.select(name for name in fields.images if field_splits[name] == split)
        for split in ("train", "val", "test")
        if split != "test" or "test" in field_splits.values()
    }
