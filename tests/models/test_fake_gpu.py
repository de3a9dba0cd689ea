"""The Kaggle-size models on fake CUDA tensors, which have shapes, types and a device but no data."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from riva_kit.models.centre import training as centre
from riva_kit.models.classifier import training as classifier
from riva_kit.models.yolo.engine.start import load_start_model
from riva_kit.recipes.loader import load_recipe
from riva_kit.training.precision import enable_autocast
from riva_kit.training.weights import to_half_precision
from tests.models.support import build_random_network

CUDA = torch.device("cuda:0")
T4_GB = 14.5
MODELS = load_recipe("best", "kaggle").models | {"yolo": load_recipe("paper", "kaggle").models["yolo-loss"]}
FULL_VIT_L = {"backbone": "vit_large_patch16_224", "grad_checkpointing": True}
MODELS["centre-vit-l"] = MODELS["centre"].model_copy(update=FULL_VIT_L)
MODELS["classifier-vit-l"] = MODELS["classifier"].model_copy(
    update=FULL_VIT_L | {"layers": [11, 23], "tuned_share": 1, "input_size": 224}
)


def build_network(name):
    """Return the network with `requires_grad` set as in training. A timm network is on the meta device."""
    config = MODELS[name]
    if name == "yolo":
        return load_start_model(config.model_copy(update={"start": "yolo11m.yaml"}), 8)
    with torch.device("meta"):
        network = build_random_network(config)
    if config.kind != "centre":
        classifier.freeze_backbone(network, config.tuned_share)
    return network


def replace_with_fake_tensors(network, device):
    """`Module.to` cannot swap real tensors for fake ones."""
    records_gradients = device != CUDA  # Recording gradients would ask the missing driver for a stream.
    for module in network.modules():
        for name, tensor in module.named_parameters(recurse=False):
            requires_grad = records_gradients and tensor.requires_grad
            module._parameters[name] = torch.empty(tensor.shape, device=device, requires_grad=requires_grad)
        for name, tensor in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return network.train()


def compute_loss(name, network, device):
    config = MODELS[name]
    if name == "yolo":  # Its loss picks anchors by their values, which fake tensors lack.
        outputs = network(torch.empty(config.batch, 3, config.image_size, config.image_size, device=device))
        return outputs["scores"].float().mean() + outputs["boxes"].float().mean()
    pixels = torch.empty(config.batch, config.input_size, config.input_size, 3, dtype=torch.uint8, device=device)
    if config.kind != "centre":
        return classifier.compute_loss(network, pixels, torch.empty(config.batch, len(network.prior), device=device))
    grid = (config.input_size // 4,) * 2
    heat, offsets = (torch.empty(config.batch, *planes, *grid, device=device) for planes in ((), (2,)))
    return sum(centre.compute_loss(network, pixels, heat, offsets, heat.long()).values())


@pytest.mark.parametrize("name", MODELS)
def test_forward_pass_and_loss_stay_on_the_gpu_in_fp16(name, monkeypatch):
    network, output_formats = build_network(name), []
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)  # Autocast turns itself off otherwise.
        autocast = enable_autocast(CUDA)
    for module in network.backbone.modules() if name != "yolo" else network.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.register_forward_hook(lambda _, inputs, output: output_formats.append((output.device, output.dtype)))
    with FakeTensorMode(allow_non_fake_inputs=True), autocast:
        loss = compute_loss(name, replace_with_fake_tensors(network, CUDA), CUDA)
    assert (loss.device, loss.dtype, loss.shape) == (CUDA, torch.float32, ())
    assert set(output_formats) == {(CUDA, torch.float16)}


@pytest.mark.parametrize("name", MODELS)
def test_training_memory_fits_a_t4(name):
    assert 0.2 < estimate_memory_gb(name) < 0.8 * T4_GB


def test_full_vit_l_exceeds_a_t4_without_grad_checkpointing(monkeypatch):
    monkeypatch.setitem(MODELS, "plain", MODELS["centre-vit-l"].model_copy(update={"grad_checkpointing": False}))
    assert estimate_memory_gb("plain") > T4_GB


def estimate_memory_gb(name):
    network, saved_tensors, cpu = build_network(name), {}, torch.device("cpu")

    def record_tensor(tensor):
        saved_tensors[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor),
        torch.autocast("cpu", torch.float16),
    ):
        compute_loss(name, replace_with_fake_tensors(network, cpu), cpu)
    activations = sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors.values())
    # A trainable parameter also has a gradient and AdamW's two moments.
    weights = sum(tensor.numel() * (16 if tensor.requires_grad else 4) for tensor in network.parameters())
    print(f"{name}: {activations / 1e9:.1f} GB of activations and {weights / 1e9:.1f} GB of weights")
    return (activations + weights) / 1e9


def test_tensor_left_on_the_cpu_raises_an_error():
    network = build_network("probe")
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="device"):
        replace_with_fake_tensors(network, CUDA).mean = torch.zeros(network.mean.shape)
        compute_loss("probe", network, CUDA)


def test_best_weights_total_about_one_gigabyte():
    total_bytes = 0
    for name in load_recipe("best", "kaggle").models:
        for parameter in build_network(name).parameters():
            zeros = torch.zeros(1).expand(parameter.shape)
            stored = to_half_precision({"": zeros})[""]
            total_bytes += stored.numel() * stored.element_size() * (4 if parameter.requires_grad else 1)
    print(f"{total_bytes / 1e9:.2f} GB")
    assert total_bytes < 1.03e9
