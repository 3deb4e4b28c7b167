"""The self-contained .pt: a dictionary that torch loads without running any code."""

import io
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.cfg import Cfg
from pydarknet.model.editing import with_classes
from pydarknet.model.formats import ports
from pydarknet.model.formats.darknet_weights import header_for
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights
from pydarknet.util import files

VERSION = 1
_FIELD_TYPES: dict[str, Any] = {
    "version": int,
    "cfg": str,
    "names": list | tuple | None,
    "tensors": dict,
    "seen": int,
    "weights_version": list | tuple,
    "ranges": dict,
    "training": dict | None,
}


def is_pt(path: files.PathLike) -> bool:
    """Whether a path is named like a PyTorch file."""
    return Path(path).suffix.lower() in (".pt", ".pth")


def serialize(weights: Weights) -> Iterator[memoryview]:
    """A .pt file's bytes. They are made in memory, since torch obscures a failed write."""
    import torch

    contents = {
        "format": "pydarknet",
        "version": VERSION,
        "cfg": weights.graph.cfg.text,
        "names": weights.names,
        "tensors": {key: torch.from_numpy(values) for key, values in weights.tensors.items()},
        "seen": weights.seen,
        "weights_version": weights.version,
        "ranges": weights.ranges,
        "training": weights.training,
    }
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    yield buffer.getbuffer()


def read_pt(path: files.PathLike, graph: Graph | None = None, any_classes: bool = False) -> Weights:
    """Read one of our own .pt files or, given its graph, a PyTorch port's state dict.

    With `any_classes`, the state dict may have been trained for another number of classes.
    """
    contents = _load(path)
    if not isinstance(contents, dict) or contents.get("format") != "pydarknet":
        return _read_port(contents, path, graph, any_classes)
    version = contents.get("version")
    if isinstance(version, int) and version != VERSION:
        raise DarknetError(f"{path} has format {version}; upgrade pydarknet.")
    for key, kind in _FIELD_TYPES.items():
        if key not in contents or not isinstance(contents[key], kind):
            raise DarknetError(f"{path} is damaged: `{key}` is missing, or of a wrong kind.")
    weights = _unpack(contents, str(path))
    try:
        is_consistent = _is_consistent(weights)
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError, struct.error) as error:
        raise DarknetError(f"{path} is damaged: it holds a value of a wrong kind.") from error
    if not is_consistent and (sections := weights.graph.custom_sections):
        raise DarknetError(f"{path} does not fit its cfg. Has the code of {sections} changed?")
    if not is_consistent:
        raise DarknetError(f"{path} is damaged: its contents do not fit its cfg.")
    weights.check_values(path)
    return weights


def _foreign(path: files.PathLike, reason: str) -> DarknetError:
    return DarknetError(f"{path} is not a pydarknet model. {reason}.")


def _load(path: files.PathLike) -> object:
    import torch

    from pydarknet.model.formats import old_torch

    kind = files.kind_of(path)
    if kind not in (None, files.ZIP):
        raise _foreign(path, f"It is {kind}")
    try:
        if kind is None:
            return old_torch.load(path)
        with torch.serialization.safe_globals(_numpy_numbers()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling foreign bytes can raise anything.
        classes = re.findall(r"GLOBAL ([\w.]+)", str(error))
        raise _foreign(path, ports.describe_foreign(None, classes)) from error


def _numpy_numbers() -> list[Any]:
    """The NumPy 1 and 2 globals that unpickling may use: ports store NumPy scores."""
    import torch

    makers = np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0]
    named = [
        (maker, f"numpy.{core}.multiarray.{maker.__name__}")  # type: ignore[union-attr]
        for maker in makers
        for core in ("core", "_core")
    ]
    types = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in ("f4", "f8", "i8"))]
    already = torch.serialization.get_safe_globals()  # Leaving the block would withdraw them.
    return [each for each in [*named, *types] if each not in already]


def _read_port(
    contents: object, path: files.PathLike, graph: Graph | None, any_classes: bool
) -> Weights:
    state = ports.state_dict_in(contents)
    port = ports.port_of(state or {})
    if state is None or port is None:
        raise _foreign(path, ports.describe_foreign(state, []))
    if graph is None:
        raise _foreign(path, f"It is a state dict of {port.name}, so give its cfg before it")
    tensors = ports.to_arrays(state, path)
    filters = ports.count_head_filters(tensors, port, graph)
    if any_classes and filters:
        head = graph.heads[-1]
        classes = filters // len(head.slots) - head.box_fields - 1
        graph = with_classes(graph, max(classes, 1))
    return ports.read_state(tensors, port, graph, path)


def _unpack(contents: dict[str, Any], origin: str) -> Weights:
    return Weights(
        graph=Graph(Cfg(contents["cfg"], origin)),
        tensors=ports.to_arrays(contents["tensors"], origin),
        names=contents["names"],
        seen=contents["seen"],
        version=contents["weights_version"],
        ranges=contents["ranges"],
        training=contents["training"],
    )


def _is_consistent(weights: Weights) -> bool:
    graph = weights.graph
    header_for(weights.version).pack(*weights.version, weights.seen)  # Raises if they do not fit.
    wanted = {key: stored.shape for key, stored in graph.stored(weights.layers_held).items()}
    shapes = {key: values.shape for key, values in weights.tensors.items()}
    "".join(weights.names or ()).encode()  # Raises unless all are valid text.
    names_fit = weights.names is None or len(weights.names) == graph.classes
    ranges_fit = all(
        np.shape(extremes) == (2, graph.layers[index].inputs[0].channels)
        and np.isfinite(extremes).all()
        for index, extremes in weights.ranges.items()
    )
    return shapes == wanted and names_fit and ranges_fit
