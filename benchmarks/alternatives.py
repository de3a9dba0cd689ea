"""What a competitor would write without the kit. speed.py runs each as a process; none imports riva_kit.

python benchmarks/alternatives.py score PREDICTIONS.csv TRUTH.csv
python benchmarks/alternatives.py fuse OUT.csv A.csv B.csv ...
python benchmarks/alternatives.py predict OUT.csv IMAGES SETTINGS.json
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

XYWH = ["x", "y", "width", "height"]
SIDE = 1024


def compute_coco_map(boxes: pd.DataFrame, cells: pd.DataFrame) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    boxes, cells = (table.eval("x = x - width / 2\ny = y - height / 2") for table in (boxes, cells))
    ids = {name: number for number, name in enumerate(sorted({*boxes.image_filename, *cells.image_filename}), 1)}
    coco, listed = COCO(), cells[["image_filename", *XYWH, "class"]].itertuples(index=False)
    coco.dataset = {
        "info": {},
        "images": [{"id": number} for number in ids.values()],
        "categories": [{"id": class_id} for class_id in range(8)],
        "annotations": [
            {
                "id": n,
                "image_id": ids[name],
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": 0,
                "category_id": class_id,
            }
            for n, (name, *box, class_id) in enumerate(listed, 1)
        ],
    }
    coco.createIndex()
    rows = np.column_stack([boxes.image_filename.map(ids), boxes[[*XYWH, "conf", "class"]]])
    evaluation = COCOeval(coco, coco.loadRes(rows), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def score(predictions: str, truth: str) -> None:
    """The last line is the mAP, and the seconds that it took once the files were read."""
    import pycocotools.cocoeval  # noqa: F401

    tables = pd.read_csv(predictions), pd.read_csv(truth)
    started = time.perf_counter()
    print(compute_coco_map(*tables), time.perf_counter() - started)


def fuse_image(
    name: str, models: list[np.ndarray], weights: list[float] | None = None, side: int = SIDE
) -> pd.DataFrame:
    """`models` holds an array per model: corners in pixels, confidence, class."""
    from ensemble_boxes import weighted_boxes_fusion

    columns = zip(*((rows[:, :4] / side, rows[:, 4], rows[:, 5]) for rows in models), strict=True)
    corners, conf, classes = weighted_boxes_fusion(*columns, weights=weights, iou_thr=0.7, skip_box_thr=0.001)
    low, high = np.hsplit(corners * side, 2)
    table = pd.DataFrame(np.hstack([(low + high) / 2, high - low]), columns=XYWH)
    return table.assign(image_filename=name, conf=conf.clip(max=1), **{"class": classes.astype(int)})


def fuse(out: str, *files: str) -> None:
    def to_corners(table: pd.DataFrame) -> np.ndarray:
        centre, size = np.hsplit(table[XYWH].to_numpy(), 2)
        return np.hstack(
            [(centre - size / 2).clip(0, SIDE), (centre + size / 2).clip(0, SIDE), table[["conf", "class"]]]
        )

    models = [{name: to_corners(rows) for name, rows in pd.read_csv(file).groupby("image_filename")} for file in files]
    tables = [fuse_image(name, [model[name] for model in models]) for name in models[0]]
    pd.concat(tables, ignore_index=True).to_csv(out, index_label="id")


def predict(out: str, images: str, settings_file: str) -> None:
    """Each image is decoded once for the three models."""
    import cv2
    import torch
    from ultralytics import YOLO

    settings = json.loads(Path(settings_file).read_text())
    models, tables = [YOLO(path) for path in settings["checkpoints"]], []
    for path in sorted(Path(images).iterdir()):
        image, boxes = cv2.imread(str(path)), []
        for model in models:
            torch.set_num_threads(settings["threads"])  # Ultralytics leaves a core idle when it sets a model up.
            result = model.predict(image, imgsz=settings["size"], conf=0.001, rect=False, verbose=False)[0]
            boxes.append(result.boxes.data.numpy())
        tables.append(fuse_image(path.name, boxes, settings["weights"], max(image.shape)))
    pd.concat(tables, ignore_index=True).to_csv(out, index_label="id")


if __name__ == "__main__":
    {"score": score, "fuse": fuse, "predict": predict}[sys.argv[1]](*sys.argv[2:])
