import contextlib
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from riva_kit.data.boxes import BOX_COLUMNS, CELL_COLUMNS
from riva_kit.training.weights import Geometry

ROOT = Path(__file__).parents[1]
GEOMETRY = Geometry(8, (100.0, 100.0), 512)  # of the synthetic fields
TRAIN_CSV = "annotations/annotations/train.csv"
VAL_CSV = "annotations/annotations/val.csv"
IMAGES = "images/images"


def make_boxes(*rows):
    """Rows of image, x, y, conf, class, as 100 px boxes."""
    return pd.DataFrame(
        [(i, x, y, 100.0, 100.0, conf, class_id) for i, x, y, conf, class_id in rows], columns=BOX_COLUMNS
    )


def make_cells(*rows):
    return pd.DataFrame([(i, x, y, 100.0, 100.0, class_id) for i, x, y, class_id in rows], columns=CELL_COLUMNS)


def make_random_case(seed, fields=6, false_alarms=40):
    """Truth, and predictions with misses, wrong classes, tied confidences and boxes that overhang."""
    rng = np.random.default_rng(seed)
    truth, predictions = [], []
    for field in range(fields):
        name = f"slide{field // 2}_{field}.png"
        for x, y in rng.uniform(0, 1024, (rng.integers(1, 15), 2)):
            truth.append((name, x, y, class_id := rng.integers(6)))
            for _ in range(rng.integers(3)):
                predicted_class = class_id if rng.random() < 0.7 else rng.integers(8)
                predictions.append((name, *(rng.normal((x, y), 8)), round(rng.random(), 2), predicted_class))
        predictions += [(name, *rng.uniform(0, 1024, 2), round(rng.random() / 2, 2), 0) for _ in range(false_alarms)]
    return make_boxes(*predictions), make_cells(*truth)


def score_with_pycocotools(predictions, truth):
    """mAP50-95, mAP50 and each class's AP, by the reference implementation with its default settings."""
    ids = {name: i + 1 for i, name in enumerate(sorted({*truth.image_filename, *predictions.image_filename}))}

    def to_coco_records(table):
        return [
            {
                "id": number + 1,
                "image_id": ids[row["image_filename"]],
                "category_id": row["class"],
                "bbox": [row["x"] - row["width"] / 2, row["y"] - row["height"] / 2, row["width"], row["height"]],
                "area": row["width"] * row["height"],
                "iscrowd": 0,
                "score": row.get("conf", 1),
            }
            for number, row in enumerate(table.to_dict("records"))
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        images, categories = [{"id": i} for i in ids.values()], [{"id": i} for i in range(8)]
        coco.dataset = {"info": {}, "images": images, "categories": categories, "annotations": to_coco_records(truth)}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(to_coco_records(predictions)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    per_class = evaluation.eval["precision"][..., 0, -1].mean((0, 1))
    return evaluation.stats[0], evaluation.stats[1], per_class[per_class >= 0]


def make_command_line(*arguments):
    return [sys.executable, "-m", "riva_kit", *map(str, arguments)]


def run_kit(kit, *arguments):
    """Run a command with the riva_kit that is in the directory `kit`."""
    return subprocess.run(make_command_line(*arguments), cwd=kit, capture_output=True, text=True)


def read_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_recipe(directory, text, extends="paper"):
    path = directory / "recipe.toml"
    path.write_text(f'extends = "{extends}"\n{text}')
    return path


QUICK_BEST = """
[centre]
steps = 4
[classifier]
steps = 2
probe_crops = 64
[fusion]
views = 1
crop_views = 1
"""
