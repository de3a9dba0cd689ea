"""A YOLO's start model: an architecture's YAML, released weights by name, or a local checkpoint."""

import copy
import io
import re
from functools import cache
from pathlib import Path

import torch
from ultralytics.nn.modules import Detect, v10Detect
from ultralytics.nn.tasks import DetectionModel, load_checkpoint
from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES, attempt_download_asset

from riva_kit.messages import UserError, log_info
from riva_kit.models.yolo import YoloConfig
from riva_kit.utils.files import write_bytes

SUPPORTED_FAMILIES = "YOLOv3, v5, v6, v8, v9, v10, 11, 12 or 26"
MAX_STRIDE = 32  # Images are padded to a multiple of it.
# The suffix that distinguishes the name of released weights from the name of their architecture.
RELEASE_SUFFIX = re.compile(r"(u|-oiv7|-distill|-objv1(-\d+)?)?\.pt$")

# Six convolutions and Ultralytics' head at stride 8. It learns the synthetic fields in a few seconds on a CPU.
DEMO_NAME = "yolo-demo.yaml"
DEMO_ARCHITECTURE = {
    "backbone": [[-1, 1, "Conv", [width, 3, stride]] for width, stride in [(8, 2), (16, 2), (32, 2), *[(32, 1)] * 3]],
    "head": [[[-1], 1, "Detect", ["nc"]]],
    "reg_max": 8,
    "nc": 80,
}


def fetch_start_weights(config: YoloConfig) -> Path | None:
    """Return the start weights' file, or None for random weights. A released name is downloaded once."""
    if config.has_random_start:
        return None
    if config.start not in GITHUB_ASSETS_NAMES:
        if not Path(config.start).is_file():
            raise UserError(
                f"The start weights {config.start} do not exist. Set start to a file, or to a name such as yolo11m.pt."
            )
        return Path(config.start)
    cache_path = Path(torch.hub.get_dir()) / "ultralytics" / config.start
    if not cache_path.is_file():
        _check_released_name(config.start)
        log_info(f"downloading {config.start}")
        try:
            attempt_download_asset(cache_path, progress=False)
        except OSError as error:
            log_info(str(error))
    if not cache_path.is_file():
        raise UserError(f"Could not download {config.start}. Check the connection, or set start to a local copy.")
    return cache_path


def _is_plain_detector(model: DetectionModel) -> bool:
    """Other heads train without an error, but their masks, key points or angles would be read as classes."""
    is_detector = isinstance(model, DetectionModel) and type(model.model[-1]) in (Detect, v10Detect)
    return is_detector and model.yaml.get("channels", 3) == 3 and max(model.stride.tolist()) <= MAX_STRIDE


def _load_detector(source: Path | str, class_count: int, name: str) -> DetectionModel:
    """Load `source`, a checkpoint's path or the name of an architecture's YAML. Errors refer to it as `name`."""
    advice = f"Start from a {SUPPORTED_FAMILIES} detector; docs/backbones.md lists them."
    try:
        if isinstance(source, Path):
            model = load_checkpoint(source)[0]
        else:
            architecture = copy.deepcopy(DEMO_ARCHITECTURE) if source == DEMO_NAME else source
            model = DetectionModel(architecture, nc=class_count, verbose=False)
    except Exception as error:  # Unpickling an arbitrary file can raise any exception.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not a YOLO detector that Ultralytics can load ({cause}). {advice}") from error
    if not _is_plain_detector(model):
        raise UserError(f"The kit cannot train {name}. {advice}")
    if model.is_fused():
        raise UserError(f"{name} was fused for inference, so most of it would not load. Use unfused weights.")
    return model


def load_start_model(config: YoloConfig, class_count: int) -> DetectionModel:
    """Return the model that `config.start` names. `class_count` applies only to random weights."""
    if config.has_random_start:
        torch.manual_seed(config.seed)
    return _load_detector(fetch_start_weights(config) or config.start, class_count, config.start)


@cache
def _check_released_name(name: str) -> None:
    _load_detector(RELEASE_SUFFIX.sub(".yaml", name), 2, name)


def check_start_model(config: YoloConfig) -> None:
    """Raise a UserError for an unsupported start. Released weights are checked by architecture, without a download."""
    if config.start in GITHUB_ASSETS_NAMES:
        _check_released_name(config.start)
    else:
        load_start_model(config, 2)


def pack_start_model(config: YoloConfig, path: Path) -> None:
    """Write only the model to `path`. Ultralytics' checkpoints also record local paths and the git remote."""
    model, buffer = load_start_model(config, 2), io.BytesIO()
    model.args, model.pt_path = {}, None
    model.yaml.pop("yaml_file", None)
    torch.save({"model": model}, buffer)
    write_bytes(path, buffer.getbuffer())
