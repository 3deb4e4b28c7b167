"""Export to ONNX: the network, followed by the same box decoding that detection uses."""

import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError, import_extra
from pydarknet.export.onnx_options import OPSETS, OnnxOptions
from pydarknet.inference.calibration import calibration_batches
from pydarknet.media.sources import Sources
from pydarknet.model import importing
from pydarknet.model.formats import onnx_metadata
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.ops.decode import Decoder
from pydarknet.runtime.cpu import int8

_MOST_PARAMETERS = 500_000_000
"""The most float32 values in an ONNX file, since protocol buffers are limited to 2 GB."""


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


def to_onnx(weights: Weights, options: OnnxOptions, calibration: Sources | None = None) -> bytes:
    """The bytes of an ONNX file that maps `images` to `boxes` and `scores`, or is end-to-end."""
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")
    from pydarknet.export import end_to_end, opsets, precision

    graph = weights.graph
    if graph.parameters > _MOST_PARAMETERS:
        raise DarknetError(f"{graph.origin} is too large for one ONNX file.")
    batches: Iterable[Tensor] = ()
    if calibration is not None:
        batches = calibration_batches(weights.info, calibration)

    model = opsets.lowered(_traced(weights, options), options.opset)
    if options.precision == "fp16":
        model = precision.in_fp16(model)
    if options.precision == "int8":
        int8.warn_if_unsuited(graph)
        model = precision.in_int8(model, batches)
    limits: Mapping[str, float] | None = None
    if options.end_to_end:
        limits = options.limits if graph.heads else {}
        model = end_to_end.wrapped(model, graph, limits)
    model.ClearField("metadata_props")
    for key, value in onnx_metadata.describe(weights.info, limits).items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


def _traced(weights: Weights, options: OnnxOptions) -> Any:
    graph = weights.graph
    axes: dict[int, Any] = {} if options.end_to_end else {0: torch.export.Dim("batch")}
    if options.dynamic_size:
        width, height = graph.size
        graph.resized((2 * width, 2 * height))  # Refuses a network that takes only one size.
        axes |= {2: "height", 3: "width"}
    network = Network(weights.copy()).eval()
    example = torch.zeros(1 if options.end_to_end else 2, *graph.image)
    with _quiet_exporter(), _blaming_custom_layers(network, example):
        program = torch.onnx.export(
            _Decoded(network).eval(),
            (example,),
            input_names=["images"],
            output_names=["boxes", "scores"] if graph.heads else ["scores"],
            dynamic_shapes=(axes,),
            opset_version=OPSETS[-1],
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():  # Stack traces, with this machine's paths.
        node.metadata_props.clear()
    return program.model


@contextmanager
def _blaming_custom_layers(network: Network, example: Tensor) -> Iterator[None]:
    """Turn the exporter's failure on a user's own layer into a message."""
    graph = network.graph
    if not graph.custom_sections:
        yield
        return
    with torch.no_grad():
        network(example)  # Shapes are not checked while tracing.
    try:
        with redirect_stderr(io.StringIO()):  # On failing, torch prints all that it has traced.
            yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = importing.explain(cause, []) or str(cause)
        raise DarknetError(
            f"torch cannot export {graph.origin}, with its {graph.custom_sections}, to ONNX: "
            + reason.partition("\n")[0]
        ) from error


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
