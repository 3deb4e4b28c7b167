"""One iteration: mini-batches forward and backward, then one update."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pydarknet.errors import DarknetError
from pydarknet.network import Network
from pydarknet.runtime import devices
from pydarknet.training import cmbn
from pydarknet.training.distributed import ProcessGroup
from pydarknet.training.loss import Loss
from pydarknet.training.optimizer import Optimizer


class Diverged(DarknetError):
    """The loss is no longer a number."""


class TrainStep:
    def __init__(
        self,
        network: Network,
        group: ProcessGroup,
        precision: str = "fp32",
        compile: bool = False,
        seed: int = 0,
    ) -> None:
        if precision == "int8":
            raise DarknetError("int8 is for detection. Train in fp32, bf16 or fp16.")
        self.dtype = devices.float_type(precision, group.device)
        self.group, self.compile, self.seed, net = group, compile, seed, network.graph.net
        self.network = network.to(group.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.slots = _share_out(net.batch, net.subdivisions, group)
        self._cmbn = cmbn.install(network) if len(self.slots) > 1 else []
        self.loss, self.optimizer = Loss(network), Optimizer(network)
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=precision == "fp16")
        self._models: dict[int, tuple[Any, Callable[[Tensor], list[Tensor]]]] = {}
        if group.device.type == "cpu":
            devices.keep_freed_memory()

    def step(self, n: int, batches: Iterable[tuple[Tensor, Tensor]]) -> list[float]:
        """Run iteration n, on a mini-batch per entry of `slots`. Returns the loss's three parts."""
        group, parts = self.group, []
        shared, model = self._model(frozen=self.optimizer.begin(n))
        for norm in self._cmbn:
            norm.restart()
        for slots, (images, truth) in zip(self.slots, batches, strict=False):
            torch.manual_seed(np.random.SeedSequence([self.seed, n, slots[0]]).generate_state(1)[0])
            waits = group.size > 1 and slots != self.slots[-1]
            with shared.no_sync() if waits else nullcontext():
                with torch.autocast(group.device.type, self.dtype, self.dtype != torch.float32):
                    heads = model(images)
                loss = self.loss(heads, truth, (images.shape[3], images.shape[2]))
                if loss.requires_grad:
                    self.scaler.scale(loss / len(self.slots)).backward()
            parts.append(
                torch.stack([loss.detach(), self.loss.box, self.loss.objectness, self.loss.classes])
            )
        total, *shown = group.mean(torch.stack(parts).mean(0)).tolist()
        if not math.isfinite(total):
            raise Diverged(f"The loss is {total} at iteration {n}.")
        if self._unscale():
            self.optimizer.step(n)
        return shown

    def _unscale(self) -> bool:
        """Undo fp16's loss scaling. False if the gradients overflowed, and were discarded."""
        if not self.scaler.is_enabled():
            return True
        before = self.scaler.get_scale()
        self.scaler.unscale_(self.optimizer.optimizer)
        self.scaler.update()
        if overflowed := self.scaler.get_scale() < before:
            self.optimizer.optimizer.zero_grad()
        return not overflowed

    def _model(self, frozen: int) -> tuple[Any, Callable[[Tensor], list[Tensor]]]:
        """DistributedDataParallel fixes which tensors learn, so thawing needs a new one."""
        if frozen not in self._models:
            shared: Any = self.network
            if self.group.size > 1:
                shared = DistributedDataParallel(shared, find_unused_parameters=True)
            self._models = {frozen: (shared, torch.compile(shared) if self.compile else shared)}
        return self._models[frozen]


def _share_out(batch: int, subdivisions: int, group: ProcessGroup) -> list[range]:
    """This process's mini-batches, as numbers of images within the iteration."""
    chunks = math.lcm(subdivisions, group.size)
    if batch % chunks:
        raise DarknetError(
            f"batch={batch} cannot be shared evenly by {group.size} processes with "
            f"subdivisions={subdivisions}. Make it a multiple of {chunks}."
        )
    size = batch // chunks
    return [range(i * size, (i + 1) * size) for i in range(group.rank, chunks, group.size)]
