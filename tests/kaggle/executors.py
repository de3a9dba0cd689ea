"""The loopback server's kernel executors, which run a pushed kernel or write stub outputs for it."""

import os
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

from riva_kit.data.submission import write_submission
from riva_kit.kaggle.dry_run.image import run_kernel_locally
from riva_kit.kaggle.kernel import mounts
from riva_kit.kaggle.kernel.mounts import hash_dataset
from riva_kit.kaggle.settings import KernelSettings, get_model_output_directory
from riva_kit.runs.store.manifest import ModelManifest, PausedManifest, RunManifest, StoredScore, copy_model
from riva_kit.runs.store.partitions import get_fold_names
from riva_kit.utils.files import write_json
from tests.support import make_boxes

EXECUTION_LOCK = threading.Lock()
USAGE = {"peak_ram_gb": 9.0, "peak_gpu_gb": 11.0, "steps_per_second": 2.0, "steps_per_epoch": 300, "most_steps": 20_000}
USAGE["share_of_time"] = 1


def execute_in_subprocess(request, inputs, output):
    log = Path(f"{output}.log")
    with EXECUTION_LOCK, log.open("w") as file:
        status = run_kernel_locally(request["text"], inputs, output, file)
    return "ERROR" if status else "COMPLETE", "", log.read_text()


def parse_kernel_settings(request):
    """The settings of a pushed script, and the name of its kernel."""
    exec(request["text"].partition('"""')[0], variables := {})
    is_training = "PUBLISH" in variables
    name = request["text"].rpartition('run_training_kernel("')[2].partition('"')[0] if is_training else "inference"
    return KernelSettings.model_validate(variables["SETTINGS"]), name


def run_in_process(source, inputs, working, python=None):
    """Run a built script's settings and entry point in this process, which has already imported torch.

    Returns the exit code or message.
    """
    from riva_kit.kaggle.kernel import inference, startup, training

    settings, name = parse_kernel_settings({"text": source})
    working.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        (root / "working").symlink_to(working.resolve())
        for input_name, directory in inputs.items():
            mounts.get_mount_path(root, input_name).parent.mkdir(parents=True, exist_ok=True)
            mounts.get_mount_path(root, input_name).symlink_to(directory.resolve())
        write_json(root / "settings.json", settings.model_dump(mode="json"))
        variables = {mounts.ROOT_VARIABLE: str(root), "RIVA_KERNEL_STARTED": str(time.time())}
        with patch.dict(os.environ, variables), patch.object(startup, "SETTINGS_FILE", root / "settings.json"):
            try:
                inference.run_inference_kernel() if name == "inference" else training.run_training_kernel(name)
            except SystemExit as error:
                return error.code
    return 0


def execute_in_process(request, inputs, output):
    with EXECUTION_LOCK:
        error = run_in_process(request["text"], inputs, output)
    return ("ERROR", "", error) if error else ("COMPLETE", "", "")


def execute_stub(request, inputs, output, paused_models=(), failure=None):
    """Write outputs of the right format. The models in `paused_models` are left unfinished, with `failure`."""
    settings, name = parse_kernel_settings(request)
    if any(
        source not in inputs or hash_dataset(inputs[source]) != expected
        for source, expected in settings.contents.items()
    ):
        return "ERROR", "", "error: an input is stale\n"
    if name == "inference":
        for model in settings.recipe.models:
            copy_model(inputs[settings.get_dataset_slug(model)], output / "run/models" / model)
        write_json(output / "run/recipe.json", settings.recipe.model_dump())
        scores = {"ensemble": StoredScore(map50_95=0.25, map50=0.5, on="val")}
        RunManifest(scores=scores, smoke=settings.recipe.smoke).write(output / "run", [])
        write_submission(make_boxes(("a.png", 300, 300, settings.recipe.fusion.iou, 0)), output / "submission.csv")
    for model in settings.get_trained_models(name):
        directory = get_model_output_directory(model, name, output)
        record = settings.signatures[model].to_record().model_dump()
        files = [directory / f"{fold}.json" for fold in get_fold_names(settings.recipe, model)]
        files += [
            directory / ("weights.resume" if model in paused_models else f"{index}.safetensors") for index in range(3)
        ]
        for path in files:
            write_json(path, {"stamp": settings.stamp, "usage": USAGE})
        if model in paused_models:
            PausedManifest(**record, seconds_left=[600], failure=failure).write(directory, files)
        else:
            ModelManifest(**record).write(directory, files)
    return "COMPLETE", "", "done\n"
