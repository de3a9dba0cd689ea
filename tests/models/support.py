"""Configs, networks and trainers for the tests of the model kinds."""

from riva_kit.models._backbones import Backbone
from riva_kit.models._backbones.resolution import fetch_backbone, resolve_architecture
from riva_kit.models.yolo.engine import start, training
from riva_kit.recipes.loader import load_recipe

CLASS_COUNT = 8
FAST_YOLO_SETTINGS = {"epochs": 1, "min_epochs": 1, "image_size": 64, "batch": 8, "nominal_batch": 8}


def build_random_network(config):
    return config.build_untrained_network(CLASS_COUNT, Backbone(resolve_architecture(config.backbone_source)))


def build_pretrained_network(config):
    return config.build_untrained_network(CLASS_COUNT, fetch_backbone(config.backbone_source))


def make_yolo_config(strategy, size="demo", **changes):
    config = load_recipe("paper", size, stand_in=True).models[f"yolo-{strategy}"]
    return config.model_copy(update=(FAST_YOLO_SETTINGS if size == "demo" else {}) | changes)


def make_yolo_trainer(config, job, trainer_class=None):
    """Return a trainer that is set up and has not trained."""
    model = start.load_start_model(config, CLASS_COUNT)
    stage = training.create_stage(config, job, "training", job.train, job.dataset.names, model, job.clock.budget)
    trainer = (trainer_class or training.TRAINERS[config.strategy])(job, stage)
    trainer._setup_train()
    return trainer
