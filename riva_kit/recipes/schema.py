"""The schema of a resolved recipe. The reference of recipe keys is generated from its field descriptions."""

import graphlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError, model_validator

from riva_kit.messages import UserError
from riva_kit.models._config import Count, Fraction, ModelConfig, Positive, Section
from riva_kit.models._registry import get_kind

ENSEMBLE, INFERENCE = "ensemble", "inference"  # reserved names: the fused model, and the step that fuses
SECOND_ROUND_SUFFIX = "-2"  # of the name of a model that trains on pseudo-labels
Size = Literal["kaggle", "cpu", "demo"]
ViewCount = Annotated[int, Field(ge=1, le=8)]
Name = Annotated[str, Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$", max_length=16)]  # used in slugs and directory names
DatasetSlug = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+/[A-Za-z0-9_-]+$")]


def _parse_model_config(model: Any) -> ModelConfig:
    return model if isinstance(model, ModelConfig) else get_kind(model.get("kind")).model_validate(model)


AnyModelConfig = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_parse_model_config)]


class Folds(Section):
    """How the labelled fields are partitioned for training and for fitting the fusion."""

    parts: int = Field(default=5, ge=2, description="The number of partitions by slide, at least 2.")
    # With fewer slides than `parts`, "holdout" holds out one slide.
    cover: Literal["holdout", "all"] = Field(
        default="holdout",
        description="`holdout` trains once without one partition of train; `all` trains every fold of train and val.",
    )


class Fusion(Section):
    """How the models' predictions are combined."""

    method: Literal["wbf", "points"] = Field(
        description="`points` matches nuclei and fits the weights; `wbf` (Weighted Boxes Fusion) takes only box"
        " detectors without folds."
    )
    weights: dict[str, Positive] = Field(
        default_factory=dict, description="A positive weight per model, 1 by default, from which fitted weights start."
    )
    iou: Fraction = Field(default=0.7, description="For `wbf`: the minimum IoU at which boxes are fused.")
    floor: Fraction = Field(default=0.001, description="For `wbf`: the minimum confidence of an input box.")
    views: ViewCount = Field(default=4, description="For `points`: test-time augmentations per field, from 1 to 8.")
    crop_views: ViewCount = Field(default=4, description="For `points`: test-time augmentations per crop, from 1 to 8.")
    adaptive_views: bool = Field(
        default=False,
        description="For `points`: whether nuclei that are probably normal get fewer crop views, and a rescorer"
        " only one.",
    )
    max_rows: Count = Field(
        default=100,
        description="For `points`: maximum rows per field and class; from 100 up, rows with `conf` >= 0.01 are"
        " kept too.",
    )


class Kaggle(Section):
    """The resources that Kaggle kernels are planned for."""

    devices: int = Field(
        default=1,
        ge=1,
        le=8,
        description="GPUs per kernel, up to 8; at other sizes without a GPU, the folds that train in parallel.",
    )
    kernel_hours: float = Field(
        default=11,
        gt=0,
        le=11.5,
        description="Hours until a training kernel checkpoints for the next; at most 11.5, within Kaggle's"
        " session limit.",
    )
    # The kernel always uses the recipe's views, so this must be raised after a timeout.
    inference_minutes: float = Field(
        default=30, gt=0, le=700, description="The inference kernel's time limit in minutes, at most 700."
    )


class Source(Section):
    """The location of additional images: a local directory, and the Kaggle dataset with the same content."""

    folder: str | None = None
    dataset: DatasetSlug | None = None

    def get_local_directory(self, section: str) -> Path:
        if self.folder is None:
            raise UserError(f"[{section}] has no local directory. Set its folder key, as in folder = 'data/more'.")
        return Path(self.folder)


class Extra(Source):
    """Additional labelled fields that every model trains on. They are never held out or scored."""

    folder: str | None = Field(
        default=None, description="A local directory in the kit's layout, relative to the recipe's."
    )
    dataset: DatasetSlug | None = Field(
        default=None,
        description="Your Kaggle dataset (`OWNER/SLUG`) with the same content; changed data needs a new name, as"
        " only that is compared.",
    )
    classes: dict[str, str] = Field(
        default_factory=dict,
        description="Maps each class to the main data's, or to `CELL` (unclassified); equal names need no entry.",
    )
    scale: float = Field(
        default=1,
        ge=0.1,
        le=10,
        description="Nucleus size relative to the main data, from 0.1 to 10; images are resized to match.",
    )


class PseudoLabels(Source):
    """A second training round, which adds fields that the first round's models have labelled."""

    folder: str | None = Field(
        default=None, description="A local directory of unlabelled images; by default the test images."
    )
    dataset: DatasetSlug | None = Field(
        default=None, description="The Kaggle dataset (`OWNER/SLUG`) of the same images."
    )
    models: list[str] = Field(
        default_factory=list,
        description="Models with folds that train a second round as `NAME-2`, from the first's weights; both are"
        " fused.",
    )
    min_presence: float = Field(
        default=0.4, gt=0, lt=1, description="The minimum probability of a cell at which a nucleus gets a pseudo-label."
    )


class Recipe(Section):
    """A recipe at one size, with its base recipe and all overrides merged."""

    name: Name = Field(description="The name in the kernels' slugs: up to 16 lower-case letters, digits and hyphens.")
    size: Size = Field(description="The `[sizes.NAME]` table that was applied, which `--size` selects.")
    models: dict[Name, AnyModelConfig] = Field(description="The settings of each enabled model, by its name.")
    fusion: Fusion = Field(description="How the models' predictions are combined.")
    folds: Folds = Field(default=Folds(), description="How the labelled fields are partitioned.")
    kaggle: Kaggle = Field(default=Kaggle(), description="The resources that Kaggle kernels are planned for.")
    extra: dict[Name, Extra] = Field(default_factory=dict, description="Additional labelled data, by its name.")
    pseudo_labels: PseudoLabels = Field(default=PseudoLabels(), description="A second round on pseudo-labels.")
    final: bool = Field(default=False, description="Whether every labelled field is trained on, as `--final` sets.")
    smoke: bool = Field(default=False, description="Whether this is a smoke run, which caps each model's minutes.")
    real_minutes: dict[str, float] = Field(
        default_factory=dict, description="In a smoke run, each model's minutes before the cap."
    )

    @model_validator(mode="after")
    def _validate_models(self) -> "Recipe":
        if not self.models or self.models.keys() & {ENSEMBLE, INFERENCE}:
            raise ValueError(f"at least one model must be enabled, and none may be named {ENSEMBLE} or {INFERENCE}")
        classifiers = self.get_models_by_role("classifier")
        if classifiers and not self.detectors_with_folds:
            raise ValueError("a classifier needs a detector with folds, such as a centre model, to find its cells")
        if {*classifiers} - {*self.models_with_folds}:
            raise ValueError("a classifier must have folds, on which its weight in the fusion is fitted")
        supports_wbf = all(model.gives_boxes and not model.has_folds for model in self.models.values())
        if self.fusion.method == "wbf" and not supports_wbf:
            raise ValueError('fusion.method = "wbf" takes only box detectors without folds, such as yolo; use "points"')
        return self

    @model_validator(mode="after")
    def _validate_dependencies(self) -> "Recipe":
        if self.pseudo_labels.models and not self.detectors_with_folds:
            raise ValueError("pseudo-labels need a detector with folds (for a yolo, by_folds = true)")
        graph = {name: self.get_dependencies(name) for name in self.models}
        for name, dependency in [(model, other) for model, others in graph.items() for other in others]:
            if dependency not in self.models:
                raise ValueError(f"{name} needs the model {dependency}, which the recipe lacks")
            if self.models[name].has_folds != self.models[dependency].has_folds:
                raise ValueError(f"{name} cannot need {dependency}: one of them trains on the other's held-out fields")
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"these models need each other: {', '.join(error.args[1][1:])}") from error
        return self

    def select_models(self, names: Collection[str]) -> "Recipe":
        """Return a copy that has only the models in `names`."""
        return self.model_copy(update={"models": {name: model for name, model in self.models.items() if name in names}})

    def get_first_round_model(self, model: str) -> str:
        """Return the model that a second-round `model` starts from. Any other model is returned unchanged."""
        base_name = model.removesuffix(SECOND_ROUND_SUFFIX)
        return base_name if base_name in self.pseudo_labels.models else model

    def get_teachers(self, model: str) -> list[str]:
        """Return the models that produce the pseudo-labels of a second-round `model`, or [] for any other model."""
        first_round = [name for name in self.models_with_folds if self.get_first_round_model(name) == name]
        return first_round if self.get_first_round_model(model) != model else []

    def get_dependencies(self, model: str) -> tuple[str, ...]:
        """Return the models that must be trained before `model`."""
        return tuple(dict.fromkeys([*self.models[model].needs().models, *self.get_teachers(model)]))

    def get_sources(self, model: str) -> dict[str, Source]:
        """Return the sources that `model` reads besides the competition's data, by section name."""
        sources: dict[str, Source] = {f"extra.{name}": extra for name, extra in self.extra.items()}
        if self.get_teachers(model) and (self.pseudo_labels.folder or self.pseudo_labels.dataset):
            sources["pseudo_labels"] = self.pseudo_labels
        return sources

    def update_sources(self, get_updates: Callable[[str, Source], dict[str, str | None]]) -> "Recipe":
        """Return a copy with `get_updates(section, source)` applied to each source that has a `folder` or `dataset`."""

        def update_source(section: str, source: Source) -> Source:
            return source.model_copy(update=get_updates(section, source)) if source.folder or source.dataset else source

        extra = {name: update_source(f"extra.{name}", source) for name, source in self.extra.items()}
        pseudo_labels = update_source("pseudo_labels", self.pseudo_labels)
        return self.model_copy(update={"extra": extra, "pseudo_labels": pseudo_labels})

    def get_models_by_role(self, role: str) -> list[str]:
        return [name for name, model in self.models.items() if model.role == role]

    @property
    def rescorers(self) -> tuple[str, ...]:
        """The classifiers that also predict whether a nucleus is a cell."""
        return tuple(name for name in self.get_models_by_role("classifier") if self.models[name].rescores_presence)

    @property
    def models_with_folds(self) -> list[str]:
        """The models that are trained once per fold."""
        return [name for name, model in self.models.items() if model.has_folds]

    @property
    def detectors_with_folds(self) -> set[str]:
        return {*self.get_models_by_role("detector")} & {*self.models_with_folds}

    @property
    def trains_on_all_fields(self) -> bool:
        """Whether nothing is held out. With `folds.cover = "all"`, a final run keeps its folds, which include val."""
        return self.final and not (self.models_with_folds and self.folds.cover == "all")

    @property
    def minutes(self) -> float:
        return sum(model.minutes for model in self.models.values())

    def get_weight(self, model: str) -> float:
        return self.fusion.weights.get(model, 1.0)

    def get_view_count(self, model: str) -> int:
        """Return the number of test-time augmentations for `model`."""
        if self.fusion.adaptive_views and model in self.rescorers:
            return 1
        return self.fusion.crop_views if self.models[model].role == "classifier" else self.fusion.views

    def needs_sipakmed(self, model: str) -> bool:
        return self.models[model].needs().pretraining == "sipakmed"


def validate_recipe(table: dict[str, object], source: str) -> Recipe:
    """Parse a resolved `table`, or raise a UserError that names `source` and the first invalid key."""
    try:
        return Recipe.model_validate(table)
    except ValidationError as error:
        first_error = error.errors()[0]
        key, message = ".".join(map(str, first_error["loc"])), first_error["msg"].removeprefix("Value error, ")
        raise UserError(f"{source}: {key or 'recipe'}: {message}. See docs/recipes.md.") from error
