import copy
import itertools
import math
import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from riva_kit.data.boxes import XYWH, count_classes, to_xyxy
from riva_kit.data.fields import Fields
from riva_kit.data.images import read_image
from riva_kit.messages import UserError
from riva_kit.models.yolo.engine import start, training
from riva_kit.models.yolo.engine.datasets import compute_sampling_probabilities
from riva_kit.models.yolo.engine.detector import YoloDetector
from riva_kit.models.yolo.engine.loss import compute_loss_weights
from riva_kit.models.yolo.engine.trainers import ClockedTrainer, LossWeightedTrainer
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs.predict import Predictor
from riva_kit.runs.train.plan import check_models
from riva_kit.training.clock import Paused
from riva_kit.training.weights import Weights, load_weights
from riva_kit.utils.timing import get_active_seconds
from tests.models.support import make_yolo_config, make_yolo_trainer
from tests.support import GEOMETRY, IMAGES, make_cells

CPU = torch.device("cpu")


def test_imbalance_equations_match_the_papers_counts():
    counts = np.array([9457, 1270, 8190, 356, 3048, 1835, 416, 1586])
    assert compute_loss_weights(counts) == pytest.approx([1.02, 3.03, 1.16, 4.30, 2.15, 2.66, 4.14, 2.80], abs=0.005)
    assert compute_loss_weights(np.array([3, 1, 0])) == pytest.approx([math.log(4 / 3), math.log(4), 1])
    # Eight cells of class 0 and one of class 1: weights sqrt(9/8) and 3.
    fields = np.array([math.sqrt(9 / 8), (math.sqrt(9 / 8) + 3) / 2, 1])
    assert compute_sampling_probabilities([np.zeros(7), np.array([0, 1]), np.array([])]) == pytest.approx(
        fields / fields.sum()
    )


@pytest.mark.parametrize("seed", range(4))
def test_variants_share_one_cached_field_and_have_matching_boxes(make_job, tmp_path, seed):
    image = np.full((64, 96, 3), 100, np.uint8)
    image[9:11, 11:13] = 250
    Image.fromarray(image).save(tmp_path / "a.png")
    labels = make_cells(("a.png", 12, 10, 0)).assign(width=48, height=16)
    job = replace(make_job(), train=Fields({"a.png": tmp_path / "a.png"}, labels))
    dataset = make_yolo_trainer(make_yolo_config("loss", image_size=96, seed=seed), job).train_loader.dataset
    assert (len(dataset), len(dataset.fields)) == (3, 1)
    assert len({tuple(label["bboxes"][0]) for label in dataset.labels}) == 3
    for sample, label in enumerate(dataset.labels):
        pixels, (x, y, width, height) = dataset.load_image(sample)[0], label["bboxes"][0]
        assert pixels[round(y * 64), round(x * 96)].min() > 200
        assert (width, height) == (0.5, 0.25)
        assert (pixels[pixels < 200].mean(), pixels[pixels < 200].std()) == pytest.approx((100, 5), abs=0.3)
        assert np.array_equal(pixels, dataset.load_image(sample)[0])  # A variant is the same in every epoch.


def inject_fault(monkeypatch, fault, steps):
    """Apply `fault` to the batches of the 1-based `steps`."""
    preprocess, step_counter = ClockedTrainer.preprocess_batch, itertools.count(1)

    def preprocess_with_fault(trainer, batch):
        return fault(preprocess(trainer, batch)) if next(step_counter) in steps else preprocess(trainer, batch)

    monkeypatch.setattr(ClockedTrainer, "preprocess_batch", preprocess_with_fault)


def test_overflowing_step_is_skipped(make_job, monkeypatch, capsys):
    inject_fault(monkeypatch, lambda batch: batch | {"img": batch["img"] * math.inf}, [2, 4])
    weights = make_yolo_config("loss", epochs=2).train(job := make_job())
    assert all(tensor.isfinite().all() for tensor in weights.state.values())
    assert job.log.history[-1]["step"] == 6
    assert capsys.readouterr().err.count("skipping a step") == 2


def test_out_of_memory_halves_the_batch_and_keeps_the_nominal_batch(make_job, monkeypatch, capsys):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    inject_fault(monkeypatch, raise_out_of_memory, [6])
    trainer = make_yolo_trainer(make_yolo_config("loss", epochs=3), make_job())
    dataset, trainer._setup_train = trainer.train_loader.dataset, lambda: None
    trainer.train()
    assert (trainer.completed_epochs, trainer.batch_size, trainer.accumulate) == (3, 4, 2)
    assert trainer.train_loader.dataset is dataset  # The field cache is reused.
    assert "out of memory, so the epoch restarts with batch size 4" in capsys.readouterr().err


def test_class_weights_scale_the_class_gradients(make_job):
    job = make_job()
    weighted, unweighted = (
        make_yolo_trainer(make_yolo_config("loss"), job, trainer_class)
        for trainer_class in (LossWeightedTrainer, ClockedTrainer)
    )
    batch = unweighted.preprocess_batch(next(iter(unweighted.train_loader)))
    outputs = unweighted.model(batch["img"])

    def compute_class_gradients(trainer):
        loss, _ = trainer.model.loss(batch, outputs)
        return torch.autograd.grad(loss[1], outputs["scores"], retain_graph=True)[0].abs().sum((0, 2))

    counts = count_classes(job.train.cells["class"], 8)
    ratio = compute_class_gradients(weighted) / compute_class_gradients(unweighted)
    assert ratio.tolist() == pytest.approx(np.log(counts.sum() / counts), rel=1e-4)


def test_frozen_layers_keep_their_pretrained_weights(make_job, monkeypatch):
    states, pretrain = {}, training._pretrain_model

    def record_pretraining(config, job, model, checkpoint):
        states["start"] = copy.deepcopy(model.state_dict())
        states["pretrained"] = copy.deepcopy((result := pretrain(config, job, model, checkpoint)).state_dict())
        return result

    monkeypatch.setattr(training, "_pretrain_model", record_pretraining)
    state = (
        make_yolo_config("transfer", epochs=2, start="yolo11n.yaml", frozen_layers=10).train(make_job(fields=5)).state
    )

    def find_changed_layers(before, after):
        same_shape = (key for key in after if after[key].shape == before[key].shape and after[key].is_floating_point())
        return {int(key.split(".")[1]) for key in same_shape if not torch.allclose(before[key], after[key], atol=1e-6)}

    assert find_changed_layers(states["start"], states["pretrained"]) >= set(range(11))
    assert min(find_changed_layers(states["pretrained"], state)) == 10


def test_mosaic_tiles_use_weighted_sampling_and_validation_does_not(make_job):
    job = make_job(fields=4)
    *common, rare = job.train.images
    labels = make_cells(*[(name, 100 + 50 * i, 200, 0) for name in common for i in range(5)], (rare, 200, 200, 7))
    job = replace(job, train=replace(job.train, cells=labels))
    trainer = make_yolo_trainer(make_yolo_config("sampling", keep="best"), job)
    dataset, sampled_classes = trainer.train_loader.dataset, []
    load = dataset.load_image
    dataset.load_image = lambda index: sampled_classes.append(dataset.labels[index]["cls"][0, 0]) or load(index)
    np.random.seed(0)
    for _ in range(400):
        dataset[0]
    assert len(sampled_classes) == 1600
    assert np.mean(np.array(sampled_classes) == 7) == pytest.approx(4 / (4 + 3 * math.sqrt(16 / 15)), abs=0.04)
    validation = trainer.test_loader.dataset
    assert [validation.get_image_and_label(i)["im_file"] for i in range(3)] == validation.im_files


def test_paused_training_resumes_with_its_class_weights_and_clock(make_job, monkeypatch):
    config, epochs, save = make_yolo_config("loss", epochs=3, keep="best"), [], LossWeightedTrainer.save_model

    def record_epoch(trainer):
        epochs.append((trainer.epoch, trainer.ema.updates, trainer.model.criterion.class_weights.sum().item()))
        return save(trainer)

    monkeypatch.setattr(LossWeightedTrainer, "save_model", record_epoch)
    with pytest.raises(Paused):
        config.train(make_job(pause_timestamp=0, start_time=get_active_seconds() - 100))
    details = config.train(job := make_job()).details
    assert epochs == [(epoch, 4 * (epoch + 1), epochs[0][2]) for epoch in range(3)]
    assert details["epochs"] == 3
    assert job.clock.elapsed > 100


def test_exhausted_budget_still_completes_one_epoch(make_job, monkeypatch):
    steps, step = [], ClockedTrainer.optimizer_step
    monkeypatch.setattr(ClockedTrainer, "optimizer_step", lambda trainer: steps.append(1) or step(trainer))
    config = make_yolo_config("loss", epochs=100)
    weights = config.train(make_job(seconds=0.01))
    assert (weights.details["epochs"], len(steps)) == (1, 4)  # 30 variants in batches of 8
    assert config.load(weights, GEOMETRY, CPU).boxes(np.zeros((64, 64, 3), np.uint8), 0.9).shape == (0, 6)


@pytest.mark.parametrize("side", [300, 1000])
def test_boxes_keep_their_size_in_a_smaller_or_larger_image(paper_demo, side):
    field = read_image(min((paper_demo / "synthetic" / IMAGES / "val").iterdir()))
    predictor = Predictor(paper_demo / "run")
    images = field, np.tile(field, (2, 2, 1))[:side, :side]
    original, retiled = (predictor.field("a", image, scale=1, stain=1) for image in images)
    inner = original[original.x.between(60, 240) & original.y.between(60, 240)].nlargest(2, "conf")
    assert len(inner) >= 2
    confident = retiled[retiled.conf > inner.conf.min() / 2]
    xyxy_pair = (torch.from_numpy(to_xyxy(rows[XYWH].to_numpy())) for rows in (inner, confident))
    assert box_iou(*xyxy_pair).amax(1).min() > 0.75


def test_training_starts_from_a_local_80_class_checkpoint(make_job, tmp_path):
    coco = start.load_start_model(make_yolo_config("loss", start="yolo11n.yaml", seed=5), 80).half()
    torch.save({"model": coco, "train_args": {}}, tmp_path / "coco.pt")
    state = (
        make_yolo_config("loss", start=str(tmp_path / "coco.pt"), learning_rate=1e-9).train(make_job(fields=1)).state
    )
    torch.testing.assert_close(state["model.0.conv.weight"], coco.model[0].conv.weight.float(), atol=1e-5, rtol=0)
    assert len(state["model.23.cv3.0.2.bias"]) == 8


def test_missing_start_weights_raise_an_error(monkeypatch):
    monkeypatch.setattr(start, "attempt_download_asset", lambda *_, **__: None)
    with pytest.raises(UserError, match=r"Could not download yolo11m\.pt"):
        start.load_start_model(make_yolo_config("loss", start="yolo11m.pt"), 8)
    with pytest.raises(UserError, match="do not exist"):
        start.load_start_model(make_yolo_config("loss", start="/no/such.pt"), 8)


def test_kaggle_size_trains_one_step(make_job):
    config = make_yolo_config("loss", "kaggle", start="yolo11m.yaml", batch=3, image_size=64, keep="last")
    state = config.train(make_job(seconds=0.01, fields=1)).state
    assert sum(value.numel() for value in state.values()) == pytest.approx(20.1e6, rel=0.01)


def test_boxes_match_ultralytics_predictions(paper_demo, tmp_path):
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    config = load_recipe("paper", "demo").models["yolo-loss"]
    weights, geometry = load_weights(paper_demo / "run/models/yolo-loss/weights")
    model = DetectionModel(copy.deepcopy(weights.details["architecture"]), verbose=False)
    model.load_state_dict(weights.state)
    torch.save({"model": model, "train_args": {"task": "detect"}}, tmp_path / "model.pt")
    image = read_image(min((paper_demo / "synthetic" / IMAGES / "val").iterdir()))[:390]
    (result,) = YOLO(tmp_path / "model.pt").predict(image[..., ::-1], imgsz=config.image_size, conf=0.01, rect=False)
    expected = result.boxes.data
    boxes = config.load(weights, geometry, CPU).boxes(image, 0.01)
    assert len(boxes) > 5
    np.testing.assert_allclose(np.hstack([to_xyxy(boxes[:, :4]), boxes[:, 4:]]), expected, atol=0.01)


@pytest.mark.parametrize(("confident_count", "expected_count"), [(0, 300), (299, 300), (301, 301), (400, 400)])
def test_boxes_keeps_the_best_300_and_every_confident_box(monkeypatch, confident_count, expected_count):
    config = make_yolo_config("loss", image_size=GEOMETRY.field_size)
    model = start.load_start_model(config, 8)
    detector = config.load(Weights(model.state_dict(), {"architecture": model.yaml}), GEOMETRY, CPU)
    confidences = np.append(np.linspace(0.25, 0.9, confident_count), np.linspace(0.01, 0.249, 400 - confident_count))
    anchors = torch.zeros(1, 4 + 8, 400)  # 10 px boxes, 20 px apart
    anchors[0, :2] = 20 * torch.cartesian_prod(torch.arange(1, 21), torch.arange(1, 21)).T
    anchors[0, 2:4], anchors[0, 4] = 10, torch.from_numpy(confidences)
    monkeypatch.setattr(YoloDetector, "_predict_anchors", lambda *_: anchors)
    boxes = detector.boxes(np.zeros((512, 512, 3), np.uint8), 0.001)
    np.testing.assert_allclose(boxes[:, 4], np.sort(confidences)[::-1][:expected_count], rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov9t", "yolov10n", "yolo12n", "yolo26n"]
)
def test_each_supported_family_passes_the_check_and_scores_every_class(name):
    config = make_yolo_config("loss", start=f"{name}.yaml")
    config.check()
    with torch.no_grad():
        assert start.load_start_model(config, 8).eval()(torch.zeros(1, 3, 64, 96))[0].shape[1] == 4 + 8


@pytest.mark.parametrize("name", ["rtdetr-l.pt", "yolo11n-pose.yaml", "yolo11n-seg.pt", "yolov5n6u.pt", "sam_b.pt"])
def test_unsupported_families_are_rejected_before_any_download(name):
    recipe = load_recipe("paper", "demo", settings=[f"yolo.start={name}"])
    with pytest.raises(UserError, match="Start from a YOLOv3"):
        recipe.models["yolo-loss"].download()
        check_models(recipe, ["yolo-loss"])


def test_packed_checkpoint_is_deterministic_and_has_no_local_paths(tmp_path):
    model = start.load_start_model(make_yolo_config("loss"), 80)
    torch.save({"model": model, "train_args": {"data": f"{tmp_path}/data.yaml"}}, tmp_path / "custom.pt")
    for name in ("a.pt", "b.pt"):
        make_yolo_config("loss", start=str(tmp_path / "custom.pt")).write_start_weights(tmp_path / name)
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    assert str(tmp_path).encode() not in (tmp_path / "a.pt").read_bytes()
    unpacked = start.load_start_model(make_yolo_config("loss", start=str(tmp_path / "a.pt")), 8)
    torch.testing.assert_close(unpacked.state_dict(), model.state_dict())


def test_min_epochs_give_the_same_weights_with_any_time_budget(make_job, capsys):
    config, states = make_yolo_config("loss", epochs=3, min_epochs=3), []
    for seconds in (1e6, 1e-6):
        job = make_job(seconds, fields=3)
        job.checkpoint.path.unlink(missing_ok=True)
        states.append(config.train(job).state)
    torch.testing.assert_close(*states)
    assert capsys.readouterr().err.count("training continues to 3") == 1


def test_loader_workers_share_the_field_cache(make_job, monkeypatch):
    def fail_on_pickling(_):
        pytest.fail("The dataset was pickled, so trainer_class worker has a copy of its fields.")

    trainer = make_yolo_trainer(make_yolo_config("loss"), make_job(fields=4))
    trainer.args.workers = 1  # as on a GPU
    monkeypatch.setattr(type(trainer.training_dataset), "__getstate__", fail_on_pickling, raising=False)
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("forkserver")
    )
    loader = trainer.get_dataloader(trainer.data["train"], 4, -1, "train")
    assert loader.num_workers == 1
    assert len(next(iter(loader))["img"]) == 4
    loader.close()
