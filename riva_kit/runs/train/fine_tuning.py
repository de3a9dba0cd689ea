"""`riva train --from RUN`: each fold's initial weights, and the fields that those were trained on."""

from dataclasses import dataclass
from pathlib import Path

from riva_kit.data.check import Data
from riva_kit.data.leaks import Exposure
from riva_kit.messages import UserError
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.adjuster import estimate_median_scale
from riva_kit.runs.store.exposure import read_exposure
from riva_kit.runs.store.manifest import read_model_manifest
from riva_kit.runs.store.partitions import get_fold_names
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import compute_digest


@dataclass(frozen=True)
class BaseRun:
    """A finished run whose weights are fine-tuned."""

    run: Run
    recipe: Recipe
    scale: float | None = None  # --scale: the new data's cell size divided by the run's

    @classmethod
    def from_directory(cls, directory: Path, scale: float | None = None) -> "BaseRun":
        return cls(Run(directory), Run(directory).read_recipe(), scale)

    def _require_compatible(self, recipe: Recipe) -> None:
        """Each model must find weights of its name and kind, so that none silently trains from scratch."""
        for name in map(recipe.get_first_round_model, recipe.models):
            config, base_config = recipe.models[name], self.recipe.models.get(name)
            if base_config is None or base_config.kind != config.kind:
                raise UserError(
                    f"{self.run.root} has no {config.kind} model named {name} to start from. It has"
                    f" {', '.join(self.recipe.models)}. Omit --recipe to fine-tune those."
                )
            if not config.fine_tunes:
                raise UserError(f"A {config.kind} model cannot start from trained weights. See docs/extending.md.")
            if getattr(config, config.start_key, None) != getattr(base_config, base_config.start_key, None):
                raise UserError(f"{name} has another {config.start_key} than in {self.run.root}. Do not change it.")
            read_model_manifest(self.run.get_model_directory(name))

    def adapt_recipe(self, recipe: Recipe, data: Data) -> Recipe:
        """`recipe`, set to resize `data`'s cells to the size that the weights know. Keys that the user set are kept."""
        self._require_compatible(recipe)
        images = data.train.images.values()
        cell_scale = self.scale or estimate_median_scale(self.run, images, data.dataset.microns_per_pixel)
        box_scale = data.dataset.resolved_box_size[0] / self.run.read_dataset().resolved_box_size[0]
        models = {}
        for name, config in recipe.models.items():
            base_config = self.recipe.models[recipe.get_first_round_model(name)]
            settings = base_config.settings_for_other_cells(cell_scale, box_scale)
            updates = {key: value for key, value in settings.items() if key not in config.explicit_keys}
            models[name] = config.model_copy(update=updates)
        return recipe.model_copy(update={"models": models})

    def compute_fingerprint(self, model_name: str) -> str:
        return compute_digest(read_model_manifest(self.run.get_model_directory(model_name), verify=False).files)

    def get_weights_stem(self, model_name: str, fold_name: str) -> Path:
        """The weights of `fold_name`, which on the same data held out the same fields; or else of the first fold."""
        fold_names = get_fold_names(self.recipe, model_name)
        return self.run.get_model_directory(model_name) / (fold_name if fold_name in fold_names else fold_names[0])

    def read_exposure(self, model_name: str, fold_name: str, data: Data) -> Exposure:
        """The fields that the weights of `get_weights_stem` were trained on."""
        folds = {model_name: [self.get_weights_stem(model_name, fold_name).name]}
        return read_exposure(self.run, self.recipe, folds, data, self.run.read_held_out().recovered)
