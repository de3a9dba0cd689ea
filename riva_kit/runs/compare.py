"""Comparing runs: the settings that differ, the training cost, and the scores on the fields that all held out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from riva_kit.data.boxes import CELL_COLUMNS, IMAGE
from riva_kit.evaluation.bootstrap import (
    ScoreDifference,
    bootstrap_map,
    compute_interval,
    compute_paired_difference,
    get_resampling_unit,
)
from riva_kit.evaluation.metric import Score, compute_coco_score, list_image_names
from riva_kit.evaluation.thresholds import PredictedFields
from riva_kit.messages import UserError, format_columns, format_count, format_list
from riva_kit.recipes.schema import ENSEMBLE, Recipe
from riva_kit.runs.store.manifest import (
    RunManifest,
    is_finished,
    list_caveats,
    list_weights_files,
    read_model_manifest,
    read_run_manifest,
)
from riva_kit.runs.store.results import read_fold_details, read_held_out_predictions
from riva_kit.runs.store.run import Run

MISSING_VALUE = "-"
Column = dict[str, str]  # one run's table cells, by row name


@dataclass(frozen=True, repr=False)
class RunComparison:
    """The result of `compare`. It prints as tables. Each attribute is keyed by the run's path as it was given."""

    runs: dict[str, Run]
    settings: dict[str, Column]  # only those that differ
    costs: dict[str, dict[str, float]]
    # The ensembles' scores on the fields that all runs held out. Empty if the runs cannot be compared.
    scores: dict[str, Score]
    gains: dict[str, ScoreDifference]  # in mAP50-95, over the first run of `scores`
    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _FinishedRun:
    run: Run
    recipe: Recipe
    manifest: RunManifest
    held_out: PredictedFields | None  # None for a run that trained on every labelled field

    @classmethod
    def from_directory(cls, directory: Path) -> "_FinishedRun":
        """`directory` is a run, or a dry run or a Kaggle result, which contains one."""
        run = Run(directory / "run" if is_finished(directory / "run") else directory)
        manifest = read_run_manifest(run.root, verify=False)
        return cls(run, run.read_recipe(), manifest, read_held_out_predictions(run))


def _format_table(title: str, columns: Mapping[str, Column]) -> str:
    row_names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[f"  {name}", *(column.get(name, MISSING_VALUE) for column in columns.values())] for name in row_names]
    return format_columns([[title, *columns], *rows])


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Column:
    """Return `settings` with dotted keys, and with values spelled as in a recipe file."""
    column: Column = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            column |= _flatten_settings(value, f"{prefix}{key}.")
        elif value not in (None, []):
            text = f"{value:.6g}" if isinstance(value, float) else str(value)
            column[f"{prefix}{key}"] = text.lower() if isinstance(value, bool) else text
    return column


def _describe_views(entry: _FinishedRun, model_name: str) -> str:
    """Before format 4, a run that exceeded its time budget stored fewer views than its recipe specifies."""
    if not entry.run.held_out_file.exists():
        return str(entry.recipe.get_view_count(model_name))
    return ", ".join(map(str, sorted({*entry.run.read_held_out().views[model_name].values()})))


def _collect_settings(entry: _FinishedRun, model_names: Sequence[str]) -> Column:
    """Return the recipe, with only the sections of `model_names`, and the other inputs that determine the weights."""
    recipe = entry.recipe
    model_sections = {
        name: config.model_dump(mode="json", exclude={"least_minutes", *config.unused_settings()})
        for name, config in recipe.models.items()
        if name in model_names
    }
    other_sections = recipe.model_dump(mode="json", exclude={"name", "models", "real_minutes"})
    manifests = [read_model_manifest(entry.run.get_model_directory(name), verify=False) for name in recipe.models]
    fingerprints = {value for manifest in manifests for value in (manifest.data, manifest.more_data) if value}
    return {
        "recipe": recipe.name,
        "models": ", ".join(recipe.models),
        **_flatten_settings(model_sections | other_sections),
        **{f"{name}.views used": _describe_views(entry, name) for name in model_sections},
        "data (hash)": ", ".join(sorted(fingerprint[:8] for fingerprint in fingerprints)),
        "riva-kit": entry.manifest.versions["riva-kit"],
    }


def _find_differing_settings(entries: Mapping[str, _FinishedRun]) -> dict[str, Column]:
    model_names = [name for entry in entries.values() for name in entry.recipe.models]
    shared_models = [name for name in model_names if model_names.count(name) > 1]
    columns = {name: _collect_settings(entry, shared_models) for name, entry in entries.items()}

    def is_different(key: str) -> bool:
        """A model's setting is compared among the runs that have the model."""
        model = key.partition(".")[0]
        names = [name for name in entries if model not in shared_models or model in entries[name].recipe.models]
        return len({columns[name].get(key) for name in names}) > 1

    return {name: {key: column[key] for key in column if is_different(key)} for name, column in columns.items()}


def _compute_model_cost(run: Run, model_name: str) -> dict[str, float]:
    """Sum the cost of all folds. A YOLO model counts epochs, and the other kinds count steps."""
    directory = run.get_model_directory(model_name)
    manifest, folds = read_model_manifest(directory, verify=False), list(read_fold_details(run, model_name).values())
    cost = {"folds": len(manifest.folds), "minutes": manifest.seconds / 60}
    for unit in ("steps", "epochs"):
        if folds and all(unit in fold for fold in folds):
            cost[unit] = sum(fold[unit] for fold in folds)
    if speeds := [speed for fold in folds if (speed := fold.get("usage", {}).get("steps_per_second"))]:
        cost["steps per second"] = sum(speeds) / len(speeds)
    elif cost.get("steps") and manifest.seconds:  # Format 1 recorded no speed, so this one includes the startup time.
        cost["steps per second"] = cost["steps"] / manifest.seconds
    paths = [path for path in list_weights_files(directory, manifest.folds) if path.is_file()]
    return cost | {"MB": sum(path.stat().st_size for path in paths) / 1e6}


def _compute_run_cost(entry: _FinishedRun) -> dict[str, float]:
    by_model = {name: _compute_model_cost(entry.run, name) for name in entry.recipe.models}
    totals = {f"total {unit}": sum(cost[unit] for cost in by_model.values()) for unit in ("minutes", "MB")}
    return totals | {f"{name}: {unit}": amount for name, cost in by_model.items() for unit, amount in cost.items()}


def _format_cost(cost: Mapping[str, float]) -> Column:
    return {name: f"{amount:.0f}" if amount >= 100 else f"{amount:.3g}" for name, amount in cost.items()}


def _format_stored_scores(entry: _FinishedRun) -> Column:
    scores = {name: f"{score.map50_95:.4f}" for name, score in entry.manifest.scores.items()}
    if not entry.held_out:
        return scores
    header = {"scored on": entry.manifest.scores[ENSEMBLE].on, "fields": str(len(entry.held_out.fields))}
    return header | {ENSEMBLE: scores[ENSEMBLE]} | scores


def _select_fields(table: pd.DataFrame | None, fields: set[str]) -> pd.DataFrame:
    assert table is not None
    return table[table[IMAGE].isin(fields)]


def _find_relabelled_fields(cells: pd.DataFrame, other_cells: pd.DataFrame) -> list[str]:
    merged = cells[CELL_COLUMNS].round(2).merge(other_cells[CELL_COLUMNS].round(2), "outer", indicator=True)
    return sorted(merged.loc[merged["_merge"] != "both", IMAGE].unique())


def _find_incompatibility(held_out: dict[str, PredictedFields], fields: set[str]) -> str | None:
    """Return the reason why the runs' scores on `fields` cannot be compared, if there is one."""
    (first_name, first), *others = held_out.items()
    for name, other in others:
        if other.dataset.names != first.dataset.names:
            first_classes, other_classes = ", ".join(first.dataset.names), ", ".join(other.dataset.names)
            return f"the runs have different classes: {first_name} has {first_classes}, and {name} has {other_classes}"
    if not fields:
        return "no field was held out by all the runs. Train them with the same folds on the same data"
    truth = _select_fields(first.truth, fields)
    for name, other in others:
        if relabelled_fields := _find_relabelled_fields(truth, _select_fields(other.truth, fields)):
            return f"{first_name} and {name} have different labels for {format_list(relabelled_fields)}"
    return "the fields that all the runs held out have no labelled cells" if truth.empty else None


def _compare_scores(held_out: dict[str, PredictedFields]) -> tuple[dict[str, Score], dict[str, ScoreDifference], str]:
    """Return each ensemble's score on the shared fields, its gain over the first, and the text that shows both."""
    if len(held_out) < 2:
        return {}, {}, "The scores are not compared: fewer than two of the runs have held-out fields."
    fields = set.intersection(*({*predicted.fields} for predicted in held_out.values()))
    if reason := _find_incompatibility(held_out, fields):
        return {}, {}, f"The scores are not compared: {reason}."

    baseline, *other_names = held_out
    dataset, truth = held_out[baseline].dataset, _select_fields(held_out[baseline].truth, fields)
    tables = {name: _select_fields(predicted.predictions, fields) for name, predicted in held_out.items()}
    scores = {name: compute_coco_score(table, truth, dataset.names) for name, table in tables.items()}
    columns = {
        name: {"mAP50-95": f"{score.map50_95:.4f}", "mAP50": f"{score.map50:.4f}"} for name, score in scores.items()
    }
    gains, lines = {}, ["There is no interval, which needs labelled cells in at least two fields."]
    if len(list_image_names(truth)) > 1:
        samples = dict(zip(tables, bootstrap_map(dataset, truth, *tables.values()), strict=True))
        for name, column in columns.items():
            column["95% interval"] = "{:.4f} to {:.4f}".format(*compute_interval(samples[name]))
        for name in other_names:
            difference = scores[name].map50_95 - scores[baseline].map50_95
            gains[name] = compute_paired_difference(difference, samples[name], samples[baseline])
        lines = [f"{name} against {baseline}: {gain}" for name, gain in gains.items()]
        lines.append(f"The intervals resample {get_resampling_unit(dataset, truth)}, the same ones for every run.")
    for name, column in columns.items():
        column |= {f"AP of {class_name}": f"{ap:.4f}" for class_name, ap in scores[name].per_class.items()}
    title = f"On {format_count(len(fields), 'field')} that all held out"
    return scores, gains, "\n".join([_format_table(title, columns), "", *lines])


def compare_runs(directories: Sequence[Path]) -> RunComparison:
    if len({directory.resolve() for directory in directories}) < max(len(directories), 2):
        raise UserError("Give two or more runs to compare, each of them once.")
    entries = {str(directory): _FinishedRun.from_directory(directory) for directory in directories}
    settings = _find_differing_settings(entries)
    costs = {name: _compute_run_cost(entry) for name, entry in entries.items()}
    stored_scores = {name: _format_stored_scores(entry) for name, entry in entries.items()}
    scores, gains, scores_text = _compare_scores(
        {name: entry.held_out for name, entry in entries.items() if entry.held_out}
    )
    sections = [
        _format_table("What differs", settings) if any(settings.values()) else "The recipes and the data are the same.",
        _format_table("Cost of training", {name: _format_cost(cost) for name, cost in costs.items()}),
        _format_table("Stored mAP50-95", stored_scores) if any(stored_scores.values()) else "",
        scores_text,
        "\n".join(f"{name}: {caveat}" for name, entry in entries.items() for caveat in list_caveats(entry.manifest)),
    ]
    runs = {name: entry.run for name, entry in entries.items()}
    return RunComparison(runs, settings, costs, scores, gains, "\n\n".join(filter(None, sections)))
