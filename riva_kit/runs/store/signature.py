"""Signatures, which identify a model's settings, data and training code, and the policy for stale work."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel

from riva_kit.messages import UserError, format_list
from riva_kit.models._config import ModelConfig
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.store import migrations
from riva_kit.runs.store.manifest import SignatureRecord
from riva_kit.runs.store.source_code import CodeHashes, find_changed_files, hash_training_code
from riva_kit.utils.files import compute_digest

SOURCE_LOCATION_KEYS = {"folder", "dataset", "models"}  # The data hashes cover the content that these keys select.


@dataclass(frozen=True)
class Changes:
    """The differences from stored work, as phrases such as "epochs was 100 and is now 5"."""

    settings: list[str]
    code: list[str]

    def __bool__(self) -> bool:
        return bool(self.settings or self.code)

    def __str__(self) -> str:
        return format_list([*self.settings, *self.code])

    def format_error(self, subject: str) -> str:
        """The message that asks the user to keep or retrain the model `subject`."""
        if self.settings:
            return (
                f"{subject} was trained with other settings or data: {self}. Add --retrain to train it again,"
                f" or restore its settings and data{' and add --keep' if self.code else ''}."
            )
        return (
            f"{subject} was trained by other code: {self}. Add --keep to use it as it is, or --retrain to train it"
            " again."
        )


class StaleWorkPolicy(Enum):
    """What to do with stored work whose signature differs from the current one."""

    ASK = "ask"  # Stop, and report the changes.
    KEEP = "keep"  # Use it if only the code has changed.
    RETRAIN = "retrain"  # Replace it.
    FORCE = "force"  # Also replace the unchanged models of a finished result.

    @property
    def allows_replacement(self) -> bool:
        return self in (StaleWorkPolicy.RETRAIN, StaleWorkPolicy.FORCE)

    def should_replace(self, changes: Changes, error_message: str) -> bool:
        """The keep-or-retrain decision for stored work with `changes`, both locally and on Kaggle.

        Raises a UserError with `error_message` if this policy allows neither.
        """
        if self.allows_replacement:
            return bool(changes)
        if changes.settings or (changes.code and self is StaleWorkPolicy.ASK):
            raise UserError(error_message)
        return False


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key, 'not set')} and is now {after.get(key, 'not set')}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]


def describe_code_changes(before: CodeHashes, after: CodeHashes) -> list[str]:
    return [f"{file} has changed" for file in find_changed_files(before, after)]


class Signature(BaseModel):
    """Everything that determines a model's weights."""

    settings: dict[str, Any]
    code: CodeHashes
    defaults: dict[str, Any] = {}  # the values that are assumed for the settings that a record lacks
    format_1_key: str = ""  # for `migrations`
    data: str | None = None  # the data's fingerprint; None if it is unavailable, as before a kernel runs on Kaggle
    more_data: str | None = None  # the fingerprint of any extra fields, unlabelled images and weights of --from

    @property
    def key(self) -> str:
        return compute_digest(self.settings)

    def to_record(self) -> SignatureRecord:
        return SignatureRecord(
            key=self.key, settings=self.settings, code=self.code, data=self.data, more_data=self.more_data
        )

    def find_changes(self, record: SignatureRecord) -> Changes:
        """The differences between the stored `record` and this signature."""
        if record.settings is None:
            settings = migrations.describe_format_1_settings(record, self.format_1_key)
        else:
            settings = describe_changes(self.defaults | record.settings, self.defaults | self.settings)
        if self.data and record.data != self.data:
            settings.append("the images, the labels or dataset.toml differ")
        if self.data and record.more_data != self.more_data:
            settings.append("the extra data, the unlabelled images or the weights of --from differ")
        if record.code is None:
            return Changes(settings, migrations.describe_format_1_code())
        return Changes(settings, describe_code_changes(record.code, self.code))


def _dump_config(config: ModelConfig) -> dict[str, Any]:
    values = config.model_dump(mode="json", exclude={"least_minutes"})
    if config.start_file:  # The hash replaces the path, which must not leave the user's machine.
        values[config.start_key] = config.compute_start_hash()
    return values


def _add_prefix(prefix: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in settings.items()}


def get_model_settings(recipe: Recipe, name: str) -> dict[str, Any]:
    """Every setting that affects the weights of the model `name`, including those of its dependencies."""
    config = recipe.models[name]
    settings = {key: value for key, value in _dump_config(config).items() if key not in config.unused_settings()}
    if config.has_folds:
        settings |= _add_prefix("folds", recipe.folds.model_dump())
    for section, source in recipe.get_sources(name).items():
        settings |= _add_prefix(section, source.model_dump(exclude=SOURCE_LOCATION_KEYS))
    if recipe.get_teachers(name):
        settings["pseudo_labels.min_presence"] = recipe.pseudo_labels.min_presence
    for dependency in recipe.get_dependencies(name):
        settings |= _add_prefix(dependency, get_model_settings(recipe, dependency))
    return settings | {"smoke": recipe.smoke} | ({"--final": True} if recipe.trains_on_all_fields else {})


def compute_model_signature(
    recipe: Recipe, name: str, data: str | None = None, more_data: str | None = None
) -> Signature:
    """The signature of the model `name`. `data` and `more_data` are fingerprints, as in `Signature`."""
    config, code = recipe.models[name], hash_training_code(recipe, name)
    default_keys = config.model_dump().keys() - config.model_dump(exclude_defaults=True).keys()
    defaults = config.model_dump(mode="json", include=default_keys | migrations.FORMAT_4_SETTINGS)
    for dependency in recipe.get_dependencies(name):
        signature = compute_model_signature(recipe, dependency)
        code |= signature.code
        defaults |= _add_prefix(dependency, signature.defaults)
    return Signature(
        settings=get_model_settings(recipe, name),
        code=code,
        defaults=defaults,
        format_1_key=migrations.compute_format_1_key(recipe, name, _dump_config(config), defaults),
        data=data,
        more_data=more_data,
    )
