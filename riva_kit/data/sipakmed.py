"""SIPaKMeD: the `--sipakmed` option, and the layout of one directory per class with one contour file per nucleus."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from riva_kit.data.boxes import CELL_COLUMNS, XYWH, from_xyxy
from riva_kit.data.fields import Fields
from riva_kit.data.images import list_images, read_image
from riva_kit.data.layout import walk_directories
from riva_kit.data.text import read_text
from riva_kit.messages import UserError
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.files import compute_sha256

KAGGLE_DATASET = "prahladmehandiratta/cervical-cancer-largest-dataset-sipakmed"
CLASSES = ("Dyskeratotic", "Koilocytotic", "Metaplastic", "Parabasal", "Superficial-Intermediate")
STAND_IN = "stand-in"  # The value of `--sipakmed` and `pretrain_on` that substitutes the training fields.
STAND_IN_CAVEAT = "The training fields stood in for SIPaKMeD."
STAND_IN_CLASS_IDS = (4, 2, 3, 1, 1, 0, 0, 0)  # An index into CLASSES for each training class id, modulo 8.
DOWNLOAD_HINT = (
    f"Get it with `kaggle datasets download --unzip {KAGGLE_DATASET}` and pass --sipakmed DIR,"
    f" or pass --sipakmed {STAND_IN} to pretrain on the training fields instead."
)


@dataclass(frozen=True)
class SipakmedSource:
    """The value of `--sipakmed`: STAND_IN, a directory for local commands, or a dataset for Kaggle commands."""

    option: str | None = None

    @property
    def is_stand_in(self) -> bool:
        return self.option == STAND_IN

    @property
    def directory(self) -> Path | None:
        """The local directory, or None if the option is omitted or STAND_IN."""
        return None if self.option is None or self.is_stand_in else Path(self.option)

    def get_kaggle_dataset(self) -> str:
        """The dataset to attach to a kernel, as OWNER/SLUG. Defaults to KAGGLE_DATASET."""
        if not self.option or self.is_stand_in:
            return KAGGLE_DATASET
        if not re.fullmatch(r"[\w-]+/[\w-]+", self.option, re.ASCII):
            raise UserError(
                f"On Kaggle --sipakmed is a dataset, such as {KAGGLE_DATASET}, or {STAND_IN}; not {self.option}."
            )
        return self.option


def _list_fields(root: Path) -> list[tuple[Path, int]]:
    """The path and class id of each field. The CROPPED directories contain single cells and are skipped."""
    class_ids = {f"im_{name}".lower(): class_id for class_id, name in enumerate(CLASSES)}
    candidates = walk_directories(root) if root.is_dir() else ()
    directories = {path: class_ids[path.name.lower()] for path in candidates if path.name.lower() in class_ids}
    if missing := [name for class_id, name in enumerate(CLASSES) if class_id not in directories.values()]:
        raise UserError(f"{root} is not a complete SIPaKMeD: it has no directory im_{missing[0]}. {DOWNLOAD_HINT}")
    return [(path, class_id) for directory, class_id in directories.items() for path in list_images(directory).values()]


def require_sipakmed(directory: Path | None, model_name: str) -> Path:
    """Return `directory`, or raise UserError if it is None or lacks a class."""
    if directory is None:
        raise UserError(f"{model_name} is pretrained on SIPaKMeD. {DOWNLOAD_HINT}")
    _list_fields(directory)
    return directory


def _read_nucleus_boxes(image_path: Path) -> np.ndarray:
    """The bounding box of each nucleus contour, as xywh (N, 4)."""
    xyxy = []
    for contour_path in sorted(image_path.parent.glob(f"{image_path.stem}_nuc*.dat")):
        try:
            points = np.array(read_text(contour_path).replace(",", " ").split(), dtype=float).reshape(-1, 2)
            xyxy.append([*points.min(0), *points.max(0)])
        except ValueError as error:
            raise UserError(f"{contour_path} is not a list of x,y points. Download SIPaKMeD again.") from error
    if not xyxy:
        raise UserError(f"{image_path} has no nucleus contours ({image_path.stem}_nuc01.dat). {DOWNLOAD_HINT}")
    return from_xyxy(np.array(xyxy))


def read_sipakmed(root: Path) -> Fields:
    """Read the fields, with one box per nucleus. An image stored under several classes becomes one field."""
    entries = _list_fields(root)
    file_hashes = map_in_threads(compute_sha256, (path for path, _ in entries), "SIPaKMeD")
    entries_by_hash = defaultdict(list)
    for entry, file_hash in zip(entries, file_hashes, strict=True):
        entries_by_hash[file_hash].append(entry)
    images, rows = {}, []
    for duplicates in entries_by_hash.values():
        first_path, first_class_id = duplicates[0]
        name = f"{CLASSES[first_class_id]}_{first_path.name}"  # File numbers repeat across classes.
        images[name] = first_path
        rows += [(name, *box, class_id) for path, class_id in duplicates for box in _read_nucleus_boxes(path)]
    return Fields(images, pd.DataFrame(rows, columns=CELL_COLUMNS).drop_duplicates())


def write_stand_in(fields: Fields, root: Path) -> Path:
    """Write `fields` in SIPaKMeD's layout and return `root`. Each box becomes its inscribed ellipse."""
    directories = [root / f"im_{name}" / f"im_{name}" for name in CLASSES]
    for directory in directories:
        directory.mkdir(parents=True)
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
    for field_number, (_, source_path, cells) in enumerate(fields, 1):
        saved_path = None
        for class_id, group in cells.groupby(np.take(STAND_IN_CLASS_IDS, cells["class"].to_numpy(int), mode="wrap")):
            image_path = directories[class_id] / f"{field_number:03}.bmp"
            if saved_path:
                os.link(saved_path, image_path)
            else:
                Image.fromarray(read_image(source_path)).save(saved_path := image_path)
            for cell_number, box in enumerate(group[XYWH].to_numpy(), 1):
                contour = box[:2] + unit_circle * box[2:] / 2
                np.savetxt(image_path.with_name(f"{image_path.stem}_nuc{cell_number:02}.dat"), contour, "%.2f", ",")
    return root


def read_pretraining_fields(
    pretrain_on: str, directory: Path | None, training_fields: Fields, scratch_directory: Path
) -> Fields:
    """Read SIPaKMeD from `directory`, or convert `training_fields` to its classes if `pretrain_on` is STAND_IN."""
    if pretrain_on == STAND_IN:
        return read_sipakmed(write_stand_in(training_fields, scratch_directory / "bmp"))
    return read_sipakmed(require_sipakmed(directory, "The model"))
