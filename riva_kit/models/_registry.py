"""The registry of model kinds. A kind's name is the name of its module in this package."""

import importlib
import pkgutil
from pathlib import Path

from riva_kit.messages import UserError
from riva_kit.models._config import ModelConfig

_config_by_module: dict[str, type[ModelConfig]] = {}


def register[C: type[ModelConfig]](config: C) -> C:
    """Class decorator that registers `config` as the config class of the kind that its module is named after."""
    if getattr(config, "role", None) not in ("detector", "classifier"):
        raise UserError(f'{config.__module__}.{config.__name__} must set role = "detector" or role = "classifier".')
    if missing_methods := sorted(config.__abstractmethods__):
        raise UserError(f"{config.__module__}.{config.__name__} must define {' and '.join(missing_methods)}.")
    _config_by_module[config.__module__] = config
    return config


def list_kinds() -> list[str]:
    """Return the names of all kinds without importing them."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [module.name for module in modules if not module.name.startswith("_")]


def get_kind(name: str) -> type[ModelConfig]:
    """Import the kind `name` and return its config class."""
    if name not in list_kinds():
        raise UserError(f"Unknown model kind {name!r}. This riva-kit has {', '.join(list_kinds())}.")
    module = importlib.import_module(f"{__package__}.{name}")
    if module.__name__ not in _config_by_module:
        raise UserError(f"{module.__file__} registers no model kind. Decorate its config class with @register.")
    return _config_by_module[module.__name__]
