"""Activations in kernels, their derivatives, and the epilogue that ends a convolution."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from pydarknet.model.layers.activations import SLOPES
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Map
from pydarknet.runtime.cpu.kernels.tracing import Index, Int, select
from pydarknet.runtime.cpu.kernels.vectors import ROUNDER, Floats, Pointer

ACTIVATIONS = {*SLOPES, "relu6", "logistic", "swish", "mish"}
"""The names of the activations that kernels can compute."""
MONOTONIC = ACTIVATIONS - {"swish", "mish"}
"""The activations that give the same result before a max pool as after it."""


@dataclass
class Dual:
    """A vector with its derivative. Arithmetic carries both, so none is derived by hand."""

    value: Floats
    slope: Floats

    def _like(self, other: "Dual | float") -> "Dual":
        zeros = Floats.zeros(self.value.lanes)
        return other if isinstance(other, Dual) else Dual(zeros + other, zeros)

    def __add__(self, number: float) -> "Dual":
        return Dual(self.value + number, self.slope)

    def __mul__(self, other: "Dual | float") -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value * other, self.slope * other)
        return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)

    def __truediv__(self, other: "Dual") -> "Dual":
        quotient = self.value / other.value
        return Dual(quotient, (self.slope - quotient * other.slope) / other.value)

    def at_least(self, floor: "Dual | float") -> "Dual":
        """The greater of two values, lane by lane."""
        floor = self._like(floor)
        return self._where(self.value > floor.value, floor)

    def at_most(self, ceiling: "Dual | float") -> "Dual":
        """The lesser of two values, lane by lane."""
        ceiling = self._like(ceiling)
        return self._where(self.value < ceiling.value, ceiling)

    def _where(self, condition: Int, otherwise: "Dual") -> "Dual":
        value = select(condition, self.value, otherwise.value)
        return Dual(value, select(condition, self.slope, otherwise.slope))


@functools.cache
def _exp2_series() -> list[float]:
    """Coefficients of a polynomial for 2**x from -0.5 to 0.5, the constant term first."""
    series = np.polynomial.Chebyshev.interpolate(np.exp2, 5, domain=[-0.5, 0.5])
    return [float(x) for x in series.convert(kind=np.polynomial.Polynomial).coef]


def _exp[Number: (Floats, Dual)](x: Number) -> Number:
    """e**x to float32's precision, for x clamped to -80..20.

    Past that, mish and swish are linear.
    """
    if isinstance(x, Dual):
        e = _exp(x.value)
        return Dual(e, e * x.slope)
    exponent = x.at_least(-80).at_most(20) * (1 / math.log(2))
    rounded = exponent + ROUNDER
    fraction = exponent - (rounded - ROUNDER)
    *lower, second, highest = _exp2_series()
    power = fraction * highest + second
    for coefficient in reversed(lower):
        power = fraction * power + coefficient
    return Floats.from_bits(power.bits() + (rounded.bits() << 23))


def activated[Number: (Floats, Dual)](x: Number, activation: str) -> Number:
    """Apply one of `ACTIVATIONS` to a vector."""
    if activation == "linear":
        return x
    if activation in SLOPES:
        return x.at_least(x * SLOPES[activation])
    if activation == "relu6":
        return x.at_least(0).at_most(6)
    e = _exp(x)
    if activation == "mish":
        n = e * (e + 2)  # tanh(softplus x) is n / (n + 2).
        return x * (n / (n + 2))
    logistic = e / (e + 1)
    return x * logistic if activation == "swish" else logistic


def derivative(x: Floats, activation: str) -> Floats:
    """The slope of one of `ACTIVATIONS` at a vector."""
    return activated(Dual(x, Floats.zeros(x.lanes) + 1), activation).slope


def finish(
    total: Floats, activation: str, epilogue: Epilogue, first: Index, n: int, channel: Index
) -> None:
    """Activate a vector of sums, add the residual, and store it in pixel `first + n`."""
    out, residual, ahead, _ = epilogue

    def place(x: Map, further: int = 0) -> Pointer:
        return x.at(first) + channel + (n + further) * x.pitch

    value = activated(total, activation)
    if residual:
        value += place(residual).load(value.lanes)
    place(out).store(value)
    for x in filter(None, [out, residual] if ahead else []):
        place(x, ahead).prefetch()
