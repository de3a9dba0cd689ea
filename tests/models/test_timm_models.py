import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy import ndimage

from riva_kit.data.boxes import XY
from riva_kit.data.dataset import RIVA
from riva_kit.data.fields import Fields
from riva_kit.data.images import read_image
from riva_kit.messages import UserError
from riva_kit.models._backbones.network import run_network
from riva_kit.models.centre.detector import decode_nuclei
from riva_kit.models.centre.training import build_targets, draw_sample
from riva_kit.models.classifier.training import build_smoothed_targets, find_hard_negatives
from riva_kit.recipes.loader import load_recipe
from riva_kit.training import augmentation, precision
from riva_kit.training.clock import Paused
from riva_kit.training.loading import CachedFields, iterate_batches
from tests.models.support import build_pretrained_network, build_random_network
from tests.support import GEOMETRY, make_cells

CPU = torch.device("cpu")
INFL = RIVA.get_class_id("INFL")


def read_first_image(job):
    return read_image(min(job.held_out.images.values()))


def make_config(name, size="demo", **changes):
    return load_recipe("best", size).models[name].model_copy(update=changes)


@pytest.mark.parametrize("seed", range(8))
def test_crop_transform_matches_the_transformed_point(seed):
    rng = np.random.default_rng(seed)
    image = np.zeros((200, 300, 3), np.uint8)
    image[96:104, 146:154] = 255
    centre, transform = rng.uniform(-10, 10, 2) + np.array([150, 100]), augmentation.random_rotation(rng)
    crop = augmentation.cut_crop(image, centre, transform, 64)
    centroid = np.array(ndimage.center_of_mass(crop[..., 0].astype(float)))[::-1] + 0.5
    np.testing.assert_allclose(centroid, transform @ (np.array([150, 100]) - centre) + 32, atol=0.05)


@pytest.mark.parametrize("seed", range(8))
def test_decoding_the_targets_recovers_the_cells(seed):
    rng = np.random.default_rng(seed)
    xy = np.array([[5, 5], [8.5, 5], [20, 25]]) + rng.uniform(0, 0.5, (3, 2))  # The first two are neighbours.
    heat, offsets, classes = map(torch.from_numpy, build_targets(xy, np.array([1, 2, 7]), 32, 0.8))
    nuclei = decode_nuclei(heat, offsets, torch.eye(8)[classes].permute(2, 0, 1), 0.8)
    nuclei = nuclei[nuclei.xy[:, 0].argsort()]
    np.testing.assert_allclose(nuclei.xy, xy, atol=0.01)
    np.testing.assert_allclose(nuclei.scores, np.eye(8)[[1, 2, 7]], atol=0.01)


@pytest.mark.parametrize(
    ("size", "name"),
    [(size, name) for size in ("cpu", "kaggle") for name in load_recipe("best", size).models_with_folds],
)
def test_each_size_trains_one_step_and_reloads(make_job, size, name):
    config = make_config(name, size, pretrained=False, batch=2, steps=1, probe_crops=2)
    # test_fake_gpu.py runs the full widths and input sizes, on tensors without data.
    narrow_arguments = {"embed_dim": 16, "num_heads": 2} if config.backbone.startswith("vit") else {}
    config = config.model_copy(update={"backbone_args": narrow_arguments, "input_size": 64})
    job = make_job(fields=1)
    job = replace(job, train=replace(job.train, cells=job.train.cells[:2]))
    weights = config.train(job)
    model, image = config.load(weights, GEOMETRY, CPU), read_first_image(job)[:131, :77]
    if name == "centre":
        assert np.isfinite(model.detect(image).scores).all()
    else:
        presence = model.classify(image, np.array([[0.0, 5.0]]), 2).sum()
        assert 0 < presence < 1 if config.rescores_presence else presence == pytest.approx(1)
        assert model.classify(image, np.empty((0, 2)), 2).shape == (0, 8)
    del weights.details["architecture"]
    assert weights.details == {"centre": {"steps": 1}, "probe": {"probe_crops": 32}}.get(
        name, {"probe_crops": 32, "steps": 1}
    )


@pytest.mark.parametrize("name", ["centre", "classifier"])
def test_paused_training_resumes_from_its_step(make_job, name):
    config = make_config(name, steps=3, probe_crops=64)
    for step in (1, 2):
        with pytest.raises(Paused):
            config.train(job := make_job(pause_timestamp=0))
        assert job.checkpoint.load()["step"] == step
    assert config.train(make_job()).details["steps"] == 3


@pytest.mark.parametrize("name", ["centre", "classifier"])
def test_bf16_and_fp32_training_store_fp32_weights_with_similar_outputs(make_job, monkeypatch, name):
    config, trained = make_config(name, steps=2, probe_crops=64), []
    for has_bf16 in (False, True):
        monkeypatch.setattr(precision, "has_native_bf16", lambda has_bf16=has_bf16: has_bf16)
        trained.append(config.train(make_job()))
    fp32_state, state = (weights.state for weights in trained)
    assert {value.dtype for value in state.values() if value.is_floating_point()} == {torch.float32}
    assert not torch.equal(fp32_state["head.weight"], state["head.weight"])
    model, pixels = config.load(trained[1], GEOMETRY, CPU), read_first_image(make_job())[None, :32, :32].copy()
    bf16_output, fp32_output = run_network(model.network, pixels, CPU)[0], model.network(torch.from_numpy(pixels))[0]
    assert not torch.equal(bf16_output, fp32_output)
    torch.testing.assert_close(bf16_output, fp32_output, atol=0.15, rtol=0.05)


def test_non_finite_loss_raises_an_error(make_job):
    with pytest.raises(UserError, match="not finite"):
        make_config("centre", learning_rate=float("inf")).train(make_job())


def test_pretrained_weights_load_from_the_cache_or_raise_an_error():
    config = make_config("centre", backbone="resnet10t.c3_in1k", pretrained=True)
    with pytest.raises(UserError, match="Could not download timm/resnet10t"):
        config.download()
    cache = Path(os.environ["HOME"], ".cache/huggingface/hub/models--timm--resnet10t.c3_in1k")
    for directory in ("refs", "snapshots/abc"):
        (cache / directory).mkdir(parents=True)
    (cache / "refs/main").write_text("abc")
    save_file(released := timm.create_model("resnet10t").state_dict(), cache / "snapshots/abc/model.safetensors")
    network = build_pretrained_network(config)
    assert torch.equal(network.backbone.state_dict()["layer1.0.conv1.weight"], released["layer1.0.conv1.weight"])


VIT_SETTINGS = {"backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "layers": [1]}  # Its mean and std are 0.5.
IMAGENET_WHITE = [(1 - 0.485) / 0.229, (1 - 0.456) / 0.224, (1 - 0.406) / 0.225]


def normalise_white_pixel(network):
    return network.normalise(torch.full((1, 1, 1, 3), 255, dtype=torch.uint8)).flatten().tolist()


def test_input_uses_the_backbones_mean_and_std():
    for config, expected in [
        (make_config("probe", **VIT_SETTINGS), [1, 1, 1]),
        (make_config("centre", backbone="tf_efficientnetv2_s.in21k"), [1, 1, 1]),
        (make_config("centre", backbone="resnet10t"), pytest.approx(IMAGENET_WHITE)),
    ]:
        assert normalise_white_pixel(build_random_network(config)) == expected


def test_stored_weights_keep_their_training_normalisation(make_job):
    config = make_config("probe", probe_crops=32, **VIT_SETTINGS)
    weights = config.train(make_job())
    assert normalise_white_pixel(config.load(weights, GEOMETRY, CPU).network) == [1, 1, 1]
    format_1 = replace(weights, state={key: value for key, value in weights.state.items() if "normalise" not in key})
    assert normalise_white_pixel(config.load(format_1, GEOMETRY, CPU).network) == pytest.approx(IMAGENET_WHITE)


def test_classifier_predicts_class_frequencies_for_identical_crops(make_job, tmp_path):
    Image.new("RGB", (512, 512)).save(tmp_path / "black.png")  # No augmentation changes black.
    labels = make_cells(*[("black.png", 256, 256, class_id) for class_id in [0] * 90 + [1] * 10])
    job = replace(make_job(), train=Fields({"black.png": tmp_path / "black.png"}, labels))
    config = make_config("probe", probe_crops=2000, lookalike_share=0, input_size=16)
    model = config.load(config.train(job), GEOMETRY, CPU)
    probabilities = model.classify(read_image(tmp_path / "black.png"), np.array([[256.0, 256.0]]), 1)[0]
    assert probabilities[:2] == pytest.approx([0.9, 0.1], abs=0.03)  # Training sampled them as 0.75 and 0.25.


def test_hard_negatives_are_unannotated_blobs_sorted_by_darkness():
    image = np.full((400, 600, 3), 230, np.uint8)
    for (x, y), grey in {(100, 100): 20, (300, 120): 120, (452, 300): 40}.items():
        cv2.circle(image, (x, y), 9, (grey,) * 3, -1)
    xy = find_hard_negatives(image, np.array([[103.0, 98.0]]), 100)
    np.testing.assert_allclose(xy[:2], [[452, 300], [300, 120]], atol=4)
    assert np.hypot(*(xy - 100).T).min() > 15


def test_rescorer_gives_low_presence_to_an_unannotated_class(make_job):
    job = make_job()
    annotated = job.train.cells[job.train.cells["class"] != INFL]
    config = make_config("probe", probe_crops=2000)
    model = config.load(config.train(replace(job, train=replace(job.train, cells=annotated))), GEOMETRY, CPU)
    presence = [model.classify(read_image(path), cells[XY].to_numpy(), 1).sum(1) for _, path, cells in job.held_out]
    presence, is_unannotated = (
        np.concatenate(presence),
        np.concatenate([cells["class"] == INFL for *_, cells in job.held_out]),
    )
    assert presence[is_unannotated].mean() < 0.5 < presence[~is_unannotated].mean()


def test_smoothing_spreads_over_the_non_empty_classes_of_a_grade():
    targets = build_smoothed_targets(RIVA, np.array([9, 9, 9, 9, 9, 9, 0, 9]), 0.2)
    expected = np.eye(8)
    expected[np.ix_([3, 4], [3, 4])] = expected[np.ix_([5, 7], [5, 7])] = [[0.9, 0.1], [0.1, 0.9]]
    np.testing.assert_allclose(targets, expected, atol=1e-6)


def test_each_loader_process_draws_different_samples(make_job, monkeypatch):
    job = make_job()
    monkeypatch.setattr(type(job), "worker_count", 2)  # as on a GPU
    cached = CachedFields.load(job.train, 8, 0.5)
    stream = iterate_batches(partial(draw_sample, cached, 64, 1.0), 2, [0], job)
    assert len({next(stream)[0].sum().item() for _ in range(4)}) == 4
