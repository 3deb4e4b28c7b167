"""Runs kernels one after another, in one parallel region of torch's OpenMP threads."""

import ctypes
import functools
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.runtime.cpu import openmp
from pydarknet.runtime.cpu.kernels.compiling import compiled
from pydarknet.runtime.cpu.kernels.tracing import Index, Int, call, loop
from pydarknet.runtime.cpu.kernels.vectors import Pointer, without_denormals
from pydarknet.runtime.cpu.kernels.worker import COUNTER_WORDS, Worker

log = logging.getLogger(__name__)
Argument = Tensor | np.ndarray | int
_JOB_LENGTH = 32


class Job(NamedTuple):
    """One call of a kernel."""

    arguments: list[Argument]
    """The kernel's address, and then its run-time arguments. Tensors stand for their addresses."""
    scratch: int
    """The bytes that each thread needs, in whole cache lines."""
    buffers: list[Tensor]
    """The arguments that a tape may move: all tensors but weights."""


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
    """Run a job at once or, if this thread is recording, add it to the record."""
    if _state.recorded is None:
        scratch = torch.empty(torch.get_num_threads(), job.scratch, dtype=torch.uint8, device="cpu")
        launch(as_numbers([job]), scratch.data_ptr(), job.scratch, len(scratch))
    else:
        _state.recorded.append(job)


@contextmanager
def recording() -> Iterator[list[Job]]:
    """Collect this thread's kernel calls in a list, instead of running them."""
    _state.recorded = []
    try:
        yield _state.recorded
    finally:
        _state.recorded = None


def as_numbers(jobs: Sequence[Job]) -> np.ndarray:
    """Jobs as a table of int64 for `launch`: a row of addresses and numbers for each."""
    numbers = np.zeros((len(jobs), _JOB_LENGTH), np.int64)
    for row, job in zip(numbers, jobs, strict=True):
        row[: len(job.arguments)] = [
            x if isinstance(x, int) else _address(x) for x in job.arguments
        ]
    return numbers


def _address(values: Tensor | np.ndarray) -> int:
    return values.ctypes.data if isinstance(values, np.ndarray) else values.data_ptr()


def launch(jobs: np.ndarray, scratch: int, scratch_step: int, threads: int) -> None:
    """Run jobs one after another. A thread keeps its scratch throughout, and so in its cache."""
    runtime = openmp.runtime()
    assert runtime
    counters = np.zeros((len(jobs) + 1, threads + 1, COUNTER_WORDS), np.int64)
    words = [_address(jobs), len(jobs), scratch, scratch_step, _address(counters)]
    words += [counters.strides[0], _nap(), *runtime.addresses]
    request = np.array(words, np.int64)
    runtime.fork(_region(runtime.is_gnu), _address(request), threads)


@functools.cache
def _nap() -> int:
    """The address of the system's function for a brief sleep, or on Windows for yielding."""
    if sys.platform == "win32":
        return openmp.address_of(ctypes.windll.kernel32.SwitchToThread)
    return openmp.address_of(ctypes.CDLL(None).usleep)


@functools.cache
def _region(is_gnu: bool) -> int:
    def intel(_identity: Int, _bound: Int, request: Int) -> None:
        _run_jobs(request)

    return compiled(_run_jobs if is_gnu else intel, f"region {is_gnu}")


def _run_jobs(request: Int) -> None:
    words = ((Pointer.at(request, torch.int64) + n).integer() for n in range(9))
    jobs, count, scratch, scratch_step, counters, counters_step, nap, own_number, team_size = words
    thread = call(own_number)
    team = call(team_size)

    def worker(step: Index) -> tuple[Int, Int, Int, Int, Int]:
        return thread, team, scratch + thread * scratch_step, counters + step * counters_step, nap

    with without_denormals():
        for step in loop(count):
            job = jobs + 8 * _JOB_LENGTH * step
            call(Pointer.at(job, torch.int64).integer(), job, *worker(step))
    # OpenMP waits for every thread next, and would spin for one that has no core.
    Worker.at(*worker(count)).finish(1, team)
