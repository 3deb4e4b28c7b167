"""From a MODEL (files, a run's folder or a catalogue name) to weights with class names."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydarknet.errors import DarknetError, quote, suggest
from pydarknet.model.cfg import Cfg
from pydarknet.model.editing import with_levels
from pydarknet.model.formats.darknet_weights import WeightsFile
from pydarknet.model.formats.onnx_metadata import is_onnx
from pydarknet.model.formats.pt import is_pt, read_pt
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.levels import LevelsLike
from pydarknet.model.weights import Weights
from pydarknet.util import files, urls
from pydarknet.zoo import catalogue, runs
from pydarknet.zoo.stock import COCO_NAMES, STOCK, stock_cfg

log = logging.getLogger(__name__)
Names = files.PathLike | Sequence[str]
"""Class names, or a file of them."""


def is_stock_name(model: files.PathLike) -> bool:
    """Whether `model` is a stock name such as `yolov4`, and not a file or a run's folder."""
    return str(model) in STOCK and not (os.path.isfile(model) or runs.runs_in(model))


def is_whole_model(model: files.PathLike) -> bool:
    """Whether this one argument names weights as well as a cfg."""
    return is_pt(model) or is_onnx(model) or is_stock_name(model) or os.path.isdir(model)


def load_graph(cfg: files.PathLike, training: bool = False, warn: bool = True) -> Graph:
    """The graph of a cfg file, a .pt file, a run's folder or a stock name.

    With `warn`, it logs the keys that are ignored: for `training`, those of the recipe too.
    """
    if is_pt(cfg):
        return read_pt(cfg).graph
    if is_stock_name(cfg):
        return Graph(stock_cfg(str(cfg)))
    if os.path.isdir(cfg):
        cfg, _ = runs.only_run_in(cfg)
    require_file(cfg)
    _refuse_onnx(cfg)
    if files.kind_of(cfg) == files.WEIGHTS:
        raise DarknetError(f"{cfg} is a .weights file, not a cfg. A model is CFG WEIGHTS.")
    graph = Graph(Cfg.read(cfg))
    for warning in graph.warnings(training) if warn else ():
        log.warning(warning)
    return graph


def _refuse_onnx(path: files.PathLike) -> None:
    if files.kind_of(path) == files.ONNX:
        raise DarknetError(
            f"{path} is an ONNX file. Our own exports, named .onnx and given alone, are a MODEL "
            "for detect, map, classify and benchmark. All else needs the cfg and its weights."
        )


def require_file(path: files.PathLike) -> None:
    """Refuse a missing model file, with the command that would make it."""
    if os.path.exists(path):
        return
    if urls.is_url(str(path)):
        raise DarknetError(f"{urls.safe_name(path)} is a URL, where a model's file should be.")
    path = Path(path)
    if path.suffix == ".cfg" and path.stem in STOCK:
        advice = f" For the stock one, run: pydarknet new {path.stem} {quote(path)}"
    elif path.suffix:
        advice = catalogue.advice(path)
    else:
        listing = f" The catalogue has {', '.join(catalogue.CATALOGUE)}."
        advice = suggest(path.name, STOCK) or listing
    raise DarknetError(f"{path} does not exist.{advice}")


def refuse_swapped(cfg: files.PathLike, weights: files.PathLike | None) -> None:
    """Raise a clear error if the cfg and the weights were given in the wrong order."""
    if not (weights and os.path.isfile(weights) and os.path.isfile(cfg)):
        return
    if files.kind_of(weights) == files.CFG and files.kind_of(cfg) != files.CFG:
        raise DarknetError(f"{cfg} and {weights} are swapped: give the cfg first.")


def load_weights(
    model: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    names: Names | None = None,
    size: SizeLike | None = None,
    levels: LevelsLike | None = None,
    partial: bool = False,
) -> Weights:
    """Read a MODEL. With `partial`, a backbone or no weights at all will do."""
    refuse_swapped(model, weights)
    if weights is None and is_stock_name(model):
        weights = catalogue.cached(str(model))
    elif weights is None and os.path.isdir(model):
        model, weights = runs.only_run_in(model)
        log.info(f"Using {weights}.")
    if weights is not None:
        loaded = _read_for(load_graph(model), weights, partial)
    elif is_pt(model):
        loaded = read_pt(model)
    else:
        loaded = Weights(load_graph(model))
    if not partial:
        loaded.require_whole(origin=weights or model)
    graph = with_levels(loaded.graph.resized(size), levels)
    if names is not None:
        return replace(loaded, graph=graph, names=checked_names(names, graph.classes, graph.origin))
    return replace(loaded, graph=graph, names=loaded.names or find_names(graph, model, weights))


def _read_for(graph: Graph, weights: files.PathLike, partial: bool) -> Weights:
    require_file(weights)
    _refuse_onnx(weights)
    if not is_pt(weights):
        return WeightsFile(weights).read(graph, partial)
    loaded = read_pt(weights, graph)
    if loaded.graph.stored() != graph.stored():
        raise DarknetError(f"{weights} holds another network than {graph.origin}.")
    return replace(loaded, graph=with_levels(graph, graph.net.levels or loaded.graph.net.levels))


def read_names(path: files.PathLike) -> list[str]:
    """The class names in a file, one to a line."""
    return [name for _, name in files.filled_lines(files.read_text(path))]


def listed_names(names: Names) -> list[str]:
    """Class names as a list, read from a file if need be."""
    if isinstance(names, str | os.PathLike):
        return read_names(names)
    return [str(name) for name in names]


def checked_names(names: Names, classes: int, model: str) -> list[str]:
    """Like `listed_names`, but it raises unless there is one per class."""
    origin = names if isinstance(names, str | os.PathLike) else "The list"
    listed = listed_names(names)
    if len(listed) != classes:
        raise DarknetError(f"{origin} has {len(listed)} names, but {model} has {classes} classes.")
    return listed


def find_names(
    graph: Graph, cfg: files.PathLike, weights: files.PathLike | None
) -> list[str] | None:
    """Names from a file beside the cfg or weights, or COCO's if the weights are official."""
    for path in filter(None, [cfg, weights]):
        beside = Path(path).with_suffix(".names")
        if beside.is_file() and os.path.isfile(path):
            log.info(f"Class names are from {beside}.")
            return checked_names(beside, graph.classes, graph.origin)
    if weights and graph.classes == len(COCO_NAMES) and catalogue.is_official(weights):
        log.info("These are official weights, so the class names are COCO's.")
        return list(COCO_NAMES)
    return None
