"""Extra cells labelled CELL train localisation, and no class."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from riva_kit.data.boxes import IMAGE
from riva_kit.data.dataset import RIVA, CellClass, write_dataset
from riva_kit.messages import UserError
from riva_kit.models.centre import training as centre
from riva_kit.models.classifier.training import compute_cross_entropy
from riva_kit.recipes.loader import load_recipe
from riva_kit.recipes.schema import Extra
from riva_kit.runs.train.data_sources import load_extra_fields
from tests.models.support import make_yolo_config, make_yolo_trainer
from tests.support import GEOMETRY, TRAIN_CSV, VAL_CSV

DATASET = replace(RIVA, box_size=(100, 100))
UNCLASSIFIED_ID = 8


def load_class_ids(directory, dataset=DATASET, **classes):
    return load_extra_fields("lab", Extra(folder=str(directory), classes=classes), dataset).fields.cells["class"]


def remove_classes(job, field_count):
    cells = job.train.cells.copy()
    cells.loc[cells[IMAGE].isin(list(job.train.images)[:field_count]), "class"] = UNCLASSIFIED_ID
    return replace(job, train=replace(job.train, cells=cells))


@pytest.mark.parametrize("has_dataset_file", [False, True])
def test_directory_whose_only_class_is_cell_has_no_class_ids(data_copy, has_dataset_file):
    for table in (TRAIN_CSV, VAL_CSV):
        pd.read_csv(data_copy / table).assign(class_name="CELL", **{"class": 0}).to_csv(data_copy / table, index=False)
    single_class = replace(DATASET, classes=(CellClass("CELL"),))
    if has_dataset_file:
        write_dataset(single_class, data_copy / "dataset.toml")
    assert set(load_class_ids(data_copy)) == {UNCLASSIFIED_ID}
    assert set(load_class_ids(data_copy, CELL="LSIL")) == {4}
    assert set(load_class_ids(data_copy, single_class)) == {0}


def test_class_mapped_to_cell_becomes_unclassified(small_data):
    assert load_class_ids(small_data, INFL="CELL").equals(load_class_ids(small_data).replace(2, UNCLASSIFIED_ID))
    with pytest.raises(UserError, match="classes names CELL"):
        load_class_ids(small_data, CELL="LSIL")


def test_centre_loss_has_no_class_gradient_for_an_unclassified_cell():
    arrays = centre.build_targets(np.array([[4.0, 4.0]]), np.array([UNCLASSIFIED_ID]), 8, 0.8)
    targets = [torch.from_numpy(array)[None] for array in arrays]
    outputs = torch.zeros(1, 11, 8, 8, requires_grad=True)
    sum(centre.compute_loss(lambda _: outputs.tensor_split([1, 3], 1), None, *targets).values()).backward()
    assert outputs.grad[0, 0, 4, 4] < 0
    assert not outputs.grad[0, 3:].any()


def test_classifier_loss_of_an_unclassified_cell_depends_only_on_presence():
    for probabilities in ([0.2, 0.7, 0.1], [0.2, 0.1, 0.7]):
        logits = torch.tensor([probabilities]).log()
        assert compute_cross_entropy(logits, torch.zeros(1, 3)).item() == pytest.approx(-math.log(0.8))
        assert compute_cross_entropy(logits, torch.eye(3)[1:2]).item() == pytest.approx(-math.log(probabilities[1]))
    compute_cross_entropy(single_logit := torch.zeros(2, 1, requires_grad=True), torch.ones(2, 1)).backward()
    assert not single_logit.grad.any()


@pytest.mark.parametrize("start", ["yolo-demo.yaml", "yolo26n.yaml"])
def test_yolo_loss_has_equal_class_gradients_at_an_unclassified_cell(make_job, start):
    trainer = make_yolo_trainer(make_yolo_config("sampling", start=start), remove_classes(make_job(fields=1), 1))
    batch = trainer.preprocess_batch(next(iter(trainer.train_loader)))
    outputs = trainer.model(batch["img"])
    head_outputs = outputs.get("one2many", outputs)
    logits = head_outputs["scores"] = torch.full_like(head_outputs["scores"], -9.0, requires_grad=True)
    box_loss, class_loss, _ = trainer.model.loss(batch, outputs)[0]
    (gradient,) = torch.autograd.grad(class_loss, logits)
    assert box_loss > 0
    assert gradient.min() < 0
    torch.testing.assert_close(gradient, gradient[:, :1].expand_as(gradient))


@pytest.mark.parametrize("name", ["centre", "probe", "classifier", "yolo-loss", "yolo-transfer"])
def test_every_model_trains_with_unclassified_cells_or_reports_excluding_them(make_job, capsys, name):
    settings = ["yolo.enabled=true", "yolo.epochs=1", "centre.steps=2", "classifier.steps=2"]
    recipe = load_recipe("best", "demo", stand_in=True, settings=[*settings, "kinds.classifier.probe_crops=64"])
    config, job = recipe.models[name], remove_classes(make_job(fields=3), 1)
    fields = config.select_training_fields(job.train, job.dataset, name)
    assert len(fields) == (2 if name == "classifier" else 3)
    assert ("excluding 1 extra field" in capsys.readouterr().err) == (name == "classifier")
    weights = config.train(replace(job, train=fields))
    assert all(tensor.isfinite().all() for tensor in weights.state.values())
    assert config.load(weights, GEOMETRY, job.device)
