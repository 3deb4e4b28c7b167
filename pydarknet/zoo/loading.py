"""From what a user names (files, a .pt or a catalogue name) to a model with class names."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pydarknet.errors import DarknetError, suggest
from pydarknet.model.cfg import Cfg
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.weights import Weights, WeightsFile, is_pt, read_pt
from pydarknet.util import files
from pydarknet.zoo import catalogue
from pydarknet.zoo.stock import COCO_NAMES, STOCK, stock_cfg

log = logging.getLogger(__name__)
Names = files.PathLike | Sequence[str]


def is_stock_name(model: files.PathLike) -> bool:
    return str(model) in STOCK and not os.path.isfile(model)


def is_whole_model(model: files.PathLike) -> bool:
    """Whether this one argument names weights as well as a cfg."""
    return is_pt(model) or is_stock_name(model)


def load_graph(cfg: files.PathLike, training: bool = False) -> Graph:
    """The graph of a cfg file, a .pt file or a stock name."""
    if is_pt(cfg):
        return read_pt(cfg).graph
    if is_stock_name(cfg):
        return Graph(stock_cfg(str(cfg)))
    require_file(cfg)
    if files.identify(files.first_bytes(cfg)) == "a .weights file":
        raise DarknetError(f"{cfg} is a .weights file, not a cfg. A model is CFG WEIGHTS.")
    graph = Graph(Cfg.read(cfg))
    for warning in graph.warnings(training):
        log.warning(warning)
    return graph


def require_file(path: files.PathLike) -> None:
    """Refuse a missing model file, with the command that would make it."""
    if os.path.exists(path):
        return
    path = Path(path)
    name, _, suffix = path.name.partition(".")
    if suffix == "cfg" and name in STOCK:
        advice = f" For the stock one, run: pydarknet new {name} {catalogue.quote(path)}"
    elif suffix:
        advice = catalogue.advice(path)
    else:
        advice = suggest(name, STOCK) or f" The catalogue has {', '.join(catalogue.CATALOGUE)}."
    raise DarknetError(f"{path} does not exist.{advice}")


def refuse_swapped(cfg: files.PathLike, weights: files.PathLike | None) -> None:
    if weights and os.path.isfile(weights) and os.path.isfile(cfg):
        first, second = (files.identify(files.first_bytes(path)) for path in (cfg, weights))
        if second == "a cfg" and first != "a cfg":
            raise DarknetError(f"{cfg} and {weights} are swapped: give the cfg first.")


def load_weights(
    model: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    names: Names | None = None,
    size: SizeLike | None = None,
    partial: bool = False,
) -> Weights:
    """Read a model. With `partial`, a backbone or no weights at all will do."""
    refuse_swapped(model, weights)
    if weights is None and is_pt(model):
        loaded = read_pt(model)
    else:
        graph = load_graph(model)
        if weights is None and is_stock_name(model):
            weights = catalogue.cached(str(model))
        loaded = Weights(graph) if weights is None else _read_for(graph, weights, partial)
    if not partial and loaded.layers_held < len(loaded.graph.layers):
        held = f"only its first {loaded.layers_held} layers" if loaded.tensors else "no weights"
        raise DarknetError(f"{weights or model} holds {held}. A model is CFG WEIGHTS, or a .pt.")
    loaded.graph = loaded.graph.resized(size)
    if names is not None:
        loaded.names = checked_names(names, loaded.graph)
    elif loaded.names is None:
        loaded.names = find_names(loaded.graph, model, weights)
    return loaded


def _read_for(graph: Graph, weights: files.PathLike, partial: bool) -> Weights:
    require_file(weights)
    if not is_pt(weights):
        return WeightsFile(weights).read(graph, partial)
    model = read_pt(weights)
    if model.graph.stored() != graph.stored():
        raise DarknetError(f"{weights} holds another network than {graph.cfg.origin}.")
    model.graph = graph
    return model


def read_names(path: files.PathLike) -> list[str]:
    return [name for _, name in files.filled_lines(files.read_text(path))]


def checked_names(names: Names, graph: Graph) -> list[str]:
    if isinstance(names, str | os.PathLike):
        origin, listed = str(names), read_names(names)
    else:
        origin, listed = "The list", [str(name) for name in names]
    if len(listed) != graph.classes:
        raise DarknetError(
            f"{origin} has {len(listed)} names, but {graph.cfg.origin} has {graph.classes} classes."
        )
    return listed


def find_names(
    graph: Graph, cfg: files.PathLike, weights: files.PathLike | None
) -> list[str] | None:
    """Names from a file beside the cfg or weights, or COCO's if the weights are official."""
    for path in filter(None, [cfg, weights]):
        beside = Path(path).with_suffix(".names")
        if beside.is_file() and os.path.isfile(path):
            log.info(f"Class names are from {beside}.")
            return checked_names(beside, graph)
    if weights and graph.classes == len(COCO_NAMES) and catalogue.is_official(weights):
        log.info("These are official weights, so the class names are COCO's.")
        return list(COCO_NAMES)
    return None


def numbered_names(classes: int) -> list[str]:
    return [f"class_{number}" for number in range(classes)]
