"""ONNX: the network with the decode that detection uses."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError, import_extra
from pydarknet.model.graph import Graph
from pydarknet.model.weights import numbered_names
from pydarknet.network import Network
from pydarknet.ops.decode import Decoder
from pydarknet.util import files, writing

_MOST_PARAMETERS = 500_000_000
"""Protocol buffers end at 2 GB."""
_INTERPOLATION = "bilinear, corners aligned"


class _Decoded(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.decoder = Decoder(network.graph)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.network(images)
        if not self.decoder.heads:
            return (maps[0].flatten(1),)
        boxes, _, scores = self.decoder(maps, (images.shape[3], images.shape[2]))
        return boxes, scores


def export_onnx(network: Network, path: files.PathLike, dynamic_size: bool = False) -> None:
    """Write `images` -> `boxes` and `scores`, before NMS. The batch size is always free."""
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")
    graph = network.graph
    axes: dict[int, Any] = {0: torch.export.Dim("batch")}
    if graph.parameters > _MOST_PARAMETERS:
        raise DarknetError(f"{graph.cfg.origin} is too large for one ONNX file.")
    if dynamic_size:
        width, height = graph.size
        graph.resized((2 * width, 2 * height))  # Refuses a network that takes only one size.
        axes |= {2: "height", 3: "width"}
    with _quiet_exporter():
        program = torch.onnx.export(
            _Decoded(network.copy()).eval(),
            (torch.zeros(2, *graph.image),),
            input_names=["images"],
            output_names=["boxes", "scores"] if graph.heads else ["scores"],
            dynamic_shapes=(axes,),
            opset_version=18,
            verbose=False,
        )
    assert program
    program.model.metadata_props.update(_metadata(graph, network.names))
    for node in program.model.graph.all_nodes():  # Stack traces, with this machine's paths.
        node.metadata_props.clear()
    writing.write_bytes(path, program.model_proto.SerializeToString())


def is_ours(path: files.PathLike) -> bool:
    """Whether an ONNX file ends in the metadata that we write."""
    return _INTERPOLATION.encode() in files.last_bytes(path)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _metadata(graph: Graph, names: list[str] | None) -> dict[str, str]:
    fit = "centre crop"
    if graph.heads:
        fit = "letterbox" if graph.net.letter_box else "stretch"
    steps = {
        "size": graph.size,
        "layout": "NCHW",
        "channels": {1: "grey", 3: "RGB", 4: "RGBA"}.get(graph.image.channels),
        "scale": 1 / 255,
        "fit": fit,
        "padding": 0.5,
        "interpolation": _INTERPOLATION,
        "levels": graph.net.levels,
    }
    found = {"names": names or numbered_names(graph.classes), "preprocessing": steps}
    if graph.heads:
        found["postprocessing"] = {
            "boxes": "centre x, centre y, width, height, as fractions of the input",
            "nms_distance_power": graph.heads[-1].distance_power,
        }
    return {key: json.dumps(value) for key, value in found.items()}
