"""The processes that train together under torchrun. Alone, a group of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from pydarknet.runtime.devices import Device, choose_device


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def mean(self, values: Tensor) -> Tensor:
        """Every process must call it, so it also makes them wait for one another."""
        if self.size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values / self.size

    def agree(self, value: object) -> object:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]


@contextmanager
def joined(device: Device) -> Iterator[ProcessGroup]:
    chosen = choose_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(chosen)
        return
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen := choose_device(os.environ.get("LOCAL_RANK", 0)))
    is_ours = not dist.is_initialized()
    if is_ours:  # The others wait while the leader measures mAP.
        dist.init_process_group(
            "nccl" if chosen.type == "cuda" else "gloo", timeout=timedelta(hours=6)
        )
    try:
        yield ProcessGroup(chosen, dist.get_rank(), dist.get_world_size())
    finally:
        if is_ours:
            dist.destroy_process_group()
