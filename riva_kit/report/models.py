"""A run's models: their scores, their training histories, and the ensemble's gain over the best of them."""

from dataclasses import dataclass

import pandas as pd

from riva_kit.data.boxes import IMAGE
from riva_kit.data.tables import read_predictions
from riva_kit.evaluation.bootstrap import bootstrap_map, compute_interval, get_resampling_unit
from riva_kit.evaluation.thresholds import PredictedFields
from riva_kit.recipes.schema import ENSEMBLE
from riva_kit.runs.store.manifest import RunManifest, StoredScore
from riva_kit.runs.store.results import read_fold_details
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import read_json

# `terms` is a dict of the loss terms. In older runs it is empty, and `steps_per_second` is NaN.
HISTORY_COLUMNS = ["fold", "stage", "step", "loss", "terms", "learning_rate", "steps_per_second"]


@dataclass(frozen=True)
class EnsembleGain:
    best_member: str
    difference: float  # the ensemble's mAP50-95 minus that of `best_member`
    interval: list[float] | None  # None if fewer than two fields have annotations
    resampling_unit: str

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


@dataclass(frozen=True)
class ModelResults:
    scores: dict[str, StoredScore]  # by model, with the ensemble last
    histories: dict[str, pd.DataFrame]  # by model, with HISTORY_COLUMNS
    ensemble_gain: EnsembleGain | None  # None if no member was scored on the ensemble's fields
    incomparable_members: list[str]  # scored on other fields than the ensemble


def _read_history(run: Run, model: str) -> pd.DataFrame:
    """Return the training records of all folds. It is empty for a probe, for format 1, and if the files are missing."""
    records = [
        {"fold": fold, "terms": {}, **record}
        for fold, details in read_fold_details(run, model).items()
        for record in details.get("history") or []
    ]
    return pd.DataFrame(records, columns=HISTORY_COLUMNS)


def read_model_results(run: Run, manifest: RunManifest, held_out: PredictedFields | None) -> ModelResults:
    """`held_out` contains the ensemble's held-out predictions, and is None for a run without scores."""
    scores = manifest.scores
    histories = {name: _read_history(run, name) for name in read_json(run.recipe_file)["models"]}
    if held_out is None or held_out.truth is None:
        return ModelResults(scores, histories, None, [])
    splits = {name: score.on.partition(",")[0] for name, score in scores.items()}  # A remark may follow the comma.
    incomparable = [name for name in scores if splits[name] != splits[ENSEMBLE]]
    if not (members := [name for name in scores if name not in (ENSEMBLE, *incomparable)]):
        return ModelResults(scores, histories, None, incomparable)

    dataset, truth, best_member = held_out.dataset, held_out.truth, max(members, key=lambda name: scores[name].map50_95)
    interval = None
    if truth[IMAGE].nunique() > 1:
        member_predictions = read_predictions(run.get_predictions_file(best_member), dataset)
        ensemble_samples, member_samples = bootstrap_map(dataset, truth, held_out.predictions, member_predictions)
        interval = compute_interval(ensemble_samples - member_samples)
    difference = scores[ENSEMBLE].map50_95 - scores[best_member].map50_95
    gain = EnsembleGain(best_member, difference, interval, get_resampling_unit(dataset, truth))
    return ModelResults(scores, histories, gain, incomparable)
