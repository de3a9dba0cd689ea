"""Loading a run's trained networks."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from riva_kit.data.dataset import Dataset
from riva_kit.inference.ensemble import Ensemble, FoldModel
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.store.manifest import read_model_manifest
from riva_kit.runs.store.run import Run, Views
from riva_kit.training.precision import list_devices
from riva_kit.training.weights import load_weights

Networks = dict[str, dict[str, FoldModel]]  # by model and fold


def load_network(recipe: Recipe, name: str, model_directory: Path, fold: str, device: torch.device) -> FoldModel:
    weights, geometry = load_weights(model_directory / fold)
    return FoldModel(recipe.models[name].load(weights, geometry, device), geometry, recipe.get_view_count(name))


def load_networks(run: Run, recipe: Recipe, max_folds: int | None = None, verify: bool = True) -> Networks:
    """Load every model's folds, distributed round-robin over all devices. `verify` checks the weights' hashes."""
    networks, devices = {}, itertools.cycle(list_devices())
    for name in recipe.models:
        directory = run.get_model_directory(name)
        folds = read_model_manifest(directory, verify=verify).folds[:max_folds]
        networks[name] = {fold: load_network(recipe, name, directory, fold, next(devices)) for fold in folds}
    return networks


def override_views(networks: Networks, views: Views) -> Networks:
    """Return `networks` with the number of test-time augmentations that `views` gives each fold."""
    return {
        name: {fold: replace(network, views=views[name][fold]) for fold, network in folds.items()}
        for name, folds in networks.items()
    }


def create_ensemble(recipe: Recipe, dataset: Dataset, networks: Mapping[str, Mapping[str, FoldModel]]) -> Ensemble:
    def select_by_role(role: str) -> dict[str, list[FoldModel]]:
        return {name: list(networks[name].values()) for name in recipe.get_models_by_role(role) if name in networks}

    return Ensemble(
        detectors=select_by_role("detector"),
        classifiers=select_by_role("classifier"),
        weights={name: recipe.get_weight(name) for name in networks},
        rescorers=recipe.rescorers,
        adaptive_views=recipe.fusion.adaptive_views,
        normal_classes=dataset.get_grade_class_ids("normal"),
    )
