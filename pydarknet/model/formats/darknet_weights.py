"""Darknet's .weights: a header, then every tensor in float32, with no sizes and no checksum."""

import io
import itertools
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.editing import with_classes
from pydarknet.model.graph import Graph
from pydarknet.model.weights import CURRENT_VERSION, Tensors, Version, Weights, layer_of
from pydarknet.util import files

_SHORT_HEADER = struct.Struct("<iiiI")
_LONG_HEADER = struct.Struct("<iiiQ")
_RUN = 16
"""The fewest non-zero values, and then zeros, in a row that mark a kernel as cut off."""


def header_for(version: Version) -> struct.Struct:
    """The layout of the version and `seen`, which is wider from version 0.2."""
    major, minor, _ = version
    is_long = 10 * major + minor >= 2 and not _is_ancient(version)
    return _LONG_HEADER if is_long else _SHORT_HEADER


def _is_ancient(version: Version) -> bool:
    """Whether a file predates versions: its header has floats, and it transposes [connected]."""
    return max(version[:2]) > 1000


def _transposed_keys(graph: Graph, version: Version) -> set[str]:
    return {
        key
        for key, stored in graph.stored().items()
        if stored.flipped or (_is_ancient(version) and stored.name == "linear.weight")
    }


def serialize(weights: Weights) -> Iterator[bytes | memoryview]:
    """The bytes of a .weights file, in pieces: the header, then each tensor."""
    yield header_for(weights.version).pack(*weights.version, weights.seen)
    transposed = _transposed_keys(weights.graph, weights.version)
    for key in weights.graph.stored(weights.layers_held):
        values = weights.tensors[key]
        if key in transposed:
            values = values.reshape(len(values), -1).T
        yield np.ascontiguousarray(values, "<f4").data.cast("B")


class WeightsFile:
    """A .weights file or its bytes, with the header read and the tensors not yet."""

    def __init__(self, source: files.PathLike | bytes) -> None:
        self.source = source
        if isinstance(source, bytes):
            self.origin = "The weights buffer"
            start = source
            self.size = len(source)
        else:
            self.origin = str(source)
            start = files.first_bytes(source)
            self.size = os.path.getsize(source)
        kind = files.identify(start)
        if kind not in (None, files.WEIGHTS):
            raise DarknetError(f"{self.origin} is not a .weights file: it is {kind}.")
        self._start = start[: _LONG_HEADER.size].ljust(_LONG_HEADER.size, b"\xff")
        self._stated_version: Version = struct.unpack_from("<iii", self._start)
        header = header_for(self._stated_version)
        if self.size < header.size:
            raise DarknetError(f"{self.origin} ends inside its header, after {self.size} bytes.")
        if min(self._stated_version[:2]) < 0:
            raise DarknetError(f"{self.origin} is not a .weights file: its version is negative.")
        self.seen: int = header.unpack_from(self._start)[3]

    def layers_held(self, graph: Graph) -> int | None:
        """How many of the graph's layers the file holds, if it ends between two of them."""
        return self._layers_held(graph, self._version(graph))

    def classes_that_fit(self, graph: Graph) -> int | None:
        """The class count with which the graph would need exactly this file."""
        try:
            per_class = with_classes(graph, graph.classes + 1).parameters - graph.parameters
        except DarknetError:
            return None
        for version in self._possible_versions():
            extra, rest = divmod(self.size - _layer_ends(graph, version)[-1], 4 * per_class)
            if rest == 0 and graph.classes + extra > 0:
                return graph.classes + extra
        return None

    def check(self, graph: Graph, partial: bool = False) -> int:
        """The number of layers held, or an error that explains why the file does not fit."""
        held = self.layers_held(graph)
        if held and (partial or held == len(graph.layers)):
            return held
        ends = _layer_ends(graph, self._version(graph))
        if self.size > ends[-1]:
            cause = f"It goes on after the last layer, {len(ends) - 1}."
        elif held:
            cause = f"It ends before layer {held}, like a backbone, which serves only for training."
        else:
            cause = f"It ends inside layer {sum(end <= self.size for end in ends)}."
        if classes := self.classes_that_fit(graph):
            cause += f" It would fit exactly with classes={classes}."
        elif sections := graph.custom_sections:
            cause += f" Has the code of {sections} changed?"
        raise DarknetError(
            f"{self.origin} has {self.size:,} bytes, but {graph.origin} needs {ends[-1]:,}. {cause}"
        )

    def read(self, graph: Graph, partial: bool = False) -> Weights:
        """The graph's tensors. With `partial`, the file may be a backbone."""
        layers = self.check(graph, partial)
        version = self._version(graph)
        transposed = _transposed_keys(graph, version)
        tensors = {}
        with files.reporting(self.origin), self._open() as file:
            file.seek(header_for(version).size)
            for key, stored in graph.stored(layers).items():
                values: np.ndarray = np.empty(stored.volume, "<f4")
                if file.readinto(values.data) != values.nbytes:  # type: ignore[attr-defined]
                    raise DarknetError(f"{self.origin} changed while it was being read.")
                if key in transposed:
                    values = values.reshape(-1, stored.shape[0]).T.copy()
                tensors[key] = values.reshape(stored.shape)
        weights = Weights(graph, tensors, seen=self.seen, version=version)
        weights.check_values(self.origin)
        # A user's own layer may hold any pattern of zeros, such as a mask.
        builtin = {k: x for k, x in tensors.items() if not graph.layers[layer_of(k)].is_custom}
        blank = _first_blank_layer(builtin)
        if blank is not None:
            raise DarknetError(
                f"{self.origin} is damaged: layer {blank} has zeros in place of its values, as an "
                "unfinished download or copy leaves. Fetch it again."
            )
        return weights

    def _open(self) -> BinaryIO:
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        return open(self.source, "rb")

    def _possible_versions(self) -> list[Version]:
        """The versions that the header could have. Ports write the long one under version 0."""
        is_short = header_for(self._stated_version) is _SHORT_HEADER
        could_be_long = self._start.endswith(bytes(4)) and not _is_ancient(self._stated_version)
        if is_short and could_be_long:
            return [self._stated_version, CURRENT_VERSION]
        return [self._stated_version]

    def _version(self, graph: Graph) -> Version:
        return max(self._possible_versions(), key=lambda x: self._layers_held(graph, x) or 0)

    def _layers_held(self, graph: Graph, version: Version) -> int | None:
        if graph.parameters and self.size == header_for(version).size:
            return None
        ends = _layer_ends(graph, version)
        return max((count for count, end in enumerate(ends, 1) if end == self.size), default=None)


def _layer_ends(graph: Graph, version: Version) -> list[int]:
    sizes = (4 * layer.parameters for layer in graph.layers)
    return [header_for(version).size + end for end in itertools.accumulate(sizes)]


def _first_blank_layer(tensors: Tensors) -> int | None:
    """The first layer that an unfinished download left as zeros. Pruned layers do not count."""
    for key, values in tensors.items():
        if key.endswith("norm.running_var") and not values.any():
            scale = tensors[key.replace("running_var", "weight")]
            if not scale.any():
                return layer_of(key)
        if values.ndim > 1 and _breaks_off(values):
            return layer_of(key)
    last = max(map(layer_of, tensors), default=None)
    filled = {layer_of(key) for key, values in tensors.items() if _has_values(values)}
    return last if filled and last not in filled else None


def _has_values(values: np.ndarray) -> bool:
    return bool(values.flat[0] or values.any())


def _breaks_off(kernel: np.ndarray) -> bool:
    """Whether dense values stop in the middle of a filter, and zeros go on for a filter more."""
    values = kernel.ravel()
    if values[::-1024].all():  # A look at each disk page spares reading the rest.
        return False
    filter_size = kernel[0].size
    first_zero = int((values == 0).argmax())
    rest = values[first_zero : first_zero + filter_size + _RUN]
    is_long = min(first_zero, len(rest)) >= _RUN
    return is_long and first_zero % filter_size != 0 and not rest.any()
