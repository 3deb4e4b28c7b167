"""Which device and precision to use. What cannot be had is an error, never a silent fallback."""

import torch

from pydarknet.errors import DarknetError
from pydarknet.runtime import forking
from pydarknet.runtime.cpu import onednn
from pydarknet.util import machine

Device = str | int | torch.device | None
"""`cpu`, `mps`, `cuda`, `cuda:N` or N. None is the fastest that is present."""
PRECISIONS = ("fp32", "bf16", "fp16", "int8")


def choose_device(device: Device = None) -> torch.device:
    """The given device, or else CUDA, Apple's MPS or the CPU, whichever is there."""
    if device is None:
        device = next(kind for kind in ("cuda", "mps", "cpu") if _count(kind))
    name = f"cuda:{device}" if str(device).isdigit() else str(device)
    kind, _, number = name.partition(":")
    if kind not in ("cuda", "mps", "cpu") or not (number or "0").isdigit():
        raise DarknetError(f"A device is cpu, mps, cuda or cuda:N, not {device}.")
    if int(number or 0) >= _count(kind):
        raise DarknetError(f"This machine, or this build of torch, has no device {device}.")
    if kind != "cpu":
        forking.refuse_lost_gpu()
    if kind != "cuda":
        return torch.device(kind)
    # Without a number, it would mean another GPU on another thread.
    return torch.device(kind, int(number) if number else torch.cuda.current_device())


def _count(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count() if torch.cuda.is_available() else 0
    return 1 if kind == "cpu" or torch.backends.mps.is_available() else 0


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still take on a device."""
    if device.type != "cuda":
        return machine.free_memory()
    unclaimed, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return unclaimed + cached


def float_type(precision: str, device: torch.device) -> torch.dtype:
    """The type of the maps between layers."""
    if precision not in PRECISIONS:
        raise DarknetError(f"A precision is one of {', '.join(PRECISIONS)}, not {precision}.")
    if reason := why_unavailable(precision, device):
        raise DarknetError(f"Cannot use {precision} on {device}: {reason}.")
    if precision == "int8":
        return torch.bfloat16 if onednn.has_bf16() else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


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
