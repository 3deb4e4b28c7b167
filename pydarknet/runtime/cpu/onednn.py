"""Everything private that pydarknet uses of torch: oneDNN's packed, fused convolutions."""

import functools
import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers.activations import SLOPES

FUSED: dict[str, tuple[str, list[float]]] = {
    **{name: ("leaky_relu", [slope]) for name, slope in SLOPES.items()},
    "linear": ("none", []),
    "relu": ("relu", []),
    "relu6": ("hardtanh", [0.0, 6.0]),
    "logistic": ("sigmoid", []),
    "swish": ("swish", []),
}
"""Darknet's activations that oneDNN applies as it writes a convolution's output."""


class Convolution:
    """A kernel packed once for inputs of about one shape. Other shapes work too."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        shape: Sequence[int],
        activation: str = "linear",
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
    ) -> None:
        geometry = padding, stride, dilation, groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape)
        self._arguments = packed, bias, *geometry
        self._activation = *FUSED[activation], ""
        self._operator = torch.ops.mkldnn._convolution_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        return self._operator(x, *self._arguments, *self._activation)


class Int8Convolution:
    """Bytes in, bfloat16 or float32 out.

    Padding and zero points are left to the caller: given a zero point, torch repacks the kernel
    on every call, which costs more than int8 saves.
    """

    def __init__(
        self,
        weight: Tensor,
        scales: Tensor,
        bias: Tensor,
        shape: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        geometry = stride, (0, 0), dilation, 1
        packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, *geometry, shape)
        zeros = torch.zeros(len(scales), dtype=torch.long)
        self._arguments = 1.0, 0, packed, scales, zeros, bias, *geometry, 1.0, 0, dtype
        self._operator = torch.ops.onednn.qconv_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        return self._operator(x, *self._arguments, "none", [], "")


@functools.cache
def available() -> bool:
    """Whether this torch has the operators, with the signatures and results that we expect."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        conv = Convolution(torch.ones(2, 2, 1, 1), torch.ones(2), (1, 2, 2, 2), "leaky")
        return torch.allclose(conv(-torch.ones(1, 2, 2, 2)), torch.tensor(-0.1))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _cpu_has(*checks: str) -> bool:
    cpu: Any = torch.cpu
    return any(getattr(cpu, f"_is_{check}_supported", bool)() for check in checks)


def has_bf16() -> bool:
    return _cpu_has("avx512_bf16", "amx_tile")


def has_int8() -> bool:
    """Without VNNI, oneDNN's byte products saturate at 16 bits."""
    return available() and _cpu_has("vnni") and hasattr(torch.ops.onednn, "qconv_pointwise")
