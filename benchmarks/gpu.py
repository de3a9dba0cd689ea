"""Train and predict with a recipe at Kaggle size on one GPU whose memory is capped at a T4's, and print the peaks.

    python benchmarks/gpu.py DATA best
    python benchmarks/gpu.py DATA paper

The weights start at random, so that it needs no download. The memory figures hold, and the scores mean nothing.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from riva_kit.cli import main as run_command

T4_BYTES = 14.5e9
SETTINGS = {
    "best": [
        *("centre.steps=120", "models.classifier.steps=40"),
        *("models.probe.probe_crops=2000", "models.classifier.probe_crops=1000"),
        *(f"models.{model}.pretrained=false" for model in ("centre", "probe", "classifier")),
    ],
    "paper": ["yolo.start=yolo11m.yaml", "yolo.epochs=3"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("recipe", choices=SETTINGS)
    args = parser.parse_args()
    torch.cuda.set_per_process_memory_fraction(T4_BYTES / torch.cuda.get_device_properties(0).total_memory)
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory, "run")
        options = ["--recipe", args.recipe, "--size", "kaggle", "--sipakmed", "stand-in", "--out", str(run)]
        run_command(["train", args.data, *options, *(f"--set={setting}" for setting in SETTINGS[args.recipe])])
        for path in sorted(run.glob("models/*/*.json")):
            if usage := json.loads(path.read_bytes()).get("usage"):
                print(f"{path.parent.name} {path.stem}: {usage['peak_gpu_gb']:.1f} GB")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run_command(["predict", str(run), args.data, "--out", f"{directory}/submission.csv"])
        print(f"predict: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")
        run_command(["validate", f"{directory}/submission.csv", "--images", args.data])


if __name__ == "__main__":
    main()
