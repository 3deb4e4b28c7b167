"""Numba loops over channels-last maps.

This file holds what their callers must agree with them on. It does not import Numba.
"""

import functools
import importlib
import logging
from types import ModuleType

from pydarknet.model.layers.activations import SLOPES
from pydarknet.runtime.cpu import openmp

log = logging.getLogger(__name__)
LANES = 16
"""Floats in a vector."""
MISH = -1
SWISH = -2
LOGISTIC = -3
SLOPE_UNIT = 0.001
ACTIVATION_CODES = {
    "mish": MISH,
    "swish": SWISH,
    "logistic": LOGISTIC,
    **{name: round(slope / SLOPE_UNIT) for name, slope in SLOPES.items()},
}
"""Kernels take only whole numbers. A code from 0 up is a slope."""


@functools.cache
def load_kernels() -> ModuleType | None:
    """The kernels, if torch has OpenMP threads for them to run on."""
    try:
        if openmp.runtime():
            return importlib.import_module(f"{__name__}.library")
    except Exception as error:  # A newer Numba can break our use of its internals in any way.
        report_failure(error)
    return None


def report_failure(error: Exception) -> None:
    """Say once that torch does the work of a kernel that Numba could not build."""
    log.debug("Numba failed.", exc_info=error)
    _warn_once()


@functools.cache
def _warn_once() -> None:
    log.warning("This Numba cannot build our CPU kernels. Results are the same, but come slower.")
