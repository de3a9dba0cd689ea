"""Synthetic fields for dry runs and tests. Scores on them do not predict scores on real smears."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from riva_kit.data.boxes import IMAGE
from riva_kit.data.check import load_data
from riva_kit.data.dataset import RIVA
from riva_kit.data.layout import SYNTHETIC_MARKER
from riva_kit.data.sipakmed import write_stand_in
from riva_kit.data.submission import SUBMISSION_COLUMNS

FIELD_SIZE = 512
BOX_SIZE = 100
FIELD_COUNTS = {"train": 48, "val": 16, "test": 8}
CLASS_PROBABILITIES = np.array([4, 2, 3, 2, 2, 2, 2, 2]) / 19
# Per class: the cytoplasm's colour and the nucleus's radius. Classes come in pairs that share a hue and whose radii
# overlap, so a model needs both features, and the Bayes error is not zero.
CLASS_APPEARANCES = (
    ((70, 200, 215), 9),
    ((70, 200, 215), 15),
    ((90, 190, 70), 9),
    ((90, 190, 70), 15),
    ((240, 135, 40), 13),
    ((240, 135, 40), 20),
    ((205, 45, 110), 16),
    ((205, 45, 110), 24),
)
RADIUS_DEVIATION, POSITION_DEVIATION = 2.0, 2.0  # pixels
HARD_NEGATIVE_FRACTION = 0.15  # of the shapes; they have no nucleus and no annotation


def draw_field(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[float, float, int]]]:
    """An image, and the x, y and class id of each cell. Positions have Gaussian noise, like manual annotations."""
    image = Image.new("RGB", (FIELD_SIZE, FIELD_SIZE), tuple(rng.integers(228, 246, 3).tolist()))
    draw = ImageDraw.Draw(image)
    for speck in rng.uniform(0, FIELD_SIZE, (20, 2)):
        draw.circle(speck.tolist(), rng.uniform(1, 4), fill=(170, 160, 175))
    centres: list[tuple[float, float]] = []
    cells = []
    for x, y in rng.uniform(20, FIELD_SIZE - 20, (40, 2)).round().tolist():
        if any(np.hypot(x - other_x, y - other_y) <= 0.9 * BOX_SIZE for other_x, other_y in centres):
            continue
        centres.append((x, y))
        class_id = int(rng.choice(len(CLASS_APPEARANCES), p=CLASS_PROBABILITIES))
        (colour, radius), (x_radius, y_radius) = CLASS_APPEARANCES[class_id], rng.uniform(38, 48, 2)
        draw.ellipse(
            (x - x_radius, y - y_radius, x + x_radius, y + y_radius), tuple((colour + rng.integers(-9, 10, 3)).tolist())
        )
        if rng.random() >= HARD_NEGATIVE_FRACTION:
            draw.circle((x, y), max(5, rng.normal(radius, RADIUS_DEVIATION)), fill=(45, 25, 80))
            label_x, label_y = rng.normal((x, y), POSITION_DEVIATION).round().tolist()
            cells.append((label_x, label_y, class_id))
    noisy = np.asarray(image) + rng.normal(0, 3, (FIELD_SIZE, FIELD_SIZE, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), cells


def draw_competition(root: Path, field_counts: dict[str, int] = FIELD_COUNTS, seed: int = 0) -> Path:
    """Write `field_counts` fields per split in the competition's layout, two per slide. Returns `root`."""
    rng = np.random.default_rng(seed)
    annotation_directory = root / "annotations/annotations"
    annotation_directory.mkdir(parents=True)
    (root / SYNTHETIC_MARKER).write_text("Drawn by riva-kit. These are not real smears.\n")
    for split, field_count in field_counts.items():
        image_directory = root / "images/images" / split
        image_directory.mkdir(parents=True)
        rows = []
        for index in range(field_count):
            name = f"SYNTHETIC_{split}{index // 2}_{index}.png"
            image, cells = draw_field(rng)
            image.save(image_directory / name, compress_level=1)
            rows += [(name, x, y, BOX_SIZE, BOX_SIZE, RIVA.names[class_id], class_id) for x, y, class_id in cells]
        if split != "test":
            table = pd.DataFrame(rows, columns=[IMAGE, "x", "y", "width", "height", "class_name", "class"])
            table.to_csv(annotation_directory / f"{split}.csv", index=False)
    (annotation_directory / "sample_submission.csv").write_text(",".join(SUBMISSION_COLUMNS) + "\n")
    return root


def draw_sipakmed(scratch_directory: Path) -> Path:
    """Write synthetic fields in SIPaKMeD's layout under `scratch_directory`, and return the layout's root."""
    competition = draw_competition(scratch_directory / "others", {"train": 96, "val": 1}, seed=1)
    return write_stand_in(load_data(competition).train, scratch_directory / "sipakmed")
