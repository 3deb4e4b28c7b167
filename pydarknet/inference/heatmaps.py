"""Grad-CAM (Selvaraju et al., 2017): where in an image the evidence for each detection lies."""

from collections.abc import Iterator, Mapping, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from pydarknet.inference.detections import Detections
from pydarknet.model.graph import Graph
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.ops.boxes import iou, to_corners
from pydarknet.ops.decode import Decoder, Predictions
from pydarknet.ops.resize import Fit, network_input, restore
from pydarknet.runtime import forking


class GradCam:
    """Makes heat maps at the last feature map of each head, which its output convolution reads.

    It runs the plain network on the CPU, since the inference engine has no gradients.
    """

    def __init__(self, weights: Weights) -> None:
        self._graph = weights.graph
        with torch.inference_mode(False):
            self._network = Network(weights).eval().requires_grad_(False)
            self._decoder = Decoder(self._graph)
        self._feature_layers = [_feature_layers(self._graph, x.index) for x in self._graph.heads]

    def __call__(self, found: Detections, pixels: np.ndarray, fit: Fit) -> np.ndarray:
        """An image's heat map, from 0 to 1. Each detection's own map is scaled to reach 1."""
        forking.claim(torch.device("cpu"))
        heat = np.zeros(fit.inner[::-1], np.float32)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            for own in self._maps(found, pixels, fit) if len(found) else ():
                visible = own[fit.rows.span, fit.columns.span]  # Without a letterbox's bars.
                heat = np.maximum(heat, visible / (visible.max() or 1))
        return cv2.resize(heat, found.size).clip(0, 1)

    def _maps(self, found: Detections, pixels: np.ndarray, fit: Fit) -> Iterator[np.ndarray]:
        """Each detection's Grad-CAM, at the size of the network's input."""
        layers = sorted(set().union(*self._feature_layers))
        outputs = self._network.outputs(network_input([pixels], [fit]), layers)
        features = {n: x.detach().requires_grad_() for n, x in zip(layers, outputs, strict=True)}
        # In float32, the gradient of a score near 1 rounds to 0.
        predictions = [
            decode(self._output(decode.head.sources[0], features).double(), self._graph.size)
            for decode in self._decoder.heads
        ]
        for head, score in _scores_of(found, predictions, fit):
            own = [features[layer] for layer in self._feature_layers[head]]
            gradients = torch.autograd.grad(score, own, retain_graph=True)
            maps = map(_activation_map, own, gradients)
            yield np.sum([cv2.resize(each, fit.canvas) for each in maps], axis=0)

    def _output(self, index: int, features: Mapping[int, Tensor]) -> Tensor:
        """A layer's output, computed on from the feature maps. Frozen layers pass gradients too."""
        if index in features:
            return features[index]
        layer = self._graph.layers[index]
        inputs = [self._output(source, features) for source in layer.sources]
        return layer.forward(self._network.blocks[index], *inputs)


def _feature_layers(graph: Graph, index: int) -> set[int]:
    """The layers that are read by the last convolution on each path to a layer."""
    layer = graph.layers[index]
    if min(layer.sources) < 0:  # Only the image comes before it.
        return {index}
    if isinstance(layer, Convolutional):
        return set(layer.sources)
    return set().union(*(_feature_layers(graph, source) for source in layer.sources))


@np.errstate(all="ignore")  # A box may be infinite.
def _scores_of(
    found: Detections, heads: Sequence[Predictions], fit: Fit
) -> list[tuple[int, Tensor]]:
    """For each detection, the head that made it, and its score there as a differentiable value."""
    places = [(n, row) for n, head in enumerate(heads) for row in range(head.boxes.shape[1])]
    boxes = torch.cat([head.boxes[0] for head in heads]).detach().numpy()
    scores = torch.cat([head.scores[0] for head in heads]).detach().numpy()
    corners = to_corners(restore(boxes, np.zeros(len(boxes), int), [fit]))
    made = []
    for each, box in zip(found, to_corners(found.relative), strict=True):
        # The engine's arithmetic differs a little, so the nearest prediction is taken.
        likeness = iou(corners, box) - abs(scores[:, each.class_id] - each.score)
        head, row = places[np.nanargmax(likeness)]
        made.append((head, heads[head].scores[0, row, each.class_id]))
    return made


def _activation_map(feature: Tensor, gradient: Tensor) -> np.ndarray:
    """The positive part of a feature map's sum over channels, weighted by their mean gradients."""
    weights = gradient[0].mean((1, 2), keepdim=True)
    return (weights * feature[0].detach()).sum(0).relu().numpy()
