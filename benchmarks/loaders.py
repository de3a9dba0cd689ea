"""For speed.py: pixels per second that each model's loader gives on one core, at Kaggle size, batching included."""

import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from riva_kit.data.check import Data
from riva_kit.models.centre import training as centre
from riva_kit.models.centre.network import compute_heat_sigma
from riva_kit.models.classifier.training import TrainingCrops
from riva_kit.models.yolo.engine import datasets
from riva_kit.models.yolo.export import export_fields
from riva_kit.recipes.loader import load_recipe
from riva_kit.training.loading import CachedFields, SampleStream
from riva_kit.training.weights import Geometry

SECONDS = 6


def _measure_rate(batches: Iterable[torch.Tensor]) -> float:
    """By the time of every thread, so that a library's own threads gain nothing."""
    thread_count, pixels, started = torch.get_num_threads(), 0, time.process_time()
    torch.set_num_threads(1)
    for batch in batches:
        pixels += batch.numel() // 3
        if (seconds := time.process_time() - started) > SECONDS:
            break
    torch.set_num_threads(thread_count)
    return pixels / seconds


def _measure_yolo_rate(dataset: torch.utils.data.Dataset, batch: int) -> float:
    epochs = itertools.repeat(DataLoader(dataset, batch, shuffle=True, collate_fn=dataset.collate_fn))
    return _measure_rate(sample["img"] for epoch in epochs for sample in epoch)


def measure_rates(loaded: Data) -> Iterator[tuple[str, float]]:
    """The stock loader comes first, and then the stock loader with its own cache turned on."""
    from ultralytics.cfg import get_cfg  # after the kit's engine, which turns its analytics off
    from ultralytics.data.build import build_yolo_dataset

    recipe, yolo = load_recipe("best", "kaggle"), load_recipe("paper", "kaggle").models["yolo-loss"]
    train, names = loaded.train, loaded.dataset.names
    geometry = Geometry(len(names), loaded.dataset.resolved_box_size, yolo.image_size)
    data = {"names": dict(enumerate(names)), "nc": len(names), "channels": 3}
    with tempfile.TemporaryDirectory() as scratch:
        directory = export_fields(train, Path(scratch), yolo.image_size)
        for name, cache in (("stock", False), ('stock with `cache="ram"`', "ram")):
            settings = get_cfg(overrides={"imgsz": yolo.image_size, "cache": cache, "augmentations": []})
            yield name, _measure_yolo_rate(build_yolo_dataset(settings, directory, yolo.batch, data), yolo.batch)
        with_variants = export_fields(train, Path(scratch, "variants"), yolo.image_size, with_variants=True)
        data |= {"noise": yolo.noise, "seed": 0}
        kit_datasets = {
            "`yolo-loss`, `yolo-transfer`": datasets.TrainingDataset,
            "`yolo-sampling`": datasets.WeightedDataset,
        }
        for name, dataset in kit_datasets.items():
            yield name, _measure_yolo_rate(dataset(with_variants, yolo.batch, settings, data), yolo.batch)
    for name in recipe.models_with_folds:
        config = recipe.models[name]
        if config.role == "detector":
            cached = CachedFields.load(train, geometry.class_count, config.scale)
            draw = partial(centre.draw_sample, cached, config.input_size, compute_heat_sigma(config, geometry))
        else:
            draw = TrainingCrops(config, train, loaded.dataset, geometry).draw_sample
        yield f"`{name}`", _measure_rate(batch[0] for batch in DataLoader(SampleStream(draw, [0]), config.batch))
