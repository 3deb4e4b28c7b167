"""Finding out which network the weights given to `train` belong to."""

import logging
from contextlib import suppress

from pydarknet.errors import DarknetError
from pydarknet.model.editing import with_classes
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights, WeightsFile
from pydarknet.util import files
from pydarknet.zoo.custom import base_of
from pydarknet.zoo.loading import find_names, is_whole_model, load_graph, load_weights, require_file

log = logging.getLogger(__name__)


def read_pretrained(
    weights: files.PathLike, given: Graph, adapted: Graph, origin: files.PathLike | None
) -> Weights:
    """`given` is the user's cfg, `adapted` has the data's classes, and `origin` is `--from`."""
    if is_whole_model(weights):
        return load_weights(weights, partial=True)
    require_file(weights)
    file = WeightsFile(weights)
    if origin is None and (base := base_of(given.cfg)):
        with suppress(DarknetError):  # The base may be gone, and is seldom needed.
            candidates = [given, adapted, load_graph(base)]
            return _named(file.read(_owner(file, candidates), partial=True), weights)
    candidates = [given, adapted] if origin is None else [load_graph(origin)]
    return _named(file.read(_owner(file, candidates), partial=True), weights)


def _owner(file: WeightsFile, candidates: list[Graph]) -> Graph:
    """The graph that the file fills, else one that it starts, else one with other classes."""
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
            return Graph(with_classes(graph, classes))
    try:
        file.check(candidates[0], partial=True)
    except DarknetError as error:
        raise DarknetError(f"{error} If it is for another cfg, name that with --from.") from None
    return candidates[0]


def _named(model: Weights, weights: files.PathLike) -> Weights:
    with suppress(DarknetError):  # Names beside the cfg may be the new data's.
        model.names = find_names(model.graph, model.graph.cfg.origin, weights)
    return model
