"""Estimating the steps and epochs of a real run from the speed of a smoke run."""

from typing import Any

import pandas as pd

from riva_kit.runs.store.partitions import get_fold_names
from riva_kit.runs.store.run import Run
from riva_kit.runs.train.schedule import get_fold_seconds


def _format_row(usages: list[dict[str, Any]], real_seconds: float) -> dict[str, str]:
    """A model's row, from the lowest speed and the highest memory use in its folds' `usages`."""
    slowest = min(usages, key=lambda usage: usage.get("steps_per_second", 0))
    gpu_gb = max(usage["peak_gpu_gb"] or 0 for usage in usages)
    ram_gb = max(usage["peak_ram_gb"] for usage in usages)
    memory = {"GPU GB": f"{gpu_gb:.1f}" if gpu_gb else "-", "RAM GB": f"{ram_gb:.1f}"}
    if not (speed := slowest.get("steps_per_second")):
        return {"steps/s": "-", **memory, "real steps": "-", "real epochs": "-"}
    steps = min(speed * real_seconds * slowest["share_of_time"], slowest["most_steps"])
    epochs = steps / slowest["steps_per_epoch"]
    return {"steps/s": f"{speed:.3g}", **memory, "real steps": f"{steps:.0f}", "real epochs": f"{epochs:.1f}"}


def format_forecast(run: Run) -> str:
    """A table of each model's speed and peak memory in the smoke `run`, and of a real fold's steps and epochs."""
    recipe, rows = run.read_recipe(), {}
    for name, config in recipe.models.items():
        usages = [run.read_details(name, fold)["usage"] for fold in get_fold_names(recipe, name)]
        smoke_seconds = get_fold_seconds(recipe, name, recipe.kaggle.devices)
        rows[name] = _format_row(usages, smoke_seconds * recipe.real_minutes[name] / config.minutes)
    return f"Measured for one fold, and what the real minutes will give it:\n{pd.DataFrame(rows).T.to_string()}"
