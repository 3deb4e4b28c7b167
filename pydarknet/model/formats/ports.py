"""The state dicts of other PyTorch ports of Darknet, and our own, read for a given cfg."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers.convolution import NORM_EPSILON
from pydarknet.model.weights import Tensors, Weights, layer_of
from pydarknet.util import limits

log = logging.getLogger(__name__)


class Port(NamedTuple):
    """How one code base names its tensors, and what its batch norm adds to the variance."""

    name: str
    pattern: str
    """A regex for a tensor's name, whose groups are the layer's number, module and tensor."""
    epsilon: float = NORM_EPSILON


_PORTS = [
    Port("pydarknet's own Network", r"blocks\.(\d{1,9})\.(?:(conv|norm|linear)\.)?([\w.]+)"),
    Port(
        "eriklindernoren/PyTorch-YOLOv3",
        r"module_list\.(\d{1,9})\.(conv|batch_norm)_\d+\.(\w+)",
    ),
    Port(
        "ultralytics/yolov3 or a fork, from 2020 on",
        r"module_list\.(\d{1,9})\.(?:(Conv2d|DepthWise2d|BatchNorm2d)\.)?(\w+)",
        epsilon=1e-4,
    ),
]
_MODULES = {"Conv2d": "conv", "DepthWise2d": "conv", "BatchNorm2d": "norm", "batch_norm": "norm"}
_NOT_WEIGHTS = re.compile(r".*(num_batches_tracked|total_ops|total_params|anchor\w*|grid\w*)")
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
"""What DataParallel and torch.compile put before each name."""


def state_dict_in(contents: object) -> dict[str, Any] | None:
    """The tensors by name in what `torch.load` gave, which may be a whole training checkpoint."""
    import torch

    if not isinstance(contents, Mapping):
        return None
    inner = (contents.get(key) for key in ("model", "state_dict", "model_state_dict"))
    for state in (*inner, contents):
        if isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values())):
            named = {_WRAPPERS.sub("", str(name)): values for name, values in state.items()}
            return {name: x for name, x in named.items() if not _NOT_WEIGHTS.fullmatch(name)}
    return None


def port_of(state: Mapping[str, Any]) -> Port | None:
    """The port whose naming scheme fits every tensor of a state dict, if there is one."""
    for port in _PORTS:
        if state and all(re.fullmatch(port.pattern, name) for name in state):
            return port
    return None


def to_arrays(state: Mapping[str, Any], origin: object) -> Tensors:
    """A state dict's tensors as float32 arrays. Each must hold dense floating-point values."""
    for name, values in state.items():
        if fault := _fault_of(values):
            raise DarknetError(
                f"{origin}: {name} is {fault}. Weights must be dense tensors of float16, bfloat16, "
                "float32 or float64."
            )
    count = sum(values.numel() for values in state.values())
    limits.enforce(origin, count, limits.PARAMETERS, "parameters")
    return {name: x.float().contiguous().numpy(force=True) for name, x in state.items()}


def _fault_of(values: object) -> str | None:
    """What a value is, if it cannot serve as weights."""
    import torch

    if not isinstance(values, torch.Tensor):
        return "not a tensor"
    if values.is_nested:
        return "a nested tensor"
    if values.layout != torch.strided:
        return "a sparse tensor"
    if values.is_meta:
        return "a meta tensor, which has no values"
    if values.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return f"a tensor of {values.dtype}"
    return None


def read_state(state: Tensors, port: Port, graph: Graph, origin: object) -> Weights:
    """A port's tensors as the weights of a graph, which must have exactly their shapes."""
    tensors: Tensors = {}
    for name, values in state.items():
        match = re.fullmatch(port.pattern, name)
        assert match
        number, module, tensor = match.groups()
        layer = graph.layers[int(number)] if int(number) < len(graph.layers) else None
        if layer and layer.kind == "batchnorm":
            module = "norm"
        if layer is None or layer.owner is None:
            parts = [number, _MODULES.get(module, module), tensor]
            tensors[".".join(filter(None, parts))] = values

    stored = graph.stored()
    for key in sorted(stored.keys() | tensors.keys(), key=lambda key: (layer_of(key), key)):
        has = tensors[key].shape if key in tensors else "nothing"
        needs = stored[key].shape if key in stored else "nothing"
        if has != needs:
            raise DarknetError(
                f"{origin} looks like a state dict of {port.name}, but not for {graph.origin}: "
                f"for {key} it has {has}, and the cfg needs {needs}."
            )
        if key.endswith("running_var"):  # Darknet's own epsilon then gives the port's results.
            tensors[key] = tensors[key] + np.float32(port.epsilon - NORM_EPSILON)
    log.info(f"Reading {origin} as {port.name}, whose batch-norm epsilon is {port.epsilon:g}.")
    weights = Weights(graph, {key: tensors[key] for key in stored})
    weights.check_values(origin)
    return weights


def count_head_filters(state: Tensors, port: Port, graph: Graph) -> int | None:
    """How many filters feed the graph's last head in a state dict, which tells its classes."""
    for name, values in state.items():
        match = re.fullmatch(port.pattern, name)
        if match and values.ndim and graph.heads and int(match[1]) == graph.results[-1]:
            return len(values)
    return None


def describe_foreign(state: Mapping[str, Any] | None, classes: list[str]) -> str:
    """What a .pt appears to be, from its tensors' names or from the classes that it pickles."""
    is_ultralytics = any(re.match(r"models\.(yolo|common)\.|ultralytics\.", x) for x in classes)
    if is_ultralytics or any(re.match(r"(model\.)+\d+\.(conv|cv1)\.", x) for x in state or ()):
        return (
            "It appears to be a YOLOv5, or a later model of that line. Those are not Darknet "
            "models, and have no cfg"
        )
    if classes:
        return f"It holds pickled objects, such as {classes[0]}, which we never run"
    if state:
        return f"It appears to be another network's state dict, with {next(iter(state))[:60]}"
    return "It is damaged, or another tool's"
