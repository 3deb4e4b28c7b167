"""`convert`: between .weights, .pt and .onnx, and from a whole model to a backbone."""

import logging
import re
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.weights import Weights, is_pt
from pydarknet.util import files
from pydarknet.zoo.loading import Names, is_whole_model, load_weights

log = logging.getLogger(__name__)


def convert(
    model: files.PathLike,
    weights: files.PathLike | None,
    out: files.PathLike,
    *,
    names: Names | None = None,
    size: SizeLike | None = None,
    letterbox: bool | None = None,
    layers: int | None = None,
    calibration: files.PathLike | None = None,
    dynamic_size: bool = False,
) -> None:
    out = Path(out)
    layers, kind = _layers_in_name(out) if layers is None else layers, out.suffix.lower()
    _check_request(out, layers, calibration is not None, dynamic_size)
    files.refuse_overwriting(out, model, weights, names)
    is_backbone = layers is not None or (is_pt(model) and kind != ".onnx" and not calibration)
    loaded = load_weights(model, weights, names=names, size=size, partial=is_backbone)
    loaded.training = None
    if letterbox is not None:
        loaded.graph = Graph(loaded.graph.cfg.edited({-1: {"letter_box": letterbox}}))
    if calibration is not None:
        from pydarknet.inference.predictor import calibrate

        calibrate(loaded, calibration)
    if kind == ".onnx":
        from pydarknet.export.onnx import export_onnx
        from pydarknet.network import Network

        export_onnx(Network(loaded), out, dynamic_size)
    elif layers is not None:
        loaded.backbone(layers).save(out)
    elif is_whole_model(model) and not is_pt(out):
        _unpack(loaded, out)
    else:
        loaded.save(out)
    log.info(f"Wrote {out}")


def _layers_in_name(out: Path) -> int | None:
    match = re.search(r"\.conv\.(\d+)$", out.name)
    return int(match[1]) if match else None


def _check_request(out: Path, layers: int | None, calibrates: bool, dynamic_size: bool) -> None:
    kind = out.suffix.lower()
    if layers is None and not (is_pt(out) or kind in (".weights", ".onnx")):
        raise DarknetError(f"{out} must end in .pt, .weights, .onnx, or .conv.N for a backbone.")
    if _layers_in_name(out) not in (None, layers):
        raise DarknetError(f"{out} is named for another number of layers than {layers}.")
    if layers is not None and (kind == ".onnx" or calibrates):
        raise DarknetError("A backbone cannot be exported to ONNX, or calibrated.")
    if calibrates and not is_pt(out):
        raise DarknetError("Only a .pt file can hold a calibration.")
    if dynamic_size and kind != ".onnx":
        raise DarknetError("--dynamic-size is for .onnx files.")


def _unpack(model: Weights, out: Path) -> None:
    """The weights, with the cfg and names that they are useless without."""
    texts = {out.with_suffix(".cfg"): model.graph.cfg.text}
    if model.names:
        texts[out.with_suffix(".names")] = "".join(f"{name}\n" for name in model.names)
    for path, text in texts.items():
        files.refuse_different(path, text)
    for path, text in texts.items():
        files.write_unless_different(path, text)
    model.save(out)
