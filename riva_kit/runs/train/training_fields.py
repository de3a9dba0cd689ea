"""The fields that one fold trains on: its partition, extra labelled fields, and pseudo-labelled fields."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.boxes import CELL_COLUMNS, IMAGE, concat_boxes, create_box_table
from riva_kit.data.dataset import Dataset
from riva_kit.data.fields import Fields
from riva_kit.data.leaks import Exposure
from riva_kit.ensemble.calibration import create_initial_calibration
from riva_kit.inference.parallel import predict_in_parallel
from riva_kit.messages import format_count, format_list, log_info
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.fusion import create_point_fusion, get_members
from riva_kit.runs.networks import Networks, create_ensemble, override_views
from riva_kit.runs.train.data_sources import TrainingInputs

MAX_TEACHER_VIEWS = 2  # Pseudo-labelling counts against the second round's minutes.


def create_pseudo_labels(images: dict[str, Path], teachers: Networks, recipe: Recipe, dataset: Dataset) -> Fields:
    """Label each likely nucleus with its likeliest class. The fusion is unfitted, so no held-out label is used."""
    recipe = recipe.select_models(teachers)
    views = {
        name: dict.fromkeys(folds, min(MAX_TEACHER_VIEWS, recipe.get_view_count(name)))
        for name, folds in teachers.items()
    }
    ensemble = create_ensemble(recipe, dataset, override_views(teachers, views))
    fusion = create_point_fusion(recipe, dataset, create_initial_calibration(get_members(recipe), len(dataset.classes)))

    def label_image(name: str, image: np.ndarray) -> pd.DataFrame:
        nuclei = fusion.fuse(ensemble.predict_member_scores(image))
        cells = nuclei[nuclei.presence >= recipe.pseudo_labels.min_presence]
        xywh = np.column_stack([cells.xy, np.tile(dataset.resolved_box_size, (len(cells), 1))])
        return create_box_table(name, xywh, cells.presence, cells.scores.argmax(1))

    return Fields(images, concat_boxes(predict_in_parallel(label_image, images, "labelling"))[CELL_COLUMNS])


def _add_name_prefix(prefix: str, fields: Fields) -> Fields:
    """Rename `fields` so that they cannot collide with those of the main data."""
    images = {f"{prefix}:{name}": path for name, path in fields.images.items()}
    return Fields(images, fields.cells.assign(**{IMAGE: f"{prefix}:" + fields.cells[IMAGE]}))


@dataclass(frozen=True)
class TrainingFields:
    label: str  # for messages
    train: Fields  # of the main data
    held_out: Fields  # all that this fold's model will predict, to score it or to fit the fusion
    inputs: TrainingInputs

    def collect_fields(self, teachers: Networks, scratch_directory: Path) -> Fields:
        """All fields to train on. `teachers` are of this same fold, so they have not seen its held-out fields."""
        fields = self.train
        for extra, usable_fields in zip(self.inputs.sources.extra, self._extra_fields, strict=True):
            fields += _add_name_prefix(extra.name, extra.rescale_fields(usable_fields, scratch_directory))
        if teachers:
            labelled = create_pseudo_labels(self._unlabelled, teachers, self.inputs.recipe, self.inputs.data.dataset)
            cell_count = format_count(len(labelled.cells), "model-labelled cell")
            log_info(f"{self.label}: {cell_count} in {format_count(len(labelled), 'field')}")
            fields += _add_name_prefix("pseudo_labels", labelled)
        return fields

    def get_exposure(self, include_unlabelled: bool) -> Exposure:
        """The exposure of the result of `collect_fields`. Set `include_unlabelled` if it is given teachers."""
        paths = [path for fields in self._extra_fields for path in fields.images.values()]
        paths += self._unlabelled.values() if include_unlabelled else []
        identities = tuple(self.inputs.sources.identities[path] for path in paths)
        return self.inputs.data.get_exposure(self.train) | Exposure(identities)

    @cached_property
    def _extra_fields(self) -> list[Fields]:
        return [
            extra.fields.select(
                self._exclude_leaks(f"extra.{extra.name}", extra.fields.images, {*extra.fields.cells[IMAGE]})
            )
            for extra in self.inputs.sources.extra
        ]

    @cached_property
    def _unlabelled(self) -> dict[str, Path]:
        images = self.inputs.sources.unlabelled
        return self._exclude_leaks("the unlabelled images", images, images)

    def _exclude_leaks(self, source: str, images: dict[str, Path], annotated_names: Collection[str]) -> dict[str, Path]:
        """A public release may contain a competition's own fields, or other fields of the same slides."""
        identities = {name: self.inputs.sources.identities[path] for name, path in images.items()}
        if leaks := self.inputs.data.get_exposure(self.held_out).find_leaks(identities, annotated_names):
            field_count = format_count(len(leaks), "field")
            log_info(f"{self.label}: excluding {field_count} of {source} on held-out slides: {format_list(leaks)}")
        return {name: path for name, path in images.items() if name not in leaks}
