"""What changes with the iteration: the learning rate and the input size. The first is number 1."""

import itertools
import math

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Net, Size


def learning_rate(net: Net, n: int) -> float:
    rate = net.learning_rate
    if n < net.burn_in:
        return rate * (n / net.burn_in) ** net.power
    match net.policy:
        case "steps":
            passed = itertools.takewhile(lambda step: step <= n, net.steps)
            return rate * math.prod(net.scales[: len(list(passed))])
        case "step":
            return rate * net.scale ** (n // net.step)
        case "exp":
            return rate * net.gamma**n
        case "poly":
            return rate * (1 - n / net.max_batches) ** net.power
        case "random":
            return rate * np.random.default_rng(n).random() ** net.power
        case "sigmoid":
            return rate / (1 + math.exp(min(net.gamma * (n - net.step), 700)))
        case "sgdr":
            start, cycle, low = 0, net.sgdr_cycle or net.max_batches, net.learning_rate_min
            while n > start + cycle:
                start, cycle = start + cycle, cycle * net.sgdr_mult
            return low + (rate - low) * (1 + math.cos(math.pi * (n - start) / cycle)) / 2
    return rate


def check(net: Net) -> None:
    if not net.max_batches:
        raise net.error("set max_batches, or train with --iterations.", "max_batches")
    if net.policy == "steps" and not 0 < len(net.steps) <= len(net.scales):
        raise net.error("policy=steps needs steps, and a value in scales for each.", "steps")
    if net.batch < net.subdivisions:
        raise net.error(f"subdivisions is more than batch={net.batch}.", "subdivisions")


class Sizes:
    """Multi-scale training: with `random`, a new size every 10 iterations."""

    def __init__(self, graph: Graph, seed: int) -> None:
        self.graph, self.seed = graph, seed
        self.range = 1.4 if graph.heads[-1].random == 1 else graph.heads[-1].random
        self._fitting: dict[Size, Size] = {}

    @property
    def largest(self) -> Size:
        return self._scaled(max(self.range, 1 / self.range)) if self.range else self.graph.size

    def at(self, n: int) -> Size:
        if not self.range:
            return self.graph.size
        period = (n - 1) // 10
        if period == 0 or 10 * period > self.graph.net.max_batches - 100:
            return self.largest
        amount, coin = np.random.default_rng([self.seed, period]).random(2)
        return self._scaled((1 + amount * (self.range - 1)) ** (1 if coin < 0.5 else -1))

    def _scaled(self, factor: float) -> Size:
        step, own = self.graph.net.resize_step, self.graph.size
        width, height = (int(factor * side / step + 1.5) * step for side in own)
        if factor < 1 and (width > own[0] or height > own[1]):
            return own
        if (width, height) not in self._fitting:
            try:
                self._fitting[width, height] = self.graph.resized((width, height)).size
            except DarknetError:  # resize_step is finer than the network's strides.
                self._fitting[width, height] = own
        return self._fitting[width, height]
