"""Detect and classify cells in cervical cytology images, and submit to the RIVA challenge on Kaggle.

The Python API is `train`, `predict`, `score`, `fuse`, `compare` and `write_report`. See docs/python.md.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.5.0"
__all__ = ["UserError", "compare", "fuse", "predict", "score", "train", "write_report"]

if TYPE_CHECKING:
    from riva_kit.api import UserError, compare, fuse, predict, score, train, write_report
else:
    # Kernels embed this file without api.py and run it on Python 3.12, which has no `lazy import`.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.api"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
