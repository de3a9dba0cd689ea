"""What a set of kernels is built for: the recipe, the account, the competitions, and the names on Kaggle."""

import re
from collections.abc import Collection
from pathlib import Path

from pydantic import Field

from riva_kit.data.sipakmed import KAGGLE_DATASET
from riva_kit.data.tracks import Track
from riva_kit.messages import UserError
from riva_kit.models._config import Section
from riva_kit.recipes.schema import INFERENCE, Recipe
from riva_kit.runs.store.partitions import get_fold_names
from riva_kit.runs.store.signature import Signature, compute_model_signature
from riva_kit.runs.train.plan import Step, make_plan, select_ready_steps
from riva_kit.runs.train.schedule import compute_makespan, get_fold_seconds, group_models

COMPETITION_SLUGS = {
    "preliminary": "riva-cervical-cytology-challenge-isbi-2026",
    "track-a": "riva-cervical-cytology-challenge-track-a-isbi-final-evaluation",
    "track-b": "riva-cervical-cytology-challenge-track-b-isbi-final-evaluation",
}
COMPETITION_TRACKS = {slug: Track.B if name == "track-b" else Track.A for name, slug in COMPETITION_SLUGS.items()}
WEIGHTS_SUFFIX, START_SUFFIX, RESUME_SUFFIX = "w", "s", "r"  # of dataset slugs, which have 50 characters at most
START_FILENAME = "start.weights"  # Kaggle has been seen to unpack files named .pt.
SUBMISSION_FILENAME = "submission.csv"
REPORT_FILENAME = "report.html"
UNSCORED_FILENAME = "unscored.txt"  # It holds the cause, if the inference kernel left only its fallback submission.
SHARED_KERNEL = "shared"  # the kernel in which models without folds share the GPUs
GRACE_MINUTES = 20  # for installing and saving, before Kaggle stops a kernel that has hung
OVERDUE_MINUTES = 5  # after which the kit stops a kernel that Kaggle has not stopped


def resolve_competition(competition: str | None = None, track: str | None = None) -> tuple[str, Track]:
    """The slug and the track of `competition`, which is a key of COMPETITION_SLUGS or any slug."""
    requested_track = Track(track or Track.A)
    name = competition or f"track-{requested_track}"
    slug = COMPETITION_SLUGS.get(name, name)
    if not re.fullmatch(r"[\w-]+", slug, re.ASCII):
        raise UserError(f"{name!r} is not a competition. Give {', '.join(COMPETITION_SLUGS)}, or the slug in its URL.")
    actual_track = COMPETITION_TRACKS.get(slug, requested_track)
    if track and actual_track is not requested_track:
        raise UserError(f"{name} is a Track {actual_track.name} competition. Omit --track {track}, or choose another.")
    return slug, actual_track


def get_training_competition(slug: str) -> str:
    """The competition whose labels train the models for `slug`. One without classes uses Track A's labels."""
    return slug if COMPETITION_TRACKS.get(slug, Track.A).has_classes else COMPETITION_SLUGS["track-a"]


def get_model_output_directory(model_name: str, kernel_name: str, output_directory: Path) -> Path:
    """The model's directory in the output of the kernel that trains it."""
    return output_directory / model_name if kernel_name == SHARED_KERNEL else output_directory


class KernelSettings(Section):
    """The settings that every built kernel embeds. A `kernel_name` is a model's name, SHARED_KERNEL or INFERENCE."""

    recipe: Recipe
    signatures: dict[str, Signature]
    starts: list[str]  # the models whose starting weights are uploaded from the user's machine as a dataset
    shared: list[str]  # the models that the shared kernel trains
    owner: str
    competition: str
    train_competition: str
    track: str
    test_folder: str | None
    sipakmed: str
    docker_image: str | None = None
    # The models that resume an earlier kernel's work, each with the remaining seconds of its unfinished folds.
    resumed: dict[str, list[float] | None] = Field(default_factory=dict)
    contents: dict[str, str] = Field(default_factory=dict)  # by dataset, the hash that its mount must have
    stamp: str = ""  # identifies one push
    publish: bool = False

    def make_plan(self) -> list[Step]:
        return make_plan(self.recipe)

    @property
    def kernel_names(self) -> list[str]:
        return [*self.recipe.models, *([SHARED_KERNEL] if len(self.shared) > 1 else []), INFERENCE]

    def get_kernel_slug(self, kernel_name: str) -> str:
        return f"{self.owner}/riva-{'smoke-' if self.recipe.smoke else ''}{self.recipe.name}-{kernel_name}"

    def get_dataset_slug(self, model_name: str, suffix: str = WEIGHTS_SUFFIX) -> str:
        return f"{self.get_kernel_slug(model_name)}-{suffix}"

    def get_trained_models(self, kernel_name: str) -> list[str]:
        """The models that the kernel trains."""
        return {SHARED_KERNEL: self.shared, INFERENCE: []}.get(kernel_name, [kernel_name])

    def get_loaded_models(self, kernel_name: str) -> list[str]:
        """The models whose trained weights the kernel reads."""
        dependencies = set().union(*map(self.recipe.get_dependencies, self.get_trained_models(kernel_name)))
        return [name for name in self.recipe.models if kernel_name == INFERENCE or name in dependencies]

    def get_fold_durations(self, kernel_name: str) -> list[float]:
        """The seconds of each fold that the kernel has to train."""
        recipe, durations = self.recipe, []
        for name in self.get_trained_models(kernel_name):
            fold_seconds = get_fold_seconds(recipe, name, recipe.kaggle.devices)
            durations += self.resumed.get(name) or [fold_seconds] * len(get_fold_names(recipe, name))
        return durations

    def get_planned_minutes(self, kernel_name: str) -> float:
        if kernel_name == INFERENCE:
            return self.recipe.kaggle.inference_minutes
        return compute_makespan(self.get_fold_durations(kernel_name), self.recipe.kaggle.devices) / 60

    def get_pause_minutes(self, kernel_name: str) -> float:
        """When an unfinished training kernel saves its work for the next kernel, well before its timeout."""
        return min(self.get_planned_minutes(kernel_name) + GRACE_MINUTES / 2, self.recipe.kaggle.kernel_hours * 60)

    def get_timeout_minutes(self, kernel_name: str) -> float:
        if kernel_name == INFERENCE:
            return self.get_planned_minutes(kernel_name)
        return min(self.get_planned_minutes(kernel_name), self.recipe.kaggle.kernel_hours * 60) + GRACE_MINUTES

    def to_gpu_hours(self, minutes: float) -> float:
        return minutes / 60 if self.recipe.size == "kaggle" else 0.0

    def get_external_datasets(self, model_names: Collection[str]) -> list[str]:
        """The datasets that these models read and that the kit does not publish."""
        datasets = [source.dataset for name in model_names for source in self.recipe.get_sources(name).values()]
        sipakmed = self.sipakmed if any(map(self.recipe.needs_sipakmed, model_names)) else None
        return list(dict.fromkeys(filter(None, [sipakmed, *datasets])))

    def needs_test_images(self, model_name: str) -> bool:
        """Whether the model trains on pseudo-labels of the competition's test images."""
        return bool(self.recipe.get_teachers(model_name)) and not self.recipe.pseudo_labels.dataset

    def get_dataset_sources(self, kernel_name: str) -> list[str]:
        model_names = self.get_trained_models(kernel_name)
        return [
            *map(self.get_dataset_slug, self.get_loaded_models(kernel_name)),
            *self.get_external_datasets(model_names),
            *(self.get_dataset_slug(name, START_SUFFIX) for name in model_names if name in self.starts),
            *(self.get_dataset_slug(name, RESUME_SUFFIX) for name in model_names if name in self.resumed),
        ]

    def get_competition_sources(self, kernel_name: str) -> list[str]:
        reads_test = kernel_name == INFERENCE or any(map(self.needs_test_images, self.get_trained_models(kernel_name)))
        return sorted({self.train_competition, self.competition if reads_test else self.train_competition})


def _require_portable_recipe(recipe: Recipe) -> None:
    """Raise a UserError for a part of `recipe` that cannot reach a kernel."""
    for name, config in recipe.models.items():
        if config.start_file and not config.compute_start_hash():
            raise UserError(
                f"The starting weights {config.start_file} do not exist. A path is relative to the recipe file."
            )
        for section, source in recipe.get_sources(name).items():
            if not source.dataset:
                raise UserError(
                    f"A kernel cannot read {section}.folder. Upload it as a private Kaggle dataset, and name that"
                    " with dataset = 'OWNER/SLUG'."
                )
    if SHARED_KERNEL in recipe.models:
        raise UserError(f"On Kaggle, {SHARED_KERNEL} is the name of a kernel. Give your model another name.")


def make_settings(
    recipe: Recipe,
    owner: str,
    competition: str | None = None,
    train_competition: str | None = None,
    track: str | None = None,
    test_folder: str | None = None,
    sipakmed: str | None = None,
    docker_image: str | None = None,
) -> KernelSettings:
    """Check the options of `riva kaggle` that have these names, and fill in their defaults."""
    if not re.fullmatch(r"[\w-]+", owner, re.ASCII):
        raise UserError(f"{owner!r} is not a Kaggle username. Give the name in your profile's URL.")
    _require_portable_recipe(recipe)
    independent_models = [step.name for step in select_ready_steps(make_plan(recipe), set())]
    slug, resolved_track = resolve_competition(competition, track)
    training_slug = resolve_competition(train_competition)[0] if train_competition else get_training_competition(slug)
    return KernelSettings(
        recipe=recipe,
        signatures={name: compute_model_signature(recipe, name) for name in recipe.models},
        starts=[name for name, config in recipe.models.items() if config.uploads_start_weights],
        shared=list(group_models(recipe, independent_models, recipe.kaggle.devices)[0]),
        docker_image=docker_image,
        owner=owner,
        competition=slug,
        train_competition=training_slug,
        track=resolved_track.value,
        test_folder=test_folder,
        sipakmed=sipakmed or KAGGLE_DATASET,
    )
