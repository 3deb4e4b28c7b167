"""Loading pretrained weights for `train`, and finding out which network they belong to."""

import logging
import os
from contextlib import suppress
from dataclasses import replace

from pydarknet.errors import DarknetError
from pydarknet.model.editing import with_classes
from pydarknet.model.formats.darknet_weights import WeightsFile
from pydarknet.model.formats.pt import is_pt, read_pt
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights
from pydarknet.util import files
from pydarknet.zoo.loading import find_names, is_stock_name, load_graph, load_weights, require_file
from pydarknet.zoo.new import base_of

log = logging.getLogger(__name__)


def read_pretrained(
    weights: files.PathLike, given: Graph, adapted: Graph, origin: files.PathLike | None
) -> Weights:
    """Load pretrained weights together with the graph that they fit, and any class names.

    `given` is the user's cfg, `adapted` is that cfg with the data's classes, and `origin` is the
    cfg named by `--from`.
    """
    if is_stock_name(weights) or os.path.isdir(weights):
        return load_weights(weights)
    require_file(weights)
    candidates = [given, adapted] if origin is None else [load_graph(origin)]
    if is_pt(weights):
        loaded = read_pt(weights, candidates[0], any_classes=True)
    else:
        with suppress(DarknetError):  # The base may be gone or broken, and is seldom needed.
            if origin is None and (base := base_of(given.cfg)):
                candidates.append(load_graph(base))
        file = WeightsFile(weights)
        loaded = file.read(_owner(file, candidates), partial=True)
    if loaded.names is None:
        with suppress(DarknetError):  # Names beside the cfg may be the new data's.
            return replace(loaded, names=find_names(loaded.graph, loaded.graph.origin, weights))
    return loaded


def _owner(file: WeightsFile, candidates: list[Graph]) -> Graph:
    """Choose the graph that a weights file belongs to.

    A whole match is best, then a backbone, then a candidate with another number of classes.
    """
    held = [(graph, file.layers_held(graph)) for graph in candidates]
    for graph, layers in held:
        if layers == len(graph.layers):
            return graph
    for graph, layers in held:
        if layers:
            log.info(f"{file.origin} is a backbone of {layers} layers.")
            return graph
    for graph in candidates:
        if classes := file.classes_that_fit(graph):
            log.info(f"{file.origin} is this network with {classes} classes.")
            return with_classes(graph, classes)
    try:
        file.check(candidates[0], partial=True)
    except DarknetError as error:
        raise DarknetError(f"{error} If it is for another cfg, name that with --from.") from None
    return candidates[0]
