"""Runs a kernel on each of torch's OpenMP threads.

Numba takes seconds to compile a parallel loop, and compiles its body several times over. So there
is one loop, which calls kernels by address. Each is compiled when first used, and kept on disk.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import cfunc, config, njit, prange, set_num_threads, types
from numba.extending import intrinsic
from torch import Tensor

from pydarknet.runtime.kernels.simd import inlined

_MOST = 20
_ZEROS = [0] * _MOST
_local = threading.local()


def _cached(compiler: Any, function: Callable[..., None]) -> Any:
    try:
        return compiler(cache=True)(function)
    except (RuntimeError, OSError):  # Nowhere is writable, as in a read-only container.
        return compiler(cache=False)(function)


class Kernel:
    """A function of its thread's number, the number of threads, and whole numbers.

    Callers leave out the first two, and may give contiguous tensors, which arrive as buffers.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self.work = work

    @functools.cached_property
    def _compiled(self) -> Any:
        signature = types.void(*[types.intp] * len(inspect.signature(self.work).parameters))
        return _cached(
            functools.partial(cfunc, signature, error_model="numpy", _nrt=False), self.work
        )

    def __call__(self, *arguments: Tensor | int, scratch: int = 0) -> None:
        """With `scratch`, a last argument is that many floats of each thread's own."""
        threads = torch.get_num_threads()
        scratch += -scratch % 16
        memory = (torch.empty(threads * scratch, dtype=torch.float32),) if scratch else ()
        numbers = [
            x if isinstance(x, int) else x.data_ptr() + (x.dtype is torch.bfloat16)
            for x in (*arguments, *memory)
        ]
        if threads == 1:  # Numba's threads would abort a forked worker.
            return self._compiled.ctypes(0, 1, *numbers)
        if getattr(_local, "threads", None) != threads:  # OpenMP is slow to resize its team.
            set_num_threads(min(threads, config.NUMBA_NUM_THREADS))
            _local.threads = threads
        job = tuple(numbers + _ZEROS[len(numbers) :])
        _launch(self._compiled.address, threads, job, len(arguments), 4 * scratch)


@intrinsic
def _call(_: Any, address: Any, thread: Any, threads: Any, job: Any, place: Any, shift: Any) -> Any:
    """Call with `shift` added at one place in the job. In C, surplus arguments do no harm."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, thread, threads, job, place, shift = values
        word, arguments = address.type, [thread, threads]
        for i in range(_MOST):
            extra = builder.select(builder.icmp_signed("==", place, word(i)), shift, word(0))
            arguments.append(builder.add(builder.extract_value(job, i), extra))
        kind = ir.FunctionType(ir.VoidType(), [word] * len(arguments))
        builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)

    return types.none(*[types.intp] * 3, job, types.intp, types.intp), generate


@functools.partial(_cached, functools.partial(njit, parallel=True, nogil=True))
def _launch(address: int, threads: int, job: tuple[int, ...], place: int, stride: int) -> None:
    for thread in prange(threads):
        _call(address, thread, threads, job, place, types.intp(thread) * stride)


@inlined
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """Where a thread's part of some items starts and stops."""
    return count * thread // threads, count * (thread + 1) // threads
