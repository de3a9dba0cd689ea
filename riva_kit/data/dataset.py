"""The description of a data set: its classes, its box size, and how its fields group into slides."""

import json
import re
import tomllib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal

from riva_kit.data.names import split_path
from riva_kit.data.slides import infer_slides_from_directories, infer_slides_from_names
from riva_kit.data.text import read_text
from riva_kit.messages import UserError
from riva_kit.utils.files import write_text

DATASET_FILE = "dataset.toml"
TRACK_B_CLASS = "CELL"  # Track B has this one class, with id 0.
MAX_PARENT_LEVELS = 4  # from DATA/images/images/val/field.png to DATA
DEFAULT_SLIDE_PATTERN = "^(.+)_"
Grade = Literal["normal", "low", "high"]


@dataclass(frozen=True)
class CellClass:
    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str
    full_name: str = ""
    grade: Grade = "normal"


RIVA_CLASSES = (
    CellClass("NILM", "Negative for intraepithelial lesion or malignancy"),
    CellClass("ENDO", "Endocervical cell"),
    CellClass("INFL", "Inflammatory cell"),
    CellClass("ASCUS", "Atypical squamous cells of undetermined significance", "low"),
    CellClass("LSIL", "Low-grade squamous intraepithelial lesion", "low"),
    CellClass("HSIL", "High-grade squamous intraepithelial lesion", "high"),
    CellClass("ASCH", "Atypical squamous cells, cannot exclude a high-grade lesion", "high"),
    CellClass("SCC", "Squamous cell carcinoma", "high"),
)


# Aliases of the Bethesda classes, in addition to the names and full names above.
BETHESDA_SPELLINGS = {
    "NILM": ("Negative for intraepithelial lesion", "Negative for intraepithelial lesions or malignancy"),
    "ENDO": ("Endocervical", "Endocervical cells"),
    "INFL": ("Inflammatory", "Inflammatory cells"),
    "ASCUS": ("Atypical squamous cell of undetermined significance",),
    "LSIL": ("LGSIL", "Low-grade SIL"),
    "HSIL": ("HGSIL", "High-grade SIL"),
    "ASCH": (
        "Atypical squamous cells, cannot exclude HSIL",
        "Atypical squamous cells, cannot exclude high-grade squamous intraepithelial lesion",
        "Atypical squamous cells, cannot exclude a high-grade squamous intraepithelial lesion",
    ),
    "SCC": ("SqCC", "Squamous carcinoma"),
}


def normalize_class_name(name: str) -> str:
    """Normalise the case, spaces, hyphens and Unicode form of `name`. They never distinguish two classes."""
    return unicodedata.normalize("NFC", re.sub(r"[\s_-]", "", name).upper())


def find_bethesda_class(name: str) -> str | None:
    """RIVA's name for the Bethesda class that `name` spells, also as "Long name (SHORT)", or None."""

    def strip_punctuation(text: str) -> str:
        return re.sub(r"[.,\u2010-\u2015]", "", normalize_class_name(text))

    names_by_spelling = {
        strip_punctuation(spelling): cell_class.name
        for cell_class in RIVA_CLASSES
        for spelling in (cell_class.name, cell_class.full_name, *BETHESDA_SPELLINGS[cell_class.name])
    }
    matches = {names_by_spelling.get(strip_punctuation(part)) for part in re.split(r"[()]", name) if part.strip()}
    return matches.pop() if len(matches) == 1 else None


@dataclass(frozen=True)
class Dataset:
    """Every setting defaults to RIVA's. A class's id is its position in `classes`."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    classes: tuple[CellClass, ...] = RIVA_CLASSES
    box_size: tuple[float, float] | None = None  # None means the median of the training annotations.
    # Group 1 is a name's slide. A field that does not match is a group by itself. With None, the slides are inferred.
    slide_pattern: str | None = None
    microns_per_pixel: float | None = None  # the width of a pixel on the slide, if known
    slides: dict[str, str] = field(default_factory=dict, hash=False)  # by image name; overrides the pattern

    def __post_init__(self) -> None:
        spellings = {normalize_class_name(name) for name in self.names} - {""}
        if not spellings or len(spellings) < len(self.classes):
            raise ValueError("classes must not be empty, and each class needs a unique name")
        if self.box_size and min(self.box_size) <= 0:
            raise ValueError("box_size must be a positive width and height")
        if self.microns_per_pixel is not None and self.microns_per_pixel <= 0:
            raise ValueError("microns_per_pixel must be positive")
        try:
            group_count = re.compile(self.slide_pattern or "").groups
        except re.error as error:
            raise ValueError(f"slide_pattern is not a regular expression ({error})") from error
        if self.slide_pattern and not group_count:
            raise ValueError("slide_pattern needs a capture group around the slide's name, as in '^(.+)_'")

    @property
    def names(self) -> list[str]:
        return [cell_class.name for cell_class in self.classes]

    @property
    def resolved_box_size(self) -> tuple[float, float]:
        """The box size of loaded data or of a run, for which it is never None."""
        assert self.box_size is not None
        return self.box_size

    def get_grade_class_ids(self, grade: Grade) -> list[int]:
        return [class_id for class_id, cell_class in enumerate(self.classes) if cell_class.grade == grade]

    def get_class_id(self, name: str) -> int:
        """The id of the class `name`, ignoring case, spaces and hyphens; -1 for an unknown class."""
        ids = {TRACK_B_CLASS: 0} | {
            normalize_class_name(class_name): class_id for class_id, class_name in enumerate(self.names)
        }
        return ids.get(normalize_class_name(name), -1)

    def is_class_name(self, name: str) -> bool:
        return (
            normalize_class_name(name) in map(normalize_class_name, self.names) or find_bethesda_class(name) is not None
        )

    @property
    def effective_slide_pattern(self) -> str:
        return DEFAULT_SLIDE_PATTERN if self.slide_pattern is None else self.slide_pattern

    def get_slide(self, image: str) -> str:
        """The group of `image` that folds and intervals keep together. No prediction may depend on its name.

        Call it on the result of `for_files`, `for_images` or `for_training`: the slides depend on the set of names.
        """
        match = re.search(pattern, image) if (pattern := self.effective_slide_pattern) else None
        return self.slides.get(image) or (match and match[1]) or image

    def _get_groups(self, images: Iterable[str]) -> set[frozenset[str]]:
        groups = defaultdict(set)
        for image in images:
            groups[self.get_slide(image)].add(image)
        return {*map(frozenset, groups.values())}

    def _drop_single_slide(self, images: Iterable[str]) -> "Dataset":
        """Make each field a group if all `images` have one slide, as names such as img_001.png do."""
        if len(self._get_groups(images)) < 2:
            return replace(self, slide_pattern="", slides={})
        return replace(self, slide_pattern=self.effective_slide_pattern)

    def for_files(self, images: Mapping[str, PurePath]) -> "Dataset":
        """A copy with the slides of `images`. If they give none, `slide_pattern` is empty and each field is a group.

        The precedence is: a custom `slide_pattern`, one directory per slide, `slides`, the file names.
        """
        pattern = self.effective_slide_pattern
        if pattern not in (DEFAULT_SLIDE_PATTERN, ""):
            return self._drop_single_slide(images)
        slides = infer_slides_from_directories(images, self.is_class_name)
        if not slides:
            slides = infer_slides_from_names(images, pattern, self.is_class_name)
            slides |= {name: self.slides[name] for name in images if name in self.slides}
        if not slides:
            return replace(self, slide_pattern="", slides={})
        stated = replace(self, slide_pattern=DEFAULT_SLIDE_PATTERN)
        is_redundant = all(stated.get_slide(name) == slide for name, slide in slides.items())
        return (stated if is_redundant else replace(stated, slides=self.slides | slides))._drop_single_slide(images)

    def for_images(self, images: Iterable[str]) -> "Dataset":
        """`for_files` for the names in a table, which may start with directories."""
        return self.for_files({name: PurePosixPath(*split_path(name)) for name in images})

    def for_training(self, train_images: Collection[str], val_images: Collection[str]) -> "Dataset":
        """A copy with the slides by which folds are split.

        A stated `slide_pattern` is applied literally, so that the folds of a stored run stay as they are. `slides`
        gains entries only if the inferred groups differ from the pattern's, and then enters the data's fingerprint.
        """
        images, literal = [*train_images, *val_images], self._drop_single_slide(train_images)
        inferred = self.for_images(images) if self.slide_pattern is None else literal
        if inferred._get_groups(images) == literal._get_groups(images) or len(inferred._get_groups(train_images)) < 2:
            return literal
        return replace(inferred, slides={name: inferred.get_slide(name) for name in images})


RIVA = Dataset()


def read_dataset(path: Path) -> Dataset:
    """Read a dataset.toml. `path` is the file or its directory."""
    from pydantic import TypeAdapter, ValidationError  # Commands on RIVA's data start without it.

    path = path / DATASET_FILE if path.is_dir() else path
    try:
        return TypeAdapter(Dataset).validate_python(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        problem = (
            "unknown key" if "keyword" in first_error["type"] else first_error["msg"].removeprefix("Value error, ")
        )
        key = ".".join(map(str, first_error["loc"]))
        raise UserError(f"{path}: {key and key + ': '}{problem}. See docs/data.md.") from error


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Write `dataset` as a TOML file that `read_dataset` reads back unchanged."""

    def format_value(value: object) -> str:
        """JSON and TOML have the same syntax for these values."""
        return json.dumps(value, ensure_ascii=False)

    def format_table(settings: dict[str, object]) -> str:
        return "".join(f"{key} = {format_value(value)}\n" for key, value in settings.items())

    settings = {key: value for key, value in asdict(dataset).items() if value is not None}
    tables = [f"\n[[classes]]\n{format_table(cell_class)}" for cell_class in settings.pop("classes")]
    if slides := settings.pop("slides"):
        tables.append("\n[slides]\n" + format_table({format_value(image): slide for image, slide in slides.items()}))
    write_text(path, format_table(settings) + "".join(tables))


def _find_first_dataset_file(directories: Iterable[Path]) -> Path | None:
    return next((path for directory in directories if (path := directory / DATASET_FILE).is_file()), None)


def find_nearest_dataset_file(*paths: Path) -> Path | None:
    """The dataset.toml of the data or run directory that is or contains one of `paths`, in the order of `paths`."""
    starts = [path if path.is_dir() else path.parent for path in map(Path.resolve, paths)]
    return _find_first_dataset_file(
        parent for start in starts for parent in [start, *start.parents][:MAX_PARENT_LEVELS]
    )


def read_first_dataset(directories: Iterable[Path]) -> Dataset:
    """Read the dataset.toml of the first of `directories` that has one. Defaults to RIVA's description."""
    return read_dataset(path) if (path := _find_first_dataset_file(directories)) else RIVA


def read_nearest_dataset(*paths: Path) -> Dataset:
    """Read the file that `find_nearest_dataset_file` returns. Defaults to RIVA's description."""
    return read_dataset(path) if (path := find_nearest_dataset_file(*paths)) else RIVA
