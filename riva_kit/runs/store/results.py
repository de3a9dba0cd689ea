"""Reading a finished run's held-out predictions, and the details of its folds."""

from typing import Any

from riva_kit.data.tables import read_cells, read_predictions
from riva_kit.evaluation.thresholds import PredictedFields
from riva_kit.recipes.schema import ENSEMBLE
from riva_kit.runs.store.manifest import read_model_manifest, read_run_manifest
from riva_kit.runs.store.migrations import migrate_truth
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import read_json
from riva_kit.utils.output_directory import resolve_listed_path


def read_held_out_predictions(run: Run) -> PredictedFields | None:
    """The ensemble's saved predictions with the cells of their fields, or None if the run has no score."""
    if ENSEMBLE not in read_run_manifest(run.root, verify=False).scores:
        return None
    dataset = run.read_dataset()
    predictions = read_predictions(run.get_predictions_file(ENSEMBLE), dataset)
    return PredictedFields(dataset, predictions, migrate_truth(read_cells(run.truth_file, dataset), predictions))


def read_fold_details(run: Run, model: str) -> dict[str, dict[str, Any]]:
    """The details of each fold of `model`, by fold. A fold whose file is missing is omitted."""
    directory = run.get_model_directory(model)
    folds = read_model_manifest(directory, verify=False).folds
    files = {fold: resolve_listed_path(directory, f"{fold}.json") for fold in folds}
    return {fold: read_json(path) for fold, path in files.items() if path.is_file()}
