import re

import pytest

from riva_kit.messages import UserError
from riva_kit.models import ModelConfig, Needs, register
from riva_kit.models._registry import get_kind, list_kinds
from riva_kit.models.centre import CentreConfig
from riva_kit.recipes.loader import load_recipe
from riva_kit.recipes.schema import validate_recipe
from riva_kit.runs.store.manifest import read_run_manifest
from riva_kit.runs.train.plan import execute_plan, make_plan
from riva_kit.utils.files import read_json
from tests.support import ROOT, run_kit, write_recipe

DEPENDENT_KIND = '''
import numpy as np
import torch
from scipy import ndimage

from riva_kit.data.images import read_image
from riva_kit.data.nuclei import Nuclei
from riva_kit.models import ModelConfig, Needs, register
from riva_kit.training.weights import Weights


@register
class ThresholdConfig(ModelConfig):
    """Detects dark blobs, and records how many training cells its dependency classifies correctly."""

    role = "detector"
    dependency: str

    def needs(self):
        return Needs(models=(self.dependency,))

    def train(self, job):
        classifier, correct_count = job.models[self.dependency], 0
        for _, path, cells in list(job.train)[:3]:
            probabilities = classifier.classify(read_image(path), cells[["x", "y"]].to_numpy(), 1)
            correct_count += int((probabilities.argmax(1) == cells["class"]).sum())
        return Weights({"unused": torch.zeros(1)}, {"correct_count": correct_count})

    def load(self, weights, geometry, device):
        return self

    def detect(self, image):
        mask = image[..., 0].astype(int) + image[..., 1] < 120
        labels, count = ndimage.label(mask)
        xy = np.reshape(ndimage.center_of_mass(mask, labels, range(1, count + 1)), (-1, 2))[:, ::-1] + 0.5
        return Nuclei(xy, np.full((count, 8), 0.9 / 8))
'''
DEPENDENT_RECIPE = """
[models.threshold]
kind = "threshold"
dependency = "small"
minutes = 1
[kinds.centre]
enabled = false
[kinds.classifier]
enabled = false
[fusion]
views = 1
crop_views = 1
"""


def test_documented_kind_and_a_dependent_kind_complete_a_dry_run(editable_kit, small_data):
    page = (ROOT / "docs/extending.md").read_text()
    code, recipe = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "toml"))
    (editable_kit / "riva_kit/models/small_cnn.py").write_text(code)
    (editable_kit / "riva_kit/models/threshold.py").write_text(DEPENDENT_KIND)
    (editable_kit / "mine.toml").write_text(recipe + DEPENDENT_RECIPE)
    options = ["--data", small_data, "--size", "demo", "--set=small.steps=120", "--set=small.minutes=600"]
    process = run_kit(editable_kit, "dry-run", "--recipe", "mine.toml", *options)
    assert process.returncode == 0, process.stderr
    run, kernels = editable_kit / "runs/dry-run-mine/run", editable_kit / "runs/dry-run-mine/kernels"
    assert read_run_manifest(run).scores["small"].map50 > 0.5
    assert read_json(run / "models/threshold/fold0.json")["correct_count"] > 5
    (dataset_source,) = read_json(kernels / "threshold/kernel-metadata.json")["dataset_sources"]
    assert dataset_source.endswith("/riva-mine-small-w")
    assert "A small convolutional" in read_json(kernels / "datasets/small/dataset-metadata.json")["description"]


@pytest.mark.parametrize("kind", list_kinds())
def test_every_recipe_key_has_a_description(kind):
    assert not [key for key, field in get_kind(kind).model_fields.items() if not (field.exclude or field.description)]


def test_unknown_or_incomplete_kind_is_rejected():
    stored = load_recipe("best", "demo").model_dump()
    stored["models"]["probe"]["kind"] = "detr"
    with pytest.raises(UserError, match="Unknown model kind 'detr'"):
        validate_recipe(stored, "a run")
    with pytest.raises(UserError, match="must set role"):
        register(type("Roleless", (ModelConfig,), {}))
    with pytest.raises(UserError, match="must define load and train"):
        register(type("Empty", (ModelConfig,), {"role": "detector"}))


def test_step_runs_after_its_dependencies(monkeypatch):
    recipe = load_recipe("best", "kaggle")
    monkeypatch.setattr(CentreConfig, "needs", lambda _: Needs(models=("classifier",)))

    class RecordingExecutor(list):
        def is_done(self, step):
            return any(step.name in names for names in self)

        def advance(self, ready):
            self.append([step.name for step in ready])

    execute_plan(make_plan(recipe, ["centre", "probe"]), executor := RecordingExecutor())
    assert executor == [["probe", "classifier"], ["centre"], ["inference"]]


@pytest.mark.parametrize(
    ("dependency", "message"),
    [("centre", "need each other"), ("other", "which the recipe lacks"), ("yolo-loss", "held-out fields")],
)
def test_unsatisfiable_dependencies_are_rejected(tmp_path, monkeypatch, dependency, message):
    monkeypatch.setattr(CentreConfig, "needs", lambda _: Needs(models=(dependency,)))
    path = write_recipe(tmp_path, "[models.yolo-loss]\nenabled = true\nby_folds = false", "best")
    with pytest.raises(UserError, match=message):
        load_recipe(str(path), "kaggle")
