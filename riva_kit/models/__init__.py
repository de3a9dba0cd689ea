"""The model kinds. Each module here without a leading underscore is one. docs/extending.md shows how to add one.

A built-in kind's `__init__.py` holds only its config and imports torch inside methods, so that commands start quickly.
"""

from riva_kit.models._config import ModelConfig, Needs
from riva_kit.models._registry import register

__all__ = ["ModelConfig", "Needs", "register"]
