"""The base class of every kind's config, and the protocols that its trained models implement."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from riva_kit.messages import format_count, log_info
from riva_kit.utils.files import compute_sha256, link_or_copy

if TYPE_CHECKING:
    import numpy as np
    import torch

    from riva_kit.data.dataset import Dataset
    from riva_kit.data.fields import Fields
    from riva_kit.data.nuclei import Nuclei
    from riva_kit.training.job import Job
    from riva_kit.training.weights import Geometry, Weights

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Detector(Protocol):
    def detect(self, image: np.ndarray) -> Nuclei:
        """Return the nuclei in an RGB `image` (H, W, 3) of any size. It must be thread-safe."""


class BoxDetector(Detector, Protocol):
    def boxes(self, image: np.ndarray, floor: float) -> np.ndarray:
        """Return (N, 6): centre x and y, width, height, a confidence above `floor`, and the class id."""


class Classifier(Protocol):
    def classify(self, image: np.ndarray, xy: np.ndarray, views: int) -> np.ndarray:
        """Return P(class | cell) (N, classes) at `xy` (N, 2), with up to `views` test-time augmentations."""


@dataclass(frozen=True)
class Needs:
    """The inputs of a model's training, besides the competition's data."""

    models: tuple[str, ...] = ()  # other models of the recipe, passed trained in `job.models`
    pretraining: Literal["sipakmed", "stand-in"] | None = None  # SIPaKMeD's directory is passed in `job.sipakmed`.


def select_classified(fields: Fields, class_count: int) -> Fields:
    """Return the fields in which every cell has a class id below `class_count`."""
    return fields.select(name for name, _, cells in fields if (cells["class"] < class_count).all())


class Section(BaseModel):
    """A table of a recipe. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelConfig(Section):
    """A model kind. Its fields are its recipe keys, and its docstring's first line is its description on Kaggle."""

    role: ClassVar[Literal["detector", "classifier"]]
    gives_boxes: ClassVar[bool] = False  # True: `load` returns a BoxDetector, as Weighted Boxes Fusion requires.
    fine_tunes: ClassVar[bool] = False  # True: `train` starts from `job.start` if that is set.
    start_key: ClassVar[str] = "start"  # the recipe key that names the start weights
    seconds_per_field: ClassVar[float] = 0.5  # prediction time on two CPU cores, reserved for scoring
    libraries: ClassVar[tuple[str, ...]] = ()  # pinned requirements whose versions are part of the code hashes

    kind: str = Field(description="`yolo`, `centre`, `classifier`, or a kind that you added.")
    minutes: Positive = Field(description="Time budget for loading, training and scoring all folds, without downloads.")
    least_minutes: Positive = Field(default=0.1, description="Smallest accepted time budget for one fold.")
    seed: int = Field(default=0, ge=0, description="Random seed.")
    explicit_keys: frozenset[str] = Field(default=frozenset(), exclude=True)  # set by the user, not inherited

    @abstractmethod
    def train(self, job: Job) -> Weights:
        """Train on `job.train` within the budget of `job.clock`."""

    @abstractmethod
    def load(self, weights: Weights, geometry: Geometry, device: torch.device) -> Any:
        """Return the trained model on `device`: a Detector or a Classifier, according to `role`."""

    @classmethod
    def resolve_paths(cls, table: dict[str, Any], base_directory: Path) -> dict[str, Any]:
        """Return a user's recipe `table` with the kind's relative paths resolved against `base_directory`."""
        return table

    def needs(self) -> Needs:
        return Needs()

    def download(self) -> None:
        """Download any pretrained weights into the local cache, or raise a UserError."""

    def check(self) -> None:
        """Raise a UserError if the model cannot be built. It runs before any training, so it must be fast."""

    def settings_for_other_cells(self, cell_scale: float, box_scale: float) -> dict[str, float]:
        """Return the settings that keep a cell's size in the network's input, given the factors by which cell and box
        widths exceed those of the data that the weights were trained on."""
        return {}

    def unused_settings(self) -> set[str]:
        """Return the keys that have no effect, given the others. Changing one does not cause retraining."""
        return set()

    def get_timm_name(self) -> str | None:
        """Return the name that `train` passes to `timm.create_model`, or None if it does not use timm."""
        return None

    def select_training_fields(self, fields: Fields, dataset: Dataset, label: str) -> Fields:
        """Return the `fields` that the model can train on, and log the number of excluded ones under `label`.

        It excludes entire fields, since removing only the unclassified cells would label them as background.
        """
        selected = fields if self.learns_from_unclassified else select_classified(fields, len(dataset.classes))
        if excluded_count := len(fields) - len(selected):
            excluded = format_count(excluded_count, "extra field")
            log_info(f"{label}: excluding {excluded} labelled CELL, since it needs classes")
        return selected

    @property
    def work_limit(self) -> str | None:
        """The limit that is expected to end training before `minutes` does, such as "at most 250 steps"."""
        return None

    @property
    def learns_from_unclassified(self) -> bool:
        """Whether `job.train` may contain cells without a class. Their class id is `job.geometry.class_count`."""
        return False

    @property
    def has_folds(self) -> bool:
        """Whether it trains once per fold. Otherwise it trains once on train and is scored on val."""
        return True

    @property
    def rescores_presence(self) -> bool:
        """Whether a classifier returns P(cell and class), so that each row sums to its estimate of P(cell)."""
        return False

    @property
    def selects_on_held_out(self) -> bool:
        """Whether training reads the fields that it is scored on. The score table then has a caveat."""
        return False

    @property
    def start_file(self) -> Path | None:
        """The path of the start weights, or None if they are not a local file or directory."""
        path = Path(getattr(self, self.start_key, ""))
        return path if path.is_absolute() else None

    @property
    def uploads_start_weights(self) -> bool:
        """Whether a kernel gets the start weights from a private dataset, which `write_start_weights` fills."""
        return self.start_file is not None

    def compute_start_hash(self) -> str | None:
        """Return the hash of the content of `start_file`, or None if it does not exist."""
        return compute_sha256(self.start_file) if self.start_file and self.start_file.is_file() else None

    def write_start_weights(self, path: Path) -> None:
        """Write the start weights as the single file `path`. In a kernel, `start_key` is set to that file."""
        link_or_copy(Path(str(self.start_file)), path)
