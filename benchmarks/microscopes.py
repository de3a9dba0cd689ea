"""The score of a run on its val fields, as other microscopes and stains would show them.

python benchmarks/microscopes.py DATA RUN
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from riva_kit.data.boxes import XYWH
from riva_kit.data.check import load_data
from riva_kit.data.fields import Fields
from riva_kit.data.tables import read_predictions
from riva_kit.evaluation.metric import score

CHANGES = [(1, 1), (0.5, 1), (0.75, 1), (1.5, 1), (2, 1), (1, 1.6)]  # a scale and a density of stain


def score_changed_images(run: Path, val: Fields, scale: float, stain: float, scratch: Path) -> float:
    (directory := scratch / f"{scale}-{stain}").mkdir()
    lookup_table = (255 * np.linspace(0, 1, 256) ** stain).round().astype(int).tolist()
    for name, path in val.images.items():
        with Image.open(path) as image:
            size = round(image.width * scale), round(image.height * scale)
            image.resize(size, Image.Resampling.LANCZOS).point(lookup_table * 3).save(directory / name, quality=95)
    command = [sys.executable, "-m", "riva_kit", "predict", run, directory, "--out", scratch / "cells.csv"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    return score(read_predictions(scratch / "cells.csv"), val.cells.assign(**val.cells[XYWH] * scale)).map50_95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "run"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    val, scores = load_data(args.data).val, []
    print("| Scale | Stain | mAP50-95 | Fraction of the first row |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for scale, stain in CHANGES:
            scores.append(score_changed_images(args.run, val, scale, stain, Path(scratch)))
            print(f"| {scale} | {stain} | {scores[-1]:.3f} | {scores[-1] / scores[0]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
