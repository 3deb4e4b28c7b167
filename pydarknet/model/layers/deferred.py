"""torch, imported on first use: reading a cfg should not cost the second that torch takes."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["F", "nn", "np", "torch"]


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(importlib.import_module(self.__name__), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import numpy as np
    import torch
    import torch.nn.functional as F
    from torch import nn
else:
    np = _Deferred("numpy")
    torch = _Deferred("torch")
    nn = _Deferred("torch.nn")
    F = _Deferred("torch.nn.functional")
