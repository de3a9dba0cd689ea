"""Locating the competition's files in a directory, independently of how the archive was extracted."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from riva_kit.data.boxes import IMAGE
from riva_kit.data.dataset import Dataset, read_first_dataset
from riva_kit.data.images import SPLIT_NAME, index_images_by_name, is_image, list_images
from riva_kit.data.names import clean_name
from riva_kit.data.tables import read_columns
from riva_kit.messages import UserError, format_list, log_note

SPLITS = ("train", "val")
LAYOUT_DIRECTORY_NAMES = {"images", "annotations", *SPLITS, "test", "test_final"}
SYNTHETIC_MARKER = "SYNTHETIC.txt"
DEFAULT_SEARCH_DEPTH = 4  # Kaggle's mounts can be too large to search completely.
MAX_SEARCH_DEPTH = 32  # Symbolic links can form a cycle.


def walk_directories(root: Path, depth: int = DEFAULT_SEARCH_DEPTH) -> Iterator[Path]:
    """Yield `root` and the directories that are not hidden, up to `depth` levels below it, in sorted order."""
    yield root
    if depth:
        for child in sorted(root.iterdir()):
            if not child.name.startswith((".", "__MACOSX")) and not is_image(child) and child.is_dir():
                yield from walk_directories(child, depth - 1)


def _has_images(directory: Path) -> bool:
    return any(map(is_image, directory.iterdir()))


def _filter_by_name(paths: list[Path], name: str) -> list[Path]:
    return [path for path in paths if path.name.lower() == name]


@dataclass(frozen=True)
class Layout:
    """The CSV files and the image directories under `root`."""

    root: Path
    csv_paths: list[Path]
    image_directories: list[Path]

    @classmethod
    def from_directory(cls, directory: Path) -> "Layout":
        """Search `directory`, or the download that contains it."""
        if not directory.is_dir():
            raise UserError(
                f"{directory} is not a directory. Give the unpacked competition data (`riva kaggle download`)."
            )
        root = directory.absolute()
        ancestors = list(takewhile(lambda path: path.name.lower() in LAYOUT_DIRECTORY_NAMES, [root, *root.parents]))
        if ancestors and ancestors[-1].name.lower() in ("images", "annotations"):
            root = ancestors[-1].parent
        directories = list(walk_directories(root))
        csv_paths = [path for parent in directories for path in sorted(parent.glob("*.[cC][sS][vV]"))]
        return cls(root, csv_paths, list(filter(_has_images, directories)))

    def _require_one(self, matches: list[Path], description: str) -> Path:
        if not matches:
            raise UserError(f"{self.root} contains no {description}. Give the directory with annotations/ and images/.")
        if len(matches) > 1:
            raise UserError(
                f"{self.root} contains more than one {description}: {format_list(matches)}."
                " Give the directory of one copy."
            )
        return matches[0]

    def get_annotation_path(self, split: str) -> Path:
        return self._require_one(_filter_by_name(self.csv_paths, f"{split}.csv"), f"{split}.csv")

    def get_image_directory(self, split: str) -> Path:
        return self._require_one(_filter_by_name(self.image_directories, split), f"{split} image directory")

    @property
    def has_val(self) -> bool:
        """False if val has neither images nor rows, as when one field was imported."""
        has_images = bool(_filter_by_name(self.image_directories, "val"))
        return has_images or not read_columns(self.get_annotation_path("val"), [IMAGE]).empty

    @property
    def sample_submission(self) -> Path | None:
        matches = _filter_by_name(self.csv_paths, "sample_submission.csv")
        return self._require_one(matches, "sample_submission.csv") if matches else None

    def read_dataset(self) -> Dataset:
        """Read the dataset.toml in the directory of train.csv or in an ancestor up to `root`. Defaults to RIVA."""
        ancestors = [parent for path in _filter_by_name(self.csv_paths, "train.csv") for parent in path.parents]
        return read_first_dataset(path for path in [*ancestors, self.root] if path.is_relative_to(self.root))

    @property
    def is_download(self) -> bool:
        """Whether this is a competition's data, as opposed to plain directories of images."""
        has_csv = any(path.name.lower() in ("train.csv", "sample_submission.csv") for path in self.csv_paths)
        return has_csv or bool(_filter_by_name(self.image_directories, "train"))

    @property
    def test_directories(self) -> list[Path]:
        return [path for path in self.image_directories if "test" in path.name.lower() and path != self.root]

    @property
    def is_synthetic(self) -> bool:
        return (self.root / SYNTHETIC_MARKER).exists()

    def find_test_directory(self, pattern: str | None = None) -> Path:
        """The directory that matches `pattern`, the only test directory, or the one of the sample submission."""
        if pattern:
            matches = [path for path in self.image_directories if path.match(pattern)]
            return self._require_one(matches, f"image directory {pattern}")
        candidates = self.test_directories
        if len(candidates) > 1 and (sample_path := self.sample_submission):
            expected_names = {clean_name(name) for name in read_columns(sample_path, [IMAGE])[IMAGE].dropna()}
            candidates = [path for path in candidates if expected_names <= list_images(path).keys()] or candidates
        if len(candidates) > 1:
            names = format_list(path.relative_to(self.root) for path in candidates)
            raise UserError(
                f"{self.root} contains several test directories: {names}. Choose one with --test-folder NAME."
            )
        return self._require_one(candidates, "test image directory")


def list_image_paths_recursively(root: Path) -> list[Path]:
    return [path for directory in walk_directories(root, MAX_SEARCH_DEPTH) for path in list_images(directory).values()]


def list_images_recursively(root: Path) -> dict[str, Path]:
    """The images under `root` by file name. If two file names are equal, all keys are paths relative to `root`."""
    paths = list_image_paths_recursively(root)
    has_unique_names = len({clean_name(path.name) for path in paths}) == len(paths)
    return index_images_by_name(paths, None if has_unique_names else root)


def _has_test_split(root: Path) -> bool:
    """Whether the images under `root` are divided into splits that include test, not into slides or patients."""
    splits = [
        {match["split"].lower() for match in map(SPLIT_NAME.fullmatch, path.relative_to(root).parts) if match}
        for path in filter(_has_images, walk_directories(root))
    ]
    return all(splits) and any("test" in names for names in splits)


def is_plain_image_source(path: Path) -> bool:
    """Whether `path` is one image, or a directory tree of images that contains no competition data."""
    if path.is_file():
        return is_image(path)
    if list_images(path):
        return not any((path / name).is_dir() for name in ("annotations", "train"))
    layout = Layout.from_directory(path)
    return bool(layout.image_directories) and not layout.is_download and not _has_test_split(path)


def find_images(path: Path, test_folder: str | None = None) -> dict[str, Path]:
    """The images to predict, by name: one image, the test images of a download, or all images under a directory.

    `test_folder` is the value of `--test-folder`.
    """
    if path.is_file() and is_image(path):
        return index_images_by_name([path])
    if not path.is_dir():
        raise UserError(f"{path} is neither an image nor a directory. Check the path.")
    if is_plain_image_source(path) and (list_images(path) or not test_folder):
        return list_images_recursively(path)
    layout = Layout.from_directory(path)
    if (top_level_images := list_images(path)) and not test_folder:
        raise UserError(
            f"{path} contains a competition's data, and beside it {format_list(top_level_images)}. Name the test"
            " directory with --test-folder NAME, or move those images into a separate directory."
        )
    if test_folder or layout.is_download or _has_test_split(path):
        has_one_directory = len(layout.image_directories) == 1 and not test_folder
        path = layout.image_directories[0] if has_one_directory else layout.find_test_directory(test_folder)
        log_note(f"taking the images in {path}")
    if images := list_images_recursively(path):
        return images
    raise UserError(f"{path} contains no PNG, JPEG, BMP or TIFF images. Check the path.")


def find_sample_submission(path: Path) -> Path | None:
    """The sample submission of the download that is or contains `path`, if any."""
    if path.is_file():
        return None
    is_in_download = path.absolute().parent.name.lower() == "images"
    return Layout.from_directory(path).sample_submission if is_in_download or not is_plain_image_source(path) else None
