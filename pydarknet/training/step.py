"""One training iteration: forward and backward passes, one device sync, and one weight update."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pydarknet.errors import DarknetError
from pydarknet.model.layers.dropout import Dropout
from pydarknet.network import Network, layout_for
from pydarknet.runtime import devices
from pydarknet.runtime.compiling import compiler_errors, require_compiler
from pydarknet.runtime.cpu import memory, threads
from pydarknet.runtime.cpu.autograd.network import with_kernels, work_of
from pydarknet.runtime.cpu.autograd.pinning import pinned, threads_for
from pydarknet.runtime.cuda.flags import timed_algorithms
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.training import cmbn
from pydarknet.training.extra_loss import ExtraLoss, extra_term
from pydarknet.training.memory import Footprint
from pydarknet.training.overrides import mini_batch_size
from pydarknet.training.recipe import Recipe

MiniBatch = tuple[Tensor, Tensor]
"""A mini-batch's images and ground truth, on the training device."""


class Diverged(DarknetError):
    """Raised when the training loss or the weights are no longer finite."""


class Outcome(NamedTuple):
    """An iteration's loss, averaged over all processes, and whether any of them asked to stop."""

    parts: list[float]
    """The box, objectness and class parts of the loss, and then the user's term, if any."""
    is_stopping: bool


class TrainStep:
    """Runs one training iteration per call: accumulates gradients, then updates the weights."""

    def __init__(
        self,
        network: Network,
        group: ProcessGroup,
        precision: str = "fp32",
        compile: bool = False,
        recipe: Recipe | None = None,
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        if precision == "int8":
            raise DarknetError("int8 is for detection. Train in fp32, bf16 or fp16.")
        device = group.device
        self.group = group
        self.dtype = devices.float_type(precision, device)
        self.is_compiled = compile
        self.recipe = recipe or Recipe(network.graph)
        self._seed = self.recipe.overrides.seed or 0
        if compile:
            require_compiler(device)
        self._layout = layout_for(device)
        self.network = network.to(device, memory_format=self._layout)  # type: ignore[call-overload]

        size = mini_batch_size(network.graph, group.size)
        starts = range(group.rank * size, network.graph.net.batch, group.size * size)
        self.slots = [range(start, start + size) for start in starts]
        """For each of this process's mini-batches, the indices of its images within the batch."""
        self.optimizer = self.recipe.optimizer(network)
        _hasten_statistics(network, times=network.graph.net.subdivisions / len(self.slots))
        self._cmbn = cmbn.install(network) if len(self.slots) > 1 else []
        self._may_draw = any(isinstance(x, Dropout) or x.is_custom for x in network.graph.layers)
        self.loss = self.recipe.loss(network, compile).to(device)
        self._extra_loss = extra_loss
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self._frozen: int | None = None
        self._parallel: Any = None
        self._footprint = Footprint(self.recipe, group, self.dtype).total
        self._team = threads.Team(torch.get_num_threads(), threads.IdleMeter())
        self._loss_threads = threads_for(sum(work_of(x, size) for x in network.graph.heads))
        self._model: nn.Module = self.network
        if device.type == "cpu":
            self._model = with_kernels(self.network, self.dtype, size)
        self._forward: Callable[[Tensor], list[Tensor]] = self._model

    def __call__(
        self, n: int, batches: Iterable[MiniBatch], wants_to_stop: bool = False
    ) -> Outcome:
        """Run iteration n, on a mini-batch per entry of `slots`."""
        if self.group.device.type == "cpu":
            memory.reserve(self._footprint)  # Each time, since validation trims the heap.
        size = self._team.size
        with compiler_errors(), threads.limited(size):
            readings = self.backward(n, batches, wants_to_stop)
        total, *parts, stop_votes, overflow = readings.tolist()
        if not math.isfinite(total):
            raise Diverged(f"The loss is {total} at iteration {n}.")
        if overflow:
            self.optimizer.skip()
        else:
            # A larger team is untried, and an update waits for all its threads at every tensor.
            with threads.limited(min(size, self._team.size)):
                self.optimizer.step(n)
        return Outcome(parts, is_stopping=stop_votes > 0)

    def backward(self, n: int, batches: Iterable[MiniBatch], wants_to_stop: bool = False) -> Tensor:
        """Run the forward and backward passes of iteration n, accumulating the gradients.

        It returns the loss, its parts, the stop votes and the fp16 overflow flag in one
        tensor, so that reading them takes one device sync.
        """
        self._wrap(frozen=self.optimizer.begin(n))
        for norm in self._cmbn:
            norm.restart()
        losses = []
        for slots, (images, truth) in zip(self.slots, batches, strict=False):
            is_deferred = self.group.size > 1 and slots != self.slots[-1]
            with (
                self._parallel.no_sync() if is_deferred else nullcontext(),
                timed_algorithms() if images.is_cuda else nullcontext(),
                threads.exactly(self._team.size),
                self._team.timed(images.numel()) if images.is_cpu else nullcontext(),
                seeded(images.device, self._seed, n, slots.start)
                if self._may_draw
                else nullcontext(),
            ):
                losses.append(self._mini_batch(images, truth))
        mean = torch.stack(losses).mean(0)
        stop_vote = mean.new_full([1], 1 if wants_to_stop else 0)
        return self.group.mean(torch.cat([mean, stop_vote, self._unscale(mean.new_ones(1))]))

    def state(self) -> dict[str, Any]:
        """A CPU copy of the optimiser's and the fp16 loss scaler's state, for a checkpoint."""
        return {"update": self.optimizer.state(), "scaler": self.scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """Load the optimiser's and the loss scaler's state from what `state` returned."""
        self.optimizer.restore(state["update"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def close(self) -> None:
        """Release memory, and the DistributedDataParallel wrapper before its process group.

        A process group that is freed through the wrapper deadlocks on its own threads.
        """
        if self.group.device.type == "cpu":
            memory.keep_freed_memory()
            memory.return_freed_memory()
        if self.group.size > 1:
            self._parallel = None
            self._forward = self._model
            self._frozen = None
            gc.collect()

    def _mini_batch(self, images: Tensor, truth: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self._layout)
        is_mixed = self.dtype != torch.float32
        with torch.autocast(images.device.type, self.dtype) if is_mixed else nullcontext():
            heads = self._forward(images)
        height, width = images.shape[2:]
        loss = pinned(lambda *x: self.loss(x, truth, (width, height)), self._loss_threads, *heads)
        parts = [self.loss.box, self.loss.objectness, self.loss.classes]
        if extra_loss := self._extra_loss:
            term = pinned(lambda *x: extra_term(extra_loss, x, truth), self._team.most, *heads)
            loss = loss + term
            parts.append(term.detach())
        if loss.requires_grad:
            self.scaler.scale(loss / len(self.slots)).backward()
        return torch.stack([loss.detach(), *parts])

    def _unscale(self, one: Tensor) -> Tensor:
        """Undo fp16's loss scaling. 1 if the gradients overflowed, which lowers the scale."""
        if not (self.scaler.is_enabled() and self.optimizer.has_gradients()):
            return torch.zeros_like(one)
        before = self.scaler.scale(one)  # Unlike `get_scale`, this does not wait for the device.
        self.scaler.unscale_(self.optimizer.torch_optimizer)
        self.scaler.update()
        return (self.scaler.scale(one) < before).float()

    def _wrap(self, frozen: int) -> None:
        """Wrap the network for DDP and `torch.compile`, anew when the frozen layers change.

        DistributedDataParallel fixes which parameters learn when it is created.
        """
        if frozen == self._frozen:
            return
        self._frozen = frozen
        self._parallel = self._model
        if self.group.size > 1:
            # Looking for unused parameters waits for the device, so only do it if there are some.
            self._parallel = DistributedDataParallel(
                self._model, find_unused_parameters=_has_unused_layers(self.network)
            )
        compiles = self.is_compiled and self._model is self.network  # Our kernels are compiled.
        self._forward = torch.compile(self._parallel) if compiles else self._parallel


@contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """A context that seeds torch's global generator from `numbers`, and restores it on exit.

    Dropout draws from that generator.
    """
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    with ExitStack() as stack:
        if device.type in ("cuda", "mps"):
            stack.enter_context(torch.random.fork_rng([device.index or 0], device_type=device.type))
            torch.get_device_module(device).manual_seed(seed)
        else:
            stack.enter_context(torch.random.fork_rng([]))
            torch.default_generator.manual_seed(seed)
        yield


def _hasten_statistics(network: Network, times: float) -> None:
    """Raise batch norm's momentum, so that one update of its statistics counts as `times` updates.

    A process of a distributed run sees only some of the mini-batches.
    """
    if times == 1:
        return
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.momentum:
            module.momentum = 1 - (1 - module.momentum) ** times


def _has_unused_layers(network: Network) -> bool:
    """Whether a layer with tensors may get no gradient, though it is not frozen."""
    planned = {step.layer for step in network.plan(network.results)}
    return any(
        layer.onlyforward or (layer.stored() and (layer.is_custom or layer.index not in planned))
        for layer in network.graph.layers
    )
