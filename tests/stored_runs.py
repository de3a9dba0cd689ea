"""Run directories that earlier releases wrote, kept in tests/fixtures/runs/ without their weights.

A fixture holds each tensor's name, shape and type, from which a seed regenerates it. Its expected
predictions are those that the release itself made with the regenerated weights. To record a release:

    python -m tests.stored_runs COMMIT best
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures/runs"
FIELD_SIDE, FIELD_COUNTS = 320, {"train": 12, "val": 3, "test": 2}
WEIGHT_GAIN, HEAD_GAIN = 1.55, 0.1  # A small head keeps the probabilities from saturating.
RECIPES = {
    "paper": "[yolo]\nepochs = 20\nminutes = 30\n[models.yolo-transfer]\nenabled = false\n",
    "best": "[fusion]\nviews = 2\n[centre]\nsteps = 60\nminutes = 30\n"
    "[classifier]\nsteps = 10\nprobe_crops = 256\nminutes = 30\n"
    '[models.probe]\nbackbone = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"\n',  # not ImageNet's mean and deviation
}


def draw_data(directory):
    """Discs on a pattern, in integer arithmetic, so that no library version changes the data's hash."""
    rng, (rows, columns) = np.random.RandomState(0), np.mgrid[:FIELD_SIDE, :FIELD_SIDE]
    (directory / "annotations").mkdir(parents=True)
    for split, field_count in FIELD_COUNTS.items():
        (directory / "images" / split).mkdir(parents=True)
        lines = ["image_filename,x,y,width,height,class"]
        for index in range(field_count):
            name, image = f"{split}{index}_1.png", rng.randint(200, 240, (FIELD_SIDE, FIELD_SIDE, 3))
            for x, y in np.array([[80, 80], [240, 80], [80, 240], [240, 240]]) + rng.randint(-30, 30, (4, 2)):
                class_id = rng.randint(3)
                image[(columns - x) ** 2 + (rows - y) ** 2 < (14 + 4 * class_id) ** 2] = np.roll(
                    [40, 60, 160], class_id
                )
                lines.append(f"{name},{x},{y},100,100,{class_id}")
            Image.fromarray(image.astype(np.uint8)).save(directory / "images" / split / name)
        if split != "test":
            (directory / "annotations" / f"{split}.csv").write_text("\n".join(lines) + "\n")
    return directory


def generate_tensor(name, shape, dtype):
    """Scaled so that an image's signal reaches the last layer, and the predictions depend on every layer."""
    if name.endswith("dfl.conv.weight"):  # a YOLO's constant, which turns bins into distances
        return np.arange(shape[1], dtype=dtype).reshape(shape)
    noise = np.asarray(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))
    if len(shape) > 1:
        gain = HEAD_GAIN if name.startswith("head.") else WEIGHT_GAIN
        return (noise * gain / np.sqrt(np.prod(shape[1:]))).astype(dtype)
    return np.asarray(0.05 * noise + name.endswith(("weight", "running_var", "std")), dtype)


def write_seeded_weights(run, tensors_by_file):
    """Write the weights, and enter their hashes in the manifests."""
    for file, tensors in tensors_by_file.items():
        save_file({name: generate_tensor(name, *description) for name, description in tensors.items()}, run / file)
    for path in [*run.glob("models/*/manifest.json"), run / "manifest.json"]:
        manifest = json.loads(path.read_bytes())
        for file in manifest["files"]:
            if file.endswith((".safetensors", "manifest.json")):
                manifest["files"][file] = hashlib.sha256((path.parent / file).read_bytes()).hexdigest()
        path.write_text(json.dumps(manifest, indent=2) + "\n")


def restore_run(fixture_name, run):
    shutil.copytree(FIXTURES / fixture_name / "run", run)
    write_seeded_weights(run, json.loads((FIXTURES / fixture_name / "tensors.json").read_bytes()))
    return run


def remove_final_files(run):
    """Leave the run as if it had been killed after its last model."""
    for file in ("manifest.json", "recipe.json", "fusion.json"):
        (run / file).unlink()
    shutil.rmtree(run / "predictions")


def describe_tensors(path):
    return {name: [tensor.shape, str(tensor.dtype)] for name, tensor in load_file(path).items()}


def record_release(commit, recipe_name, directory):
    archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)

    def run_release(*arguments):
        subprocess.run([sys.executable, "-m", "riva_kit", *arguments], cwd=directory, check=True)

    data, run, recipe = draw_data(directory / "data"), directory / "run", directory / "recipe.toml"
    recipe.write_text(f'extends = "{recipe_name}"\n{RECIPES[recipe_name]}')
    train = ["train", data, "--recipe", recipe, "--size", "demo", "--out", run]
    run_release(*train)
    fixture = FIXTURES / f"format-{json.loads((run / 'manifest.json').read_bytes())['format']}-{recipe_name}"
    shutil.copytree(run, fixture / "run", ignore=shutil.ignore_patterns("*.safetensors", "*.lock"))
    shutil.copy(recipe, fixture)
    tensors = {path.relative_to(run).as_posix(): describe_tensors(path) for path in sorted(run.rglob("*.safetensors"))}
    (fixture / "tensors.json").write_text(json.dumps(tensors, separators=(",", ":")) + "\n")
    write_seeded_weights(run, tensors)
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # The tests predict in fp32.
    run_release("predict", run, data, "--out", fixture.resolve() / "expected-test.csv")
    remove_final_files(run)
    run_release(*train)
    shutil.copy(run / "predictions/ensemble.csv", fixture / "expected-val.csv")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record_release(*sys.argv[1:], Path(scratch))
