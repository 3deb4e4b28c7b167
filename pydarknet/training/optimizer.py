"""Darknet's optimiser: SGD or Adam, weight decay, layer freezing and weight averaging (EMA)."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers import Layer
from pydarknet.model.layers.dropout import Dropout
from pydarknet.model.weights import layer_of
from pydarknet.network import Network
from pydarknet.runtime.cpu import threads
from pydarknet.training.schedule import learning_rate


class Optimizer:
    """Updates a network's weights as Darknet does, from gradients that are means over the batch.

    Iterations count from 1. The first `freeze` layers keep all their values, including their batch
    norm statistics.
    """

    def __init__(self, network: Network, freeze: int = 0) -> None:
        self._network = network
        self._net = network.graph.net
        self._layers = network.graph.layers
        self.parameters = dict(network.blocks.named_parameters())
        self._owners = {key: self._layers[layer_of(key)] for key in self.parameters}
        self.is_fused = all(x.is_cpu for x in self.parameters.values()) or None
        """Whether an update is one pass over each tensor, whose rounding ignores the threads."""
        self.torch_optimizer = self._make_torch_optimizer()
        stops = [layer.index for layer in self._layers if layer.stopbackward == 1]
        self._rolling_below = max([freeze, *stops])
        """The index below which layers' batch norm uses its running statistics, as in inference."""
        fixed = [layer.index + 1 for layer in self._layers if layer.train_only_bn]
        self._fixed_below = max([self._rolling_below, *fixed])
        """The index below which layers are never updated, not even by weight decay."""
        self._frozen: int | None = None
        self.average: dict[str, Tensor] = {}
        self._accumulated: dict[str, Tensor] = {}
        """Gradients of layers whose update is being held back."""

    def rate(self, n: int) -> float:
        """The learning rate of iteration n."""
        return learning_rate(self._net, n)

    def begin(self, n: int) -> int:
        """Set modes and freeze layers for iteration n. Returns how many get no gradient."""
        cuts = [layer.index + 1 for layer in self._layers if self._stops_backward(layer, n)]
        frozen = max([self._fixed_below, *cuts])
        if frozen != self._frozen or not self._network.training:
            self._frozen = frozen
            self._network.train()
            self._network.blocks[: self._rolling_below].eval()
            for key, parameter in self.parameters.items():
                parameter.requires_grad_(self._owners[key].index >= frozen)
        for layer in self._layers:
            if isinstance(layer, Dropout) and layer.dropblock:
                block: Any = self._network.blocks[layer.index]
                block.progress = n / self._net.max_batches
        return frozen

    def has_gradients(self) -> bool:
        """Whether any parameter has a gradient that has not been applied yet."""
        return any(parameter.grad is not None for parameter in self.parameters.values())

    @torch.no_grad()
    def step(self, n: int) -> None:
        """Apply the gradients, and clear them."""
        for key, parameter in self.parameters.items():
            parameter.grad = self._gradient(key, parameter, n)
        if isinstance(self.torch_optimizer, torch.optim.SGD) and self._net.momentum:
            self._start_momentum()
        for group in self.torch_optimizer.param_groups:
            group["lr"] = self.rate(n) * group["share"]
        self.torch_optimizer.step()
        self.torch_optimizer.zero_grad()
        with threads.limited(1):  # Its rounding depends on the threads.
            self._move_average(n)

    def skip(self) -> None:
        """Discard the gradients."""
        self.torch_optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        """A CPU copy of the optimiser's state, for a checkpoint.

        It is keyed by parameter name, so that it survives changes to the cfg's training settings.
        """

        def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: x.to("cpu", copy=True) for name, x in tensors.items() if x is not None}

        buffers = self.torch_optimizer.state
        return {
            "optimizer": {key: copied(buffers.get(x, {})) for key, x in self.parameters.items()},
            "average": copied(self.average),
            "piles": copied(self._accumulated),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Load the optimiser's state from what `state` returned, to resume a run."""

        def placed(key: str, values: Tensor) -> Tensor:
            return torch.empty_like(self.parameters[key]).copy_(values)

        for key, buffers in state["optimizer"].items():
            is_adams = "exp_avg" in buffers
            if is_adams == isinstance(self.torch_optimizer, torch.optim.Adam):
                restored = {
                    name: x if name == "step" else placed(key, x) for name, x in buffers.items()
                }
                self.torch_optimizer.state[self.parameters[key]] = restored
        self.average = {key: placed(key, values) for key, values in state["average"].items()}
        self._accumulated = {key: placed(key, values) for key, values in state["piles"].items()}

    def _start_momentum(self) -> None:
        """Start each momentum at zero. torch's fused SGD fails if only some tensors have one."""
        for parameter in self.parameters.values():
            if parameter.grad is not None and not self.torch_optimizer.state[parameter]:
                zeros = torch.zeros_like(parameter)
                self.torch_optimizer.state[parameter] = {"momentum_buffer": zeros}

    def _stops_backward(self, layer: Layer, n: int) -> bool:
        return layer.stopbackward == 1 or n <= layer.stopbackward

    def _is_held_back(self, layer: Layer, n: int) -> bool:
        return n <= layer.dont_update or n < layer.burnin_update * self._net.burn_in

    def _make_torch_optimizer(self) -> torch.optim.Optimizer:
        net = self._net
        stored = self._network.graph.stored()
        members = defaultdict(list)
        for key, parameter in self.parameters.items():
            is_kernel = stored[key].fill is None
            decay = net.decay if is_kernel or net.adam else 0
            members[self._owners[key].learning_rate, decay].append(parameter)
        groups = [
            {"params": parameters, "share": share, "weight_decay": decay}
            for (share, decay), parameters in members.items()
        ]
        if net.adam:
            # Darknet's Adam works on the batch's sum, so against a mean its epsilon is smaller.
            return torch.optim.Adam(
                groups, betas=(net.B1, net.B2), eps=net.eps / net.batch, fused=self.is_fused
            )
        return torch.optim.SGD(groups, momentum=net.momentum, fused=self.is_fused)

    def _gradient(self, key: str, parameter: Tensor, n: int) -> Tensor | None:
        """The gradient to apply to a parameter in iteration n, or None to skip its update.

        A gradient of zeros still lets weight decay and momentum act.
        """
        layer = self._owners[key]
        if layer.index < self._fixed_below:
            return None
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if key in self._accumulated:
            gradient += self._accumulated.pop(key)
        if self._is_held_back(layer, n):
            self._accumulated[key] = gradient
            return None
        return gradient

    def _move_average(self, n: int) -> None:
        """Update the weights' exponential moving average, if the cfg sets `ema_alpha`.

        It starts halfway through the run, and replaces the live weights 1,000 iterations before the
        end.
        """
        net = self._net
        last = net.max_batches - 1000
        if not (net.ema_alpha and net.max_batches // 2 <= n <= last):
            return
        for key, parameter in self.parameters.items():
            if key not in self.average:
                self.average[key] = parameter.clone()
            if n == last:
                parameter.copy_(self.average[key])
            else:
                self.average[key].lerp_(parameter, 1 - net.ema_alpha)
