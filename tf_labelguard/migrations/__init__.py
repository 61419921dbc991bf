"""One-way readers of what earlier releases stored. Nothing else knows those formats.

Most are converted when they are opened. The two functions here are for those that need a decision of yours.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf_labelguard.migrations._account import import_pool
    from tf_labelguard.migrations._models import to_protected

__all__ = ["import_pool", "to_protected"]
_MODULE_OF = {"import_pool": "_account", "to_protected": "_models"}


def __getattr__(name: str) -> Any:
    """Only a model needs TensorFlow."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
