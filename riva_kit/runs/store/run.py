"""The layout of a run directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from riva_kit.data.dataset import DATASET_FILE, Dataset, read_dataset
from riva_kit.data.leaks import Exposure, Leak
from riva_kit.recipes.schema import ENSEMBLE, Recipe, validate_recipe
from riva_kit.runs.store import migrations
from riva_kit.runs.store.manifest import read_run_manifest
from riva_kit.utils.files import read_json

MODELS = "models"
Views = dict[str, dict[str, int]]  # by model and fold
Exposures = dict[str, dict[str, Exposure]]  # by model and fold


class HeldOut(BaseModel):
    """How a run's saved predictions were made."""

    groups: dict[str, list[str]]  # field names, by the fold that held them out or VAL
    views: Views  # Prediction uses the same counts, so that the printed score is that of the submission.
    code: dict[str, str] = {}
    leaks: dict[str, Leak] | None = None  # the held-out fields that are not scored; None if no leak check ran
    has_slides: bool = True  # False if no slide is known, so that the leak check could find only copies
    fusion_exposure: Exposure = Exposure()  # the fields that the folds held out, which fit the fusion
    recovered: Exposures = {}  # for folds that stored no exposure
    is_fine_tuned: bool = False


@dataclass(frozen=True)
class Run:
    """The paths in the run directory `root`, and readers of its small files."""

    root: Path

    @property
    def recipe_file(self) -> Path:
        return self.root / "recipe.json"

    @property
    def dataset_file(self) -> Path:
        return self.root / DATASET_FILE

    @property
    def fusion_file(self) -> Path:
        return self.root / "fusion.json"

    @property
    def appearance_file(self) -> Path:
        """The training fields' magnification and stain. The file is optional."""
        return self.root / "appearance.json"

    @property
    def predictions_directory(self) -> Path:
        return self.root / "predictions"

    @property
    def held_out_file(self) -> Path:
        return self.predictions_directory / "fields.json"

    @property
    def member_scores_file(self) -> Path:
        return self.predictions_directory / "evidence.npz"

    @property
    def held_out_cells_file(self) -> Path:
        """The cells of all held-out fields, including those that only fitted the fusion."""
        return migrations.find_held_out_cells(self) or self.predictions_directory / "held-out.csv"

    @property
    def truth_file(self) -> Path:
        """The cells of the scored fields."""
        return self.predictions_directory / "truth.csv"

    @property
    def baseline_file(self) -> Path:
        """After --from, the base run's predictions for the scored fields."""
        return self.predictions_directory / "baseline.csv"

    def get_predictions_file(self, name: str) -> Path:
        """The held-out predictions of the model `name`, or of ENSEMBLE."""
        return self.predictions_directory / ("" if name == ENSEMBLE else MODELS) / f"{name}.csv"

    def get_model_directory(self, name: str) -> Path:
        return self.root / MODELS / name

    def read_details(self, model: str, fold: str) -> dict[str, Any]:
        """The JSON file that a fold stored with its weights."""
        return read_json(self.get_model_directory(model) / f"{fold}.json")

    def read_recipe(self) -> Recipe:
        """Verify a finished run's top-level files against its manifest, and return its recipe."""
        read_run_manifest(self.root)
        return validate_recipe(read_json(self.recipe_file), str(self.recipe_file))

    def read_dataset(self) -> Dataset:
        return migrations.recover_dataset(self) or read_dataset(self.dataset_file)

    def read_held_out(self) -> HeldOut:
        return HeldOut.model_validate(migrations.migrate_held_out(self, read_json(self.held_out_file)))
