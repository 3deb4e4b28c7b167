"""The file formats: Darknet's .weights and the self-contained .pt."""

from __future__ import annotations

import io
import itertools
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.cfg import Cfg
from pydarknet.model.editing import with_classes
from pydarknet.model.graph import Graph
from pydarknet.util import files

PT_VERSION = 1
Version = tuple[int, int, int]


@dataclass
class Weights:
    """A graph and its values. A backbone has tensors for its first layers only."""

    graph: Graph
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    names: list[str] | None = None
    seen: int = 0
    version: Version = (0, 2, 5)
    ranges: dict[int, list[list[float]]] = field(default_factory=dict)
    """For int8: the least and greatest value of each channel that enters each convolution."""
    training: dict[str, Any] | None = None
    """In a checkpoint: what resuming needs besides the tensors."""

    @property
    def layers_held(self) -> int:
        missing = (key for key in self.graph.stored() if key not in self.tensors)
        return next((_layer_of(key) for key in missing), len(self.graph.layers))

    def backbone(self, layers: int) -> Weights:
        if not 0 < layers <= self.layers_held:
            raise DarknetError(f"Cannot cut {layers} layers from a model of {self.layers_held}.")
        tensors = {key: self.tensors[key] for key in self.graph.stored(layers)}
        return Weights(self.graph, tensors, self.names, 0, self.version)

    def save(self, path: files.PathLike) -> None:
        """Write a .pt file if that is the suffix, otherwise Darknet's format."""
        with files.atomic(path) as partial, open(partial, "wb") as file:
            (_write_pt if is_pt(path) else _write_weights)(self, file)


def is_pt(path: files.PathLike) -> bool:
    return Path(path).suffix.lower() in (".pt", ".pth")


def _layer_of(key: str) -> int:
    return int(key.partition(".")[0])


def _header(version: Version) -> struct.Struct:
    major, minor, _ = version
    is_wide = 10 * major + minor >= 2 and not _is_ancient(version)
    return struct.Struct("<iiiQ" if is_wide else "<iiiI")


def _is_ancient(version: Version) -> bool:
    """The first files kept floats where the version now is, and transposed connected layers."""
    return max(version[:2]) > 1000


def _transposed(graph: Graph, version: Version) -> set[str]:
    return {
        key
        for key, stored in graph.stored().items()
        if stored.flipped or (_is_ancient(version) and stored.name == "linear.weight")
    }


class WeightsFile:
    """A .weights file or its bytes, with the header read and the tensors not yet."""

    def __init__(self, source: files.PathLike | bytes) -> None:
        self.source = source
        if isinstance(source, bytes):
            self.origin, start, self.size = "The weights buffer", source[:4096], len(source)
        else:
            self.origin, start = str(source), files.first_bytes(source)
            self.size = os.path.getsize(source)
        if (kind := files.identify(start)) not in (None, "a .weights file"):
            raise DarknetError(f"{self.origin} is not a .weights file: it is {kind}.")
        self.version: Version = struct.unpack_from("<iii", start.ljust(12))
        header = _header(self.version)
        if self.size < header.size:
            raise DarknetError(f"{self.origin} ends inside its header, after {self.size} bytes.")
        self.seen: int = header.unpack_from(start)[3]
        self.header_bytes = header.size

    def layers_held(self, graph: Graph) -> int | None:
        """How many of the graph's layers the file holds, if it ends between two of them."""
        held = [count for count, end in enumerate(self._ends(graph), 1) if end == self.size]
        return (
            held[-1] if held and (self.size > self.header_bytes or not graph.parameters) else None
        )

    def classes_that_fit(self, graph: Graph) -> int | None:
        """The class count with which the graph would need exactly this file."""
        try:
            step = Graph(with_classes(graph, graph.classes + 1)).parameters - graph.parameters
        except DarknetError:
            return None
        extra, rest = divmod(self.size - self._ends(graph)[-1], 4 * step)
        return graph.classes + extra if rest == 0 and graph.classes + extra > 0 else None

    def check(self, graph: Graph, partial: bool = False) -> int:
        """The number of layers held, or an error that explains why the file does not fit."""
        held, ends = self.layers_held(graph), self._ends(graph)
        if held and (partial or held == len(ends)):
            return held
        if self.size > ends[-1]:
            cause = f"It goes on after the last layer, {len(ends) - 1}."
        elif held:
            cause = f"It ends before layer {held}, like a backbone, which serves only for training."
        else:
            cause = f"It ends inside layer {sum(end <= self.size for end in ends)}."
        if classes := self.classes_that_fit(graph):
            cause += f" It would fit exactly with classes={classes}."
        raise DarknetError(
            f"{self.origin} has {self.size:,} bytes, but {graph.cfg.origin} needs {ends[-1]:,}. "
            + cause
        )

    def read(self, graph: Graph, partial: bool = False) -> Weights:
        layers, transposed = self.check(graph, partial), _transposed(graph, self.version)
        tensors, source = {}, self.source
        with (
            files.reporting(self.origin),
            io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
        ):
            file.seek(self.header_bytes)
            for key, stored in graph.stored(layers).items():
                values: np.ndarray = np.empty(stored.count, "<f4")
                if file.readinto(values.data) != values.nbytes:
                    raise DarknetError(f"{self.origin} changed while it was being read.")
                if key in transposed:
                    values = values.reshape(-1, stored.shape[0]).T.copy()
                tensors[key] = values.reshape(stored.shape)
        _check_values(tensors, self.origin)
        return Weights(graph, tensors, seen=self.seen, version=self.version)

    def _ends(self, graph: Graph) -> list[int]:
        sizes = (4 * layer.parameters for layer in graph.layers)
        return [self.header_bytes + end for end in itertools.accumulate(sizes)]


def _check_values(tensors: dict[str, np.ndarray], origin: str) -> None:
    for key, values in tensors.items():
        if not np.isfinite(values).all():
            raise DarknetError(f"{origin} holds NaN or infinity, first in layer {_layer_of(key)}.")
        if key.endswith("running_var") and values.min() <= -1e-5:
            raise DarknetError(
                f"{origin} holds a negative variance in layer {_layer_of(key)}: it is damaged, "
                "or was trained with another cfg."
            )


def _write_weights(model: Weights, file: BinaryIO) -> None:
    file.write(_header(model.version).pack(*model.version, model.seen))
    transposed = _transposed(model.graph, model.version)
    for key in model.graph.stored(model.layers_held):
        values = model.tensors[key]
        values = values.reshape(len(values), -1).T if key in transposed else values
        file.write(np.ascontiguousarray(values, "<f4").data)


def _write_pt(model: Weights, file: BinaryIO) -> None:
    import torch

    contents = {
        "format": "pydarknet",
        "version": PT_VERSION,
        "cfg": model.graph.cfg.text,
        "names": model.names,
        "tensors": {key: torch.from_numpy(values) for key, values in model.tensors.items()},
        "seen": model.seen,
        "weights_version": model.version,
        "ranges": model.ranges,
        "training": model.training,
    }
    # torch reports a failed write as an internal error, so the file is written from memory.
    torch.save(contents, buffer := io.BytesIO())
    file.write(buffer.getbuffer())


def read_pt(path: files.PathLike) -> Weights:
    import torch

    kind = files.identify(files.first_bytes(path)) or "a zip"
    reason = "It is damaged, or another tool's" if kind.startswith("a zip") else f"It is {kind}"
    foreign = DarknetError(f"{path} is not a pydarknet model. {reason}.")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling foreign bytes can raise anything.
        raise foreign from error
    if not isinstance(contents, dict) or contents.get("format") != "pydarknet":
        raise foreign
    if contents.get("version") != PT_VERSION:
        raise DarknetError(f"{path} has format {contents.get('version')}; upgrade pydarknet.")
    try:
        model = Weights(
            Graph(Cfg(contents["cfg"], str(path))),
            {key: tensor.float().numpy() for key, tensor in contents["tensors"].items()},
            *(contents[key] for key in ("names", "seen", "weights_version", "ranges", "training")),
        )
        is_whole = _is_consistent(model)
    except (LookupError, AttributeError, TypeError, ValueError, struct.error) as error:
        raise foreign from error
    if not is_whole:
        raise DarknetError(f"{path} is damaged: its contents do not fit its cfg.")
    _check_values(model.tensors, str(path))
    return model


def _is_consistent(model: Weights) -> bool:
    graph, names = model.graph, model.names
    _header(model.version).pack(*model.version, model.seen)
    wanted = {key: stored.shape for key, stored in graph.stored(model.layers_held).items()}
    return (
        wanted == {key: values.shape for key, values in model.tensors.items()}
        and (names is None or list(map(type, names)) == [str] * graph.classes)
        and all(
            np.shape(values) == (2, graph.layers[index].inputs[0].channels)
            for index, values in model.ranges.items()
        )
    )
