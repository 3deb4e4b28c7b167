"""The kernel for dropout, whose random numbers are hashes of a seed and a place."""

from pydarknet.runtime.cpu.kernels.arguments import Map
from pydarknet.runtime.cpu.kernels.kernel import Buffer, Kernel
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tracing import Int, as_int, select, spans
from pydarknet.runtime.cpu.kernels.worker import Worker

_MULTIPLIERS = 0x7FEB352D, 0x846CA68B
"""Constants with which each bit of a 32-bit hash depends on every bit of its input."""


def _hashed(x: Int) -> Int:
    for multiplier in _MULTIPLIERS:
        x = (x ^ (x >> 16)) * multiplier
    return x ^ (x >> 16)


@Kernel
def drop(worker: Worker, x: Map, seeds: Buffer, probability: float, out: Map) -> None:
    """Zero some of a map's values, and scale up the rest. Each lane has a 32-bit seed."""
    for pixel in worker.share(x.pixels):
        for c, lanes in spans(x.channels, LANES):
            place = as_int(pixel * x.channels + c)
            draw = _hashed(seeds.load(lanes).bits() + place.in_lanes(lanes)) >> 1
            kept = (x.at(pixel) + c).load(lanes) * (1 / (1 - probability))
            (out.at(pixel) + c).store(select(draw >= int(probability * 2**31), kept, 0))
