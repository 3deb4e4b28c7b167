"""Numba loops over channels-last maps, around and beside oneDNN's matrix products.

This file holds what their callers must agree with them on. It does not import Numba.
"""

import functools
import importlib
import logging
from types import ModuleType

import torch

from pydarknet.model.layers.activations import SLOPES

log = logging.getLogger(__name__)
LANES = 16
"""Floats in a vector."""
MISH = -1
SWISH = -2
SLOPE_UNIT = 0.001
ACTIVATION_CODES = {
    "mish": MISH,
    "swish": SWISH,
    **{name: round(slope / SLOPE_UNIT) for name, slope in SLOPES.items()},
}
"""Kernels take only whole numbers. A code from 0 up is a slope."""


@functools.cache
def load_kernels() -> ModuleType | None:
    """The kernels, if Numba can use OpenMP: its other thread pools fight with torch's."""
    try:
        if _start_openmp():
            library = importlib.import_module(f"{__name__}.library")
            library.try_launching()
            return library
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


def _start_openmp() -> bool:
    import numba

    threads = torch.get_num_threads()
    priority = numba.config.THREADING_LAYER_PRIORITY
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    try:
        numba.get_num_threads()  # Starts the pool, which resets OpenMP's thread count.
    finally:
        numba.config.THREADING_LAYER_PRIORITY = priority
        torch.set_num_threads(threads)
    return numba.threading_layer() == "omp"
