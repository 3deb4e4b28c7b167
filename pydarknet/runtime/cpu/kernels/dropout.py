"""The kernel for dropout, whose random numbers are hashes of a seed and a place."""

from pydarknet.runtime.cpu.kernels.kernel import Buffer, Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.maps import run_of
from pydarknet.runtime.cpu.kernels.tracing import Int, as_int, ceil_div, minimum, select
from pydarknet.runtime.cpu.kernels.worker import Worker

_RUN = 4096
_MULTIPLIERS = 0x7FEB352D, 0x846CA68B
"""Constants with which each bit of a 32-bit hash depends on every bit of its input."""


def _hashed(x: Int) -> Int:
    for multiplier in _MULTIPLIERS:
        x = (x ^ (x >> 16)) * multiplier
    return x ^ (x >> 16)


@Kernel
def drop(
    worker: Worker, x: Buffer, length: Dynamic, seeds: Buffer, probability: float, out: Buffer
) -> None:
    """Zero some of `length` values, and scale up the rest. Each lane has a 32-bit seed."""
    for run in worker.share(ceil_div(length, _RUN)):
        first = as_int(run * _RUN)
        for at, lanes in run_of(minimum(length - first, _RUN)):
            place = first + at
            draw = _hashed(seeds.load(lanes).bits() + place.in_lanes(lanes)) >> 1
            kept = (x + place).load(lanes) * (1 / (1 - probability))
            (out + place).store(select(draw >= int(probability * 2**31), kept, 0))
