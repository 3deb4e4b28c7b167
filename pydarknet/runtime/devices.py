"""Which device and precision to use. What was asked for and cannot be had is an error."""

import logging
import os
import re
from typing import Literal, get_args

import torch

from pydarknet.errors import DarknetError
from pydarknet.runtime import forking
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cuda import installation
from pydarknet.util import machine

log = logging.getLogger(__name__)
Device = str | int | torch.device | None
"""A device: `cpu`, `mps`, `cuda`, `cuda:N` or N. None is the fastest that is present."""
Precision = Literal["fp32", "bf16", "fp16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_NO_TENSOR_CORES = re.compile(r"\b(GTX 16|MX ?\d{3}|T\d{3})")
"""The names of the Turing cards that lack tensor cores, such as GTX 1660, MX450 and T1000."""
_warned: set[str] = set()
"""The warnings about unusable cards that have been given, so that each is given once."""


def choose_device(device: Device = None) -> torch.device:
    """The given device, else that of `PYDARKNET_DEVICE`, else the fastest that works."""
    if device is None:
        device = os.environ.get("PYDARKNET_DEVICE") or _fastest()
    name = f"cuda:{device}" if str(device).isdigit() else str(device)
    kind, _, number = name.partition(":")
    if kind not in ("cuda", "mps", "cpu") or not (number or "0").isdigit():
        raise DarknetError(f"A device is cpu, mps, cuda or cuda:N, not {device}.")
    count = _count(kind)
    if int(number or 0) >= count:
        reason = installation.why_unseen() if kind == "cuda" and not count else None
        raise DarknetError(reason or f"This machine, or this torch, has no device {device}.")
    if kind != "cpu":
        forking.refuse_lost_gpu()
    if kind != "cuda":
        return torch.device(kind)
    # Without a number, it would mean another GPU on another thread.
    index = int(number) if number else installation.current_card()
    if reason := installation.why_unsupported(index):
        raise DarknetError(reason)
    return torch.device(kind, index)


def _fastest() -> str:
    """CUDA, Apple's MPS or the CPU. A card that torch cannot use is passed over, with a warning."""
    if forking.has_lost_gpu() and _warned:
        return "cpu"  # The parent started CUDA only to find that it cannot use the card.
    if _count("cuda"):
        forking.refuse_lost_gpu()
        reason = installation.why_unsupported(installation.current_card())
        if reason is None:
            return "cuda"
    else:
        reason = installation.why_unseen()
    if reason and reason not in _warned:
        _warned.add(reason)
        log.warning(f"Using the CPU. {reason}")
    return "mps" if _count("mps") else "cpu"


def _count(kind: str) -> int:
    if kind == "cuda":
        return installation.count_cards()
    return 1 if kind == "cpu" or torch.backends.mps.is_available() else 0


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still take on a device."""
    if device.type != "cuda":
        return machine.free_memory()
    unclaimed, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return unclaimed + cached


def float_type(precision: str, device: torch.device) -> torch.dtype:
    """The dtype of the feature maps between layers at a precision, if the device can use it."""
    if precision not in PRECISIONS:
        raise DarknetError(f"A precision is one of {', '.join(PRECISIONS)}, not {precision}.")
    if reason := why_unavailable(precision, device):
        raise DarknetError(f"Cannot use {precision} on {device}: {reason}.")
    if precision == "int8":
        return torch.bfloat16 if onednn.has_bf16() else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def fastest_float(device: torch.device) -> Precision:
    """bf16 where a CPU or an NVIDIA GPU has it in hardware, fp16 on older tensor cores, or fp32."""
    if device.type == "cpu":
        return "bf16" if onednn.has_bf16() else "fp32"
    if device.type != "cuda" or torch.version.hip:
        return "fp32"
    major, _ = torch.cuda.get_device_capability(device)
    if major >= 8:
        return "bf16"
    lacks_cores = _NO_TENSOR_CORES.search(torch.cuda.get_device_name(device))
    return "fp16" if major == 7 and not lacks_cores else "fp32"


def why_unavailable(precision: str, device: torch.device) -> str | None:
    """Why a precision would fail or be slower on a device, if it would."""
    if device.type != "cpu":
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        if precision == "bf16" and is_old:
            return "this GPU would emulate it; use fp16"
        return "it is for CPUs; use fp16" if precision == "int8" else None
    if precision == "fp16":
        return "it is for GPUs; use bf16 or int8"
    if precision == "bf16" and not onednn.has_bf16():
        return "this CPU would emulate it, more slowly than fp32"
    if precision == "int8" and not onednn.has_int8():
        return "it needs an x86 CPU with VNNI"
    return None
