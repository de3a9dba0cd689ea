"""The fusion that a recipe describes."""

import pandas as pd

from riva_kit.data.dataset import Dataset
from riva_kit.ensemble.calibration import Calibration
from riva_kit.ensemble.members import Members
from riva_kit.ensemble.points import PointFusion
from riva_kit.recipes.schema import Recipe


def get_members(recipe: Recipe) -> Members:
    """Group the recipe's models, with their fusion weights, by role and by whether they have folds."""

    def get_weights(role: str, has_folds: bool) -> dict[str, float]:
        names = (name for name in recipe.get_models_by_role(role) if recipe.models[name].has_folds == has_folds)
        return {name: recipe.get_weight(name) for name in names}

    return Members(
        get_weights("detector", True), get_weights("classifier", True), get_weights("detector", False), recipe.rescorers
    )


def create_point_fusion(recipe: Recipe, dataset: Dataset, calibration: Calibration) -> PointFusion:
    return PointFusion(get_members(recipe), calibration, dataset.resolved_box_size, recipe.fusion.max_rows)


def fuse_boxes(recipe: Recipe, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Fuse each model's box table by Weighted Boxes Fusion."""
    from riva_kit.ensemble.wbf import fuse_weighted_boxes  # Its library takes a second to import.

    weights = [recipe.get_weight(name) for name in tables]
    return fuse_weighted_boxes(list(tables.values()), weights, recipe.fusion.iou, recipe.fusion.floor)
