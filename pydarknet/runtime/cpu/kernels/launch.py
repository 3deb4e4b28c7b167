"""Runs kernels one after another, each on all of torch's OpenMP threads.

There is one parallel region, which calls kernels by address.
"""

import functools
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from pydarknet.runtime.cpu import openmp
from pydarknet.runtime.cpu.kernels.compiling import compiled
from pydarknet.runtime.cpu.kernels.tracing import Int, call, loop, when
from pydarknet.runtime.cpu.kernels.vectors import Pointer

log = logging.getLogger(__name__)
Argument = Tensor | np.ndarray | int
Job = list[Argument]
"""A kernel's address, and then the numbers that it reads. Tensors stand for their addresses."""
_JOB_LENGTH = 32


class _ThreadState(threading.local):
    recorded: list[Job] | None = None


_state = _ThreadState()


@functools.cache
def available() -> bool:
    """Whether kernels can be compiled here, and torch has OpenMP threads for them to run on."""
    runtime = openmp.runtime()
    try:
        return bool(runtime and _region(runtime.is_gnu))
    except Exception:  # A system may forbid new code, and a newer llvmlite may differ in any way.
        log.debug("llvmlite failed.", exc_info=True)
        log.warning("llvmlite cannot build our CPU kernels. Results are the same, but come slower.")
        return False


def submit(job: Job) -> None:
    """Run it now, unless this thread is recording."""
    if _state.recorded is None:
        launch(as_numbers([job]))
    else:
        _state.recorded.append(job)


@contextmanager
def recording() -> Iterator[list[Job]]:
    """Collect this thread's calls, and do not run them."""
    _state.recorded = []
    try:
        yield _state.recorded
    finally:
        _state.recorded = None


def as_numbers(jobs: Sequence[Job]) -> np.ndarray:
    """Jobs as `launch` takes them."""
    numbers = np.zeros((len(jobs), _JOB_LENGTH), np.int64)
    for row, job in zip(numbers, jobs, strict=True):
        row[: len(job)] = [x if isinstance(x, int) else _address(x) for x in job]
    return numbers


def _address(values: Tensor | np.ndarray) -> int:
    return values.ctypes.data if isinstance(values, np.ndarray) else values.data_ptr()


def launch(jobs: np.ndarray) -> None:
    """Run jobs one after another, each on all threads."""
    runtime = openmp.runtime()
    assert runtime
    request = np.array([_address(jobs), len(jobs), *runtime.addresses], np.int64)
    runtime.fork(_region(runtime.is_gnu), _address(request), torch.get_num_threads())


@functools.cache
def _region(is_gnu: bool) -> int:
    def gnu(request: Int, _: Int, __: Int) -> None:
        _run_jobs(request, identity=0)

    def intel(identity: Int, _: Int, request: Int) -> None:
        _run_jobs(request, identity=Pointer.at(identity, torch.int32).integer())

    return compiled(gnu if is_gnu else intel, f"region {is_gnu}")


def _run_jobs(request: Int, identity: Int | int) -> None:
    words = (Pointer.at(request, torch.int64) + n for n in range(6))
    jobs, count, own_number, team_size, barrier, location = map(Pointer.integer, words)
    thread = call(own_number)
    threads = call(team_size)
    for step in loop(count):
        with when(step > 0):
            call(barrier, location, identity)
        job = jobs + 8 * _JOB_LENGTH * step
        call(Pointer.at(job, torch.int64).integer(), job, thread, threads)
