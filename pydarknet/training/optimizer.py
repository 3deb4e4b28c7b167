"""Darknet's update: SGD or Adam, its decay rule, the freezing keys and the moving average."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pydarknet.network import Network
from pydarknet.training.schedule import learning_rate


class Optimizer:
    """Steps a network whose gradients are means over the batch. Iterations count from 1."""

    def __init__(self, network: Network) -> None:
        self.network, self.net, self.layers = network, network.graph.net, network.graph.layers
        net, stored = self.net, network.graph.stored()
        self.parameters = dict(network.blocks.named_parameters())
        self._owners = {key: self.layers[int(key.partition(".")[0])] for key in self.parameters}
        groups = defaultdict(list)
        for key, parameter in self.parameters.items():
            decays = net.adam or stored[key].fill is None
            groups[self._owners[key].learning_rate, net.decay * decays].append(parameter)
        settings = [
            {"params": members, "share": share, "weight_decay": decay}
            for (share, decay), members in groups.items()
        ]
        # Darknet's Adam works on the batch's sum, so against a mean its epsilon is smaller.
        self.optimizer = (
            torch.optim.Adam(settings, betas=(net.B1, net.B2), eps=net.eps / net.batch)
            if net.adam
            else torch.optim.SGD(settings, momentum=net.momentum)
        )
        self._fixed_below = max(
            layer.index + 1 if layer.train_only_bn else layer.index * (layer.stopbackward == 1)
            for layer in self.layers
        )
        self.average: dict[str, Tensor] = {}
        self._piles: dict[str, Tensor] = {}

    def begin(self, n: int) -> int:
        """Set modes and freeze layers for iteration n. Returns how many get no gradient."""
        stops = [layer for layer in self.layers if layer.stopbackward]
        cuts = [s.index + 1 for s in stops if s.stopbackward == 1 or n <= s.stopbackward]
        frozen = max([self._fixed_below, *cuts])
        self.network.train()
        self.network.blocks[: max(s.index * (s.stopbackward == 1) for s in self.layers)].eval()
        for key, parameter in self.parameters.items():
            parameter.requires_grad_(self._owners[key].index >= frozen)
        for block in self.network.blocks:
            if hasattr(block, "progress"):
                block.progress = n / self.net.max_batches  # type: ignore[assignment]
        return frozen

    @torch.no_grad()
    def step(self, n: int) -> None:
        for key, parameter in self.parameters.items():
            parameter.grad = self._gradient(key, parameter, n)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.net, n) * group["share"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._move_average(n)

    def _gradient(self, key: str, parameter: Tensor, n: int) -> Tensor | None:
        """None skips the update. Zeros still let decay and momentum act."""
        layer = self._owners[key]
        if layer.index < self._fixed_below:
            return None
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if key in self._piles:
            gradient += self._piles.pop(key)
        if n <= layer.dont_update or n < layer.burnin_update * self.net.burn_in:
            self._piles[key] = gradient
            return None
        return gradient

    def _move_average(self, n: int) -> None:
        """It runs from halfway, and replaces the live values 1,000 iterations before the end."""
        net, last = self.net, self.net.max_batches - 1000
        if not (net.ema_alpha and net.max_batches // 2 <= n <= last):
            return
        for key, parameter in self.parameters.items():
            if key not in self.average:
                self.average[key] = parameter.clone()
            if n == last:
                parameter.copy_(self.average[key])
            else:
                self.average[key].lerp_(parameter, 1 - net.ema_alpha)

    def state(self) -> dict[str, Any]:
        """By tensor name, so that it outlives changes to the cfg's recipe."""
        buffers = {key: self.optimizer.state.get(p, {}) for key, p in self.parameters.items()}
        return {"optimizer": buffers, "average": self.average, "piles": self._piles}

    def restore(self, state: dict[str, Any]) -> None:
        def placed(key: str, values: Tensor) -> Tensor:
            like = self.parameters[key]
            return torch.empty_like(like).copy_(values) if values.ndim else values

        for key, buffers in state["optimizer"].items():
            if ("exp_avg" in buffers) == self.net.adam:
                restored = {name: placed(key, values) for name, values in buffers.items()}
                self.optimizer.state[self.parameters[key]] = restored
        self.average = {key: placed(key, values) for key, values in state["average"].items()}
        self._piles = {key: placed(key, values) for key, values in state["piles"].items()}
