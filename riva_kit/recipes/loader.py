"""Resolving a recipe at one size, from layers: each file's top level, its `[sizes.SIZE]` table, and `--set` options."""

import difflib
import tomllib
from collections.abc import Collection, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, TypedDict, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from riva_kit.data.sipakmed import STAND_IN
from riva_kit.data.text import read_text
from riva_kit.messages import UserError, format_list, log_note
from riva_kit.models._config import Section
from riva_kit.models._registry import get_kind, list_kinds
from riva_kit.recipes.schema import (
    SECOND_ROUND_SUFFIX,
    Extra,
    Folds,
    Fusion,
    Kaggle,
    PseudoLabels,
    Recipe,
    Size,
    validate_recipe,
)

BUILT_IN_RECIPES = ("best", "paper")
SECTIONS: dict[str, type[Section]] = {"fusion": Fusion, "folds": Folds, "kaggle": Kaggle, "pseudo_labels": PseudoLabels}
RESERVED_KEYS = ("name", "models", "kinds", "extra", *SECTIONS)
PATH_KEYS = ("start", "folder")
SMOKE_MINUTES = 4
Table = dict[str, Any]
ModelKinds = dict[str, str]  # the kind of each model that the layers so far define
_get_type_adapter = cache(TypeAdapter)


@cache
def _create_table_type(*keys: str, **subtable_types: Any) -> Any:
    """Return a type whose keys are all optional and that forbids any other. Values are validated after merging."""
    annotations = dict.fromkeys(keys, Any) | subtable_types
    return with_config(ConfigDict(extra="forbid"))(TypedDict("Table", annotations, total=False))  # type: ignore[operator]


def _create_model_type(kind: str) -> Any:
    keys = (key for key, field in get_kind(kind).model_fields.items() if not field.exclude)
    return _create_table_type(*keys, "enabled")


def _get_subtable(layer: Table, key: str) -> Table:
    """Return `layer[key]` from an unchecked layer, or {} if that is not a table."""
    return layer[key] if isinstance(layer.get(key), dict) else {}


def _create_layer_type(layer: Table, model_kinds: ModelKinds, other_types: dict[str, Any]) -> Any:
    used_kinds = {*layer, *_get_subtable(layer, "kinds")}  # The other kinds' modules are not imported.
    kind_types = {kind: _create_model_type(kind) if kind in used_kinds else dict for kind in list_kinds()}
    types = {
        "models": _create_table_type(**{name: _create_model_type(kind) for name, kind in model_kinds.items()}),
        "kinds": _create_table_type(**kind_types),
        "extra": dict[str, _create_table_type(*Extra.model_fields)],  # type: ignore[misc]
        **{name: _create_table_type(*section.model_fields) for name, section in SECTIONS.items()},
    }
    types["fusion"] = _create_table_type(*Fusion.model_fields, weights=_create_table_type(*model_kinds))
    return _create_table_type(**other_types | types | kind_types)


def _register_models(layer: Table, prefix: str, model_kinds: ModelKinds) -> None:
    for name, table in _get_subtable(layer, "models").items():
        if isinstance(table, dict) and "kind" in table:
            if table["kind"] not in list_kinds():
                raise UserError(f"{prefix}models.{name}.kind must be one of {', '.join(list_kinds())}.")
            if model_kinds.setdefault(name, table["kind"]) != table["kind"]:
                raise UserError(f"{prefix}models.{name} is a {model_kinds[name]} model already. Use another name.")


def _check_layer(layer: Table, prefix: str, model_kinds: ModelKinds, **other_types: Any) -> None:
    """Add the layer's new models to `model_kinds`, and reject unknown keys. `other_types` allows top-level keys."""
    _register_models(layer, prefix, model_kinds)
    table_type = _create_layer_type(layer, model_kinds, other_types)
    try:
        _get_type_adapter(table_type).validate_python(layer)
    except ValidationError as error:
        first_error = error.errors()[0]
        *parents, key = path = [*map(str, first_error["loc"])]
        if first_error["type"] != "extra_forbidden":
            raise UserError(f"{prefix}{'.'.join(path)} must be a table, written as a [section].") from error
        for parent in parents:
            table_type = get_args(table_type)[1] if get_args(table_type) else table_type.__annotations__[parent]
        matches = difflib.get_close_matches(key.lower(), table_type.__annotations__, 1)
        hint = f"Did you mean {matches[0]}?" if matches else f"Valid keys: {', '.join(table_type.__annotations__)}."
        raise UserError(f"{prefix}{'.'.join(path)} is not a recipe key. {hint}") from error


def _read_documents(source: str) -> list[tuple[str, Table]]:
    """Return the name and content of each recipe that `source` extends, from the base up, and then of `source`."""
    if source in BUILT_IN_RECIPES:
        text = resources.files(__package__).joinpath(f"{source}.toml").read_text(encoding="utf-8")
    elif Path(source).is_file():
        text = read_text(Path(source))
    else:
        raise UserError(f"There is no recipe {source}. Give {', '.join(BUILT_IN_RECIPES)} or the path of a TOML file.")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{source} is not valid TOML: {error}.") from error
    base = document.get("extends")
    if base not in BUILT_IN_RECIPES and (base or source not in BUILT_IN_RECIPES):
        raise UserError(f'{source} must start with extends = "best" or extends = "paper".')
    return [*(_read_documents(base) if base else []), (source, document)]


def _get_kind_tables(layer: Table) -> dict[str, Table]:
    """Return the settings for all models of each kind. A `[KIND]` table is short for `[kinds.KIND]`."""
    tables = {kind: layer.get(kind, {}) | layer.get("kinds", {}).get(kind, {}) for kind in list_kinds()}
    return {kind: table for kind, table in tables.items() if table}


def _log_ambiguous_tables(layer: Table, source: str, model_kinds: ModelKinds) -> None:
    """In a file, a `[KIND]` table applies to every model of that kind, even if one model has the same name."""
    for name in sorted(layer.keys() & list_kinds() & model_kinds.keys()):
        if other_models := [model for model, kind in model_kinds.items() if kind == name and model != name]:
            log_note(
                f"{source}: [{name}] also sets {format_list(other_models)}. Write [models.{name}] for the model"
                f" {name} alone, or [kinds.{name}] for every model of that kind."
            )


def _resolve_paths(key: str, value: Any, directory: Path) -> Any:
    """Resolve PATH_KEYS against `directory`, recursively. A `start` that is a bare name and no file is unchanged."""
    if isinstance(value, dict) and key != "classes":
        return {child_key: _resolve_paths(child_key, child, directory) for child_key, child in value.items()}
    if key not in PATH_KEYS or not isinstance(value, str):
        return value
    path = directory / Path(value).expanduser()
    return str(path.resolve()) if key == "folder" or path.is_file() or Path(value).name != value else value


def _resolve_user_layer(layer: Table, directory: Path, model_kinds: ModelKinds) -> Table:
    """Return `layer` with absolute paths, and with the keys of each model's table listed in its `explicit_keys`."""

    def resolve_table(table: Table, kind: str) -> Table:
        return get_kind(kind).resolve_paths(table, directory) | {"explicit_keys": {*table}}

    layer = _resolve_paths("", layer, directory)
    models = {name: resolve_table(table, model_kinds[name]) for name, table in layer.get("models", {}).items()}
    kind_tables = {kind: resolve_table(table, kind) for kind, table in _get_kind_tables(layer).items()}
    return layer | {"kinds": kind_tables, "models": models}


def _read_layers(source: str, size: Size, model_kinds: ModelKinds) -> list[Table]:
    """Return each document's top level and its table for `size`. The keys of the other sizes are checked too."""
    layers, sizes_type = [], _create_table_type(**dict.fromkeys(get_args(Size), dict))
    for name, document in _read_documents(source):
        _check_layer(document, f"{name}: ", model_kinds, name=Any, extends=Any, sizes=sizes_type)
        sizes = document.get("sizes", {})
        for size_name, layer in sizes.items():
            _check_layer(layer, f"{name}: sizes.{size_name}.", model_kinds)
        for layer in (document, sizes.get(size, {})):
            _log_ambiguous_tables(layer, name, model_kinds)
            is_built_in = name in BUILT_IN_RECIPES
            layers.append(layer if is_built_in else _resolve_user_layer(layer, Path(name).parent, model_kinds))
    return layers


def _create_run_layer(recipe: Recipe, model_kinds: ModelKinds) -> Table:
    """Return a stored run's recipe as a layer, without its extra data and pseudo-labels."""
    model_kinds |= {name: model.kind for name, model in recipe.models.items()}
    return recipe.model_dump(mode="json", include={"name", "models", "fusion", "folds", "kaggle"})


def parse_setting(setting: str, models: Collection[str]) -> Table:
    """Parse `KEY=VALUE` into nested tables. VALUE is TOML, or else an unquoted string.

    A KEY that starts with one of `models` applies to that model alone, even if a kind has the same name.
    """
    key, separator, text = (part.strip() for part in setting.partition("="))
    if not (key and separator and text):
        raise UserError(f"--set takes KEY=VALUE, such as centre.scale=0.8, and not {setting}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    first, *parts = key.split(".")
    for part in reversed(parts):
        value = {part: value}
    return {"models": {first: value}} if first in models else {first: value}


def _create_setting_layer(setting: str, model_kinds: ModelKinds) -> Table:
    layer = parse_setting(setting, model_kinds.keys() - RESERVED_KEYS)
    _check_layer(layer, "--set ", model_kinds, name=Any)
    return _resolve_user_layer(layer, Path(), model_kinds)


def _merge_layers(layers: list[Table], model_kinds: ModelKinds) -> Table:
    """Return one table with only the enabled models. Later layers override earlier ones."""
    merged: Table = {"extra": {}, **{section: {} for section in SECTIONS}}
    models: dict[str, Table] = {name: {"explicit_keys": set()} for name in model_kinds}
    weights: Table = {}
    for layer in layers:
        merged["name"] = layer.get("name", merged.get("name"))
        weights |= layer.get("fusion", {}).get("weights", {})
        for section in SECTIONS:
            merged[section] |= layer.get(section, {})
        for name, table in layer.get("extra", {}).items():
            merged["extra"][name] = merged["extra"].get(name, {}) | table
        kind_tables = _get_kind_tables(layer)
        for name, model in models.items():
            for table in (kind_tables.get(model_kinds[name], {}), layer.get("models", {}).get(name, {})):
                model |= table | {"explicit_keys": model["explicit_keys"] | table.get("explicit_keys", set())}
    # A model that is defined only at another size has no "kind" key.
    merged["models"] = {name: model for name, model in models.items() if model.pop("enabled", True) and "kind" in model}
    merged["fusion"]["weights"] = {name: weight for name, weight in weights.items() if name in merged["models"]}
    return merged


def _add_second_round_models(merged: Table, source: str) -> None:
    """Copy each model of `pseudo_labels.models` to its name with SECOND_ROUND_SUFFIX."""
    recipe = validate_recipe(merged, source)
    for name in recipe.pseudo_labels.models:
        if name not in recipe.models_with_folds:
            valid_names = ", ".join(recipe.models_with_folds)
            raise UserError(f"{source}: pseudo_labels.models takes {valid_names}, and not {name}.")
        merged["models"][name + SECOND_ROUND_SUFFIX] = dict(merged["models"][name])


def load_recipe(
    source: str | Recipe,
    size: Size,
    minutes: float | None = None,
    stand_in: bool = False,
    smoke: bool = False,
    settings: Sequence[str] = (),
    final: bool = False,
) -> Recipe:
    """Resolve `source`, which is a built-in recipe's name, the path of a TOML file, or a stored run's recipe.

    Each of `settings` is a `KEY=VALUE` override. `minutes` is divided among the models in the recipe's proportions.
    With `stand_in`, models pretrain on their training fields instead of SIPaKMeD.
    """
    model_kinds: ModelKinds = {}
    if isinstance(source, str):
        label, layers = source, _read_layers(source, size, model_kinds)
    else:
        label, layers = source.name, [_create_run_layer(source, model_kinds)]
    layers += [_create_setting_layer(setting, model_kinds) for setting in settings]
    label += " with --set" if settings else ""
    merged: Table = _merge_layers(layers, model_kinds) | {"size": size, "smoke": smoke, "final": final}
    _add_second_round_models(merged, label)
    recipe = validate_recipe(merged, label)
    for name, model in merged["models"].items():
        if stand_in and recipe.needs_sipakmed(name):
            model["pretrain_on"] = STAND_IN
        if minutes is not None:
            model["minutes"] = minutes * recipe.models[name].minutes / recipe.minutes
        if smoke:
            merged.setdefault("real_minutes", {})[name] = model["minutes"]
            model["minutes"] = min(model["minutes"], SMOKE_MINUTES)
    return validate_recipe(merged, label)
