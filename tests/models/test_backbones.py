import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from riva_kit.messages import UserError
from riva_kit.models._backbones import Backbone, timm_format
from riva_kit.models._backbones.resolution import resolve_architecture
from riva_kit.models.centre.network import run_in_windows
from riva_kit.models.classifier.network import CropNet
from riva_kit.models.classifier.training import freeze_backbone
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs.store.signature import compute_model_signature
from riva_kit.training.weights import Weights, load_initial_weights, load_weights, save_weights
from tests.models.checkpoints import (
    MEAN,
    SETTINGS_BY_MODEL_TYPE,
    STD,
    TINY_VIT,
    create_tiny_vit,
    perturb_weights,
    write_timm_checkpoint,
    write_transformers_checkpoint,
)
from tests.models.support import build_pretrained_network, build_random_network
from tests.support import GEOMETRY, ROOT, write_recipe

CPU = torch.device("cpu")
PIXELS = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
NORMALISED = ((PIXELS / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
TINY_ARGS = f"backbone_args = {{ {', '.join(f'{key} = {value}' for key, value in TINY_VIT.items())} }}"
EXPLICIT_ARCHITECTURE = f'architecture = "vit_tiny_patch16_224"\n{TINY_ARGS}'


def load_backbone_recipe(directory, backbone, extra_toml="", name="classifier", size="demo"):
    return load_recipe(
        str(write_recipe(directory, f'[models.{name}]\nbackbone = "{backbone}"\n{extra_toml}', "best")), size
    )


def load_backbone_config(directory, backbone, extra_toml="", name="classifier", size="demo"):
    return load_backbone_recipe(directory, backbone, extra_toml, name, size).models[name]


def check_and_build_network(config):
    config.check()
    return build_pretrained_network(config).eval()


def assert_same_feature_maps(network, model):
    expected = model.forward_intermediates(NORMALISED, [1, 2], intermediates_only=True)
    torch.testing.assert_close(network.compute_feature_maps(PIXELS), expected)


def test_timm_directory_provides_weights_and_normalisation(tmp_path):
    model = write_timm_checkpoint(tmp_path / "models/checkpoint")
    assert_same_feature_maps(check_and_build_network(load_backbone_config(tmp_path, "models/checkpoint")), model)
    assert_same_feature_maps(
        check_and_build_network(load_backbone_config(tmp_path, "models/checkpoint/model.safetensors")), model
    )


@pytest.mark.parametrize("backbone", ["checkpoint", "checkpoint/model.safetensors"])
def test_explicit_architecture_uses_normalisation_from_config_json(tmp_path, backbone):
    model = write_timm_checkpoint(tmp_path / "checkpoint")
    edit_config_json(tmp_path / "checkpoint", architecture="a_name_that_timm_lacks")
    config = load_backbone_config(tmp_path, backbone, EXPLICIT_ARCHITECTURE)
    assert_same_feature_maps(network := check_and_build_network(config), model)
    architecture = resolve_architecture(config.backbone_source)
    weights = Weights(network.state_dict(), {"architecture": architecture.model_dump(mode="json")})
    start_hash = config.compute_start_hash()
    edit_config_json(tmp_path / "checkpoint", pretrained_cfg={"mean": [0, 0, 0], "std": [1, 1, 1]})
    assert config.compute_start_hash() != start_hash
    assert_same_feature_maps(config.load(weights, GEOMETRY, CPU).network, model)


@pytest.mark.parametrize("model_type", SETTINGS_BY_MODEL_TYPE)
def test_transformers_directory_matches_transformers_outputs(tmp_path, model_type):
    model = write_transformers_checkpoint(
        tmp_path / "checkpoint", model_type, max_shard_size="10KB" if model_type == "vit" else "1GB"
    )
    config = load_backbone_config(tmp_path, "checkpoint", "grad_checkpointing = true" if "dino" in model_type else "")
    network = check_and_build_network(config)
    expected = model(pixel_values=NORMALISED, output_hidden_states=True).hidden_states[2:4]
    expected = [level if level.dim() == 4 else level[:, -16:].mT.reshape(2, 16, 4, 4) for level in expected]
    torch.testing.assert_close(network.compute_feature_maps(PIXELS), expected)

    reloaded = build_random_network(config).eval()
    assert not any(module.backbone.model.use_kernels for module in (network, reloaded))  # Kernels download code.
    reloaded.load_state_dict(network.state_dict())
    torch.testing.assert_close(reloaded.compute_feature_maps(PIXELS), expected)
    load_initial_weights(
        reloaded := perturb_weights(check_and_build_network(config)), Weights(network.state_dict()), 8, "test"
    )
    torch.testing.assert_close(reloaded.compute_feature_maps(PIXELS), expected)

    last_parameter = freeze_backbone(network, config.tuned_share)[-1]
    network.train().extract_features(PIXELS).square().sum().backward()
    assert last_parameter.grad is not None  # Nothing beyond the pooled layers is kept.
    load_backbone_config(tmp_path, "checkpoint", name="centre").check()


def test_training_checkpoint_loads_with_virchow_arguments(tmp_path):
    model = create_tiny_vit(init_values=1e-5, mlp_layer=timm.layers.SwiGLUPacked, act_layer=torch.nn.SiLU)
    state = {f"backbone.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"teacher": state | {"dino_head.mlp.0.weight": torch.ones(2)}, "epoch": 3}, tmp_path / "custom.pth")
    arguments = ', init_values = 1e-5, mlp_layer = "SwiGLUPacked", act_layer = "torch.nn.SiLU" }'
    extra_toml = f"{EXPLICIT_ARCHITECTURE.removesuffix(' }')}{arguments}\nmean = {MEAN}\nstd = {STD}"
    assert_same_feature_maps(check_and_build_network(load_backbone_config(tmp_path, "custom.pth", extra_toml)), model)
    with pytest.raises(UserError, match="Set architecture to its timm name"):
        load_backbone_config(tmp_path, "custom.pth").check()


def test_dinov2_checkpoint_loads_at_another_input_size(tmp_path):
    state = create_tiny_vit(init_values=1e-5, patch_size=14, img_size=224).state_dict() | {
        "mask_token": torch.ones(1, 16)
    }
    torch.save({"teacher": {f"backbone.{name}": tensor for name, tensor in state.items()}}, tmp_path / "custom.pth")
    extra_toml = (
        'architecture = "vit_small_patch14_dinov2"\nbackbone_args = { embed_dim = 16, depth = 4, num_heads = 2 }'
    )
    loaded = check_and_build_network(load_backbone_config(tmp_path, "custom.pth", extra_toml)).backbone.model
    assert torch.equal(loaded.blocks[2].ls1.gamma, state["blocks.2.ls1.gamma"])
    assert loaded.pos_embed.shape == (1, 1 + 2 * 2, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"init_values": 1e-5}, r"unexpected blocks\.0\.ls1\.gamma"),
        ({"depth": 2}, r"missing blocks\.2"),
        ({"depth": 5}, r"unexpected blocks\.4"),
        ({"mlp_ratio": 2}, r"shape mismatch in blocks\.0\.mlp"),
        ({"patch_size": 8}, "shape mismatch in patch_embed"),
    ],
)
def test_mismatched_weights_are_rejected(tmp_path, arguments, message):
    write_timm_checkpoint(tmp_path / "checkpoint", create_tiny_vit(**arguments))
    config = load_backbone_config(tmp_path, "checkpoint")
    for operation in (config.check, lambda: build_pretrained_network(config)):
        with pytest.raises(UserError, match=message):
            operation()


def edit_config_json(directory, **changes):
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 5}, "missing"),
        ({"num_hidden_layers": 3}, "unexpected"),
        ({"intermediate_size": 8}, "shape mismatch"),
        ({"model_type": "vit_mae"}, "cannot be a backbone"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "never runs"),
    ],
)
def test_unsupported_transformers_directory_is_rejected(tmp_path, changes, message):
    write_transformers_checkpoint(tmp_path / "checkpoint", "vit")
    edit_config_json(tmp_path / "checkpoint", **changes)
    with pytest.raises(UserError, match=message):
        load_backbone_config(tmp_path, "checkpoint").check()


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_not_executed(tmp_path):
    torch.save(
        {"model": create_tiny_vit().state_dict(), "hook": CreatesFileWhenUnpickled(tmp_path / "ran")},
        tmp_path / "custom.pt",
    )
    with pytest.raises(UserError, match="could run code"):
        load_backbone_config(tmp_path, "custom.pt", EXPLICIT_ARCHITECTURE).check()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("backbone", "extra_toml", "message"),
    [
        ("resnet19", "", "timm has no model resnet19"),
        ("resnet18.unknown_tag", "", "timm has no model"),
        ("weights/missing.pth", "", "does not exist"),
        ("resnet18", "layers = [5, 8]", "has the layers 0 to 4"),
        ("resnet18", "backbone_args = { unknown_argument = 2 }", "cannot be built.*unknown_argument"),
        ("resnet18", 'backbone_args = { checkpoint_path = "x" }', "sets timm's checkpoint_path itself"),
        ("resnet18", 'architecture = "resnet18"', "is not a checkpoint"),
    ],
)
def test_invalid_backbone_settings_stop_kaggle_build(tmp_path, riva, backbone, extra_toml, message):
    load_backbone_recipe(tmp_path, backbone, f"pretrained = false\n{extra_toml}")
    with pytest.raises(SystemExit, match=f"classifier: .*{message}"):
        riva("kaggle", "build", "--owner", "me", "--recipe", tmp_path / "recipe.toml", "--out", tmp_path / "built")
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize("backbone", ["resnet50", "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
@pytest.mark.parametrize("name", ["centre", "classifier"])
def test_changing_only_the_backbone_builds_a_working_network(tmp_path, backbone, name):
    config = load_backbone_config(
        tmp_path, backbone, name=name, size="cpu"
    )  # which inherits layers 5 and 8, and 98 pixels
    network = build_random_network(config).eval()
    with torch.no_grad():
        if name == "centre":
            assert network(torch.zeros(1, 64, 144, 3, dtype=torch.uint8))[0].shape == (1, 1, 16, 36)
        else:
            assert network(torch.zeros(2, 98, 98, 3, dtype=torch.uint8)).shape == (2, 8)


def test_crop_is_resized_to_a_patch_multiple_except_for_old_formats(tmp_path):
    config = load_backbone_config(tmp_path, "vit_tiny_patch16_224", "input_size = 40")
    network = build_random_network(config)
    assert network.backbone_input_size == 32
    assert config.load(Weights(network.state_dict()), GEOMETRY, CPU).network.backbone_input_size == 40


@pytest.mark.parametrize("seed", range(5))
def test_windowed_output_matches_a_single_pass(seed):
    height, width = 4 * np.random.default_rng(seed).integers(1, 60, 2)
    pixels = torch.randint(256, (2, height, width, 3), dtype=torch.uint8)

    def blur_images(images):
        return F.avg_pool2d(F.pad(images.permute(0, 3, 1, 2).float(), [4] * 4, value=200), 12, 4)

    torch.testing.assert_close(run_in_windows(blur_images, pixels, 64, 4), blur_images(pixels))


@pytest.mark.parametrize(("name", "model_type"), [("centre", "timm"), ("centre", "dinov2"), ("classifier", "vit")])
def test_trained_weights_load_without_their_checkpoint(tmp_path, make_job, name, model_type):
    if model_type == "timm":
        write_timm_checkpoint(tmp_path / "checkpoint")
    else:
        write_transformers_checkpoint(tmp_path / "checkpoint", model_type)
    config = load_backbone_config(tmp_path, "checkpoint", "steps = 1" + "\nprobe_crops = 32" * (name != "centre"), name)
    weights = config.train(make_job(fields=1))
    expected_network = build_random_network(config).eval()
    expected_network.load_state_dict(weights.state)
    save_weights(tmp_path / "fold0", weights, GEOMETRY, 1)
    shutil.rmtree(tmp_path / "checkpoint")
    torch.testing.assert_close(
        config.load(*load_weights(tmp_path / "fold0"), CPU).network(PIXELS), expected_network(PIXELS)
    )
    assert str(tmp_path) not in (tmp_path / "fold0.json").read_text()


def test_stored_weights_use_published_transformers_names(tmp_path):
    write_transformers_checkpoint(tmp_path / "checkpoint", "dinov2")
    stored = {
        name.removeprefix("backbone.")
        for name in check_and_build_network(load_backbone_config(tmp_path, "checkpoint")).state_dict()
    }
    published = load_file(tmp_path / "checkpoint/model.safetensors")
    assert {name for name in published if not name.startswith(("layernorm", "encoder.layer.3"))} <= stored


def test_signature_depends_on_checkpoint_content_and_not_path(tmp_path):
    write_timm_checkpoint(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    def compute_key(directory):
        return compute_model_signature(load_backbone_recipe(tmp_path, directory), "classifier").key

    assert compute_key("a") == compute_key("b")
    save_file(create_tiny_vit().state_dict(), tmp_path / "b/model.safetensors")
    assert compute_key("a") != compute_key("b")


def test_backbone_name_is_a_path_only_if_a_checkpoint_exists(tmp_path):
    (tmp_path / "resnet18").mkdir()
    assert load_backbone_config(tmp_path, "resnet18").backbone == "resnet18"
    assert load_backbone_config(tmp_path, "hf-hub:owner/name@v1").backbone_source.repository == "owner/name@v1"
    assert load_backbone_config(tmp_path, "../x").start_file == tmp_path.parent / "x"
    assert load_backbone_config(tmp_path, "owner/name").pretrained
    assert not load_backbone_config(tmp_path, "owner/name", "pretrained = false").pretrained


def test_uni_example_builds_the_published_architecture():
    config = load_recipe(str(ROOT / "examples/uni.toml"), "kaggle").models["classifier"]
    assert config.backbone_source.repository == "MahmoodLab/UNI"
    architecture = timm_format.get_architecture("vit_large_patch16_224")
    architecture = architecture.model_copy(update={"arguments": config.backbone_args})
    with torch.device("meta"):
        network = CropNet(config, 8, Backbone(architecture))
        assert network.compute_feature_maps(torch.empty(1, 224, 224, 3))[-1].shape == (1, 1024, 14, 14)
    assert "backbone.model.blocks.23.ls1.gamma" in network.state_dict()


def test_building_best_needs_no_network_account_or_transformers(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "riva_kit",
        "kaggle",
        "build",
        "--owner",
        "me",
        "--out",
        "built",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "timm" in imported
    assert not imported & {"transformers", "kaggle", "kagglesdk"}
