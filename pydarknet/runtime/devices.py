"""Which device and precision to use. What cannot be had is an error, never a silent fallback."""

import ctypes
import functools
import platform

import torch

from pydarknet.errors import DarknetError
from pydarknet.runtime.cpu import onednn

Device = str | int | torch.device | None
PRECISIONS = ("fp32", "bf16", "fp16", "int8")


def choose_device(device: Device = None) -> torch.device:
    """The given device, or else CUDA, Apple's MPS or the CPU, whichever is there."""
    present = {
        "cuda": torch.cuda.device_count() * torch.cuda.is_available(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if device is None:
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, number = (f"cuda:{device}" if str(device).isdigit() else str(device)).partition(":")
    if kind not in present or not (number or "0").isdigit():
        raise DarknetError(f"A device is cpu, mps, cuda or cuda:N, not {device}.")
    if int(number or 0) >= present[kind]:
        raise DarknetError(f"This machine, or this build of torch, has no device {device}.")
    return torch.device(kind, int(number)) if number and kind == "cuda" else torch.device(kind)


def float_type(precision: str, device: torch.device) -> torch.dtype:
    """The type of the maps between layers."""
    if precision not in PRECISIONS:
        raise DarknetError(f"A precision is one of {', '.join(PRECISIONS)}, not {precision}.")
    if problem := obstacle(precision, device):
        raise DarknetError(f"Cannot use {precision} on {device}: {problem}.")
    if precision == "int8":
        return torch.bfloat16 if onednn.has_bf16() else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def obstacle(precision: str, device: torch.device) -> str | None:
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


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse freed maps. Handed back and faulted in again, they cost a fifth more."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 512 << 20)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
