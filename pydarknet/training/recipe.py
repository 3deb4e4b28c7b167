"""A recipe is all that decides how a network learns. This one is the cfg's own."""

from pydarknet.model.graph import Graph
from pydarknet.network import Network
from pydarknet.training import schedule
from pydarknet.training.loss import Loss
from pydarknet.training.optimizer import Optimizer
from pydarknet.training.overrides import Overrides


class Recipe:
    """Darknet's, for a graph that has the run's options applied, and so many training `images`."""

    name = "darknet"
    if_diverged = "Lower learning_rate, or raise burn_in."
    copies_of_weights = 6
    """With the gradients, the optimiser's buffers and checkpoints that are being written."""

    def __init__(self, graph: Graph, overrides: Overrides | None = None, images: int = 1) -> None:
        self.graph = graph
        self.images = images
        self.overrides = overrides or Overrides()
        self.sizes = schedule.Sizes(graph, self.overrides.seed or 0)
        self.patience = self.overrides.patience
        """How many measurements without gain end the run."""
        self.merit = "map" if graph.heads else "top1"
        """The score that chooses `_best`."""

    @property
    def peak_rate(self) -> float:
        """The learning rate that the schedule scales."""
        return self.graph.net.learning_rate

    def loss(self, network: Network, compile: bool) -> Loss:
        """What gives the gradients."""
        return Loss(network, compile=compile)

    def optimizer(self, network: Network) -> Optimizer:
        """What applies them."""
        return Optimizer(network, self.overrides.freeze or 0)

    def augmentation(self, n: int) -> float:
        """Its strength in iteration n, where 1 is the cfg's."""
        return 1

    def measures(self, n: int) -> bool:
        """Whether accuracy is measured after iteration n."""
        net = self.graph.net
        return n % max(100, 4 * self.images // net.batch) == 0 and n >= net.burn_in
