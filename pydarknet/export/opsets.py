"""Lowers torch's opset 18 graphs as far as 13. ONNX's own converter fails on `Resize`."""

from typing import Any

import numpy as np
import onnx
from onnxscript import ir

from pydarknet.errors import DarknetError

_ADDED_IN = {
    ("Resize", "antialias"): 18,
    ("Resize", "keep_aspect_ratio_policy"): 18,
    ("Shape", "start"): 15,
    ("Shape", "end"): 15,
    ("Reshape", "allowzero"): 14,
    ("BatchNormalization", "training_mode"): 14,
}
"""The opset that added each attribute. After `_lower`, older opsets can do without them."""


def lowered(model: Any, opset: int) -> onnx.ModelProto:
    """Rewrite torch's exported model for an opset, in place, and return it as a protobuf."""
    if opset == model.opset_imports[""]:
        return ir.to_proto(model)
    for node in list(model.graph):
        _lower(node, opset)
        for name in list(node.attributes):
            if _ADDED_IN.get((node.op_type, name), 0) > opset:
                del node.attributes[name]
    model.opset_imports.clear()
    model.opset_imports[""] = opset
    ir.passes.common.RemoveUnusedNodesPass()(model)  # It adds attributes that the opset has.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto = ir.to_proto(model)
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        reason = str(error).splitlines()[0]
        raise DarknetError(f"This network needs a higher --opset than {opset}: {reason}") from None
    return proto


def _lower(node: Any, opset: int) -> None:
    attributes = node.attributes
    kind = node.op_type
    if kind == "Mish":
        (x,) = node.inputs
        gate = _insert(node, "Tanh", _insert(node, "Softplus", x))
        _become(node, "Mul", x, gate)
    elif kind == "Split" and "num_outputs" in attributes:
        del attributes["num_outputs"]  # No lengths mean equal parts.
        lengths = [output.shape[attributes.get_int("axis", 0)] for output in node.outputs]
        if len(set(lengths)) > 1:
            _become(node, kind, node.inputs[0], _insert(node, "Constant", value=ir.tensor(lengths)))
    elif kind.startswith("Reduce") and kind != "ReduceSum":
        x, *axes = filter(None, node.inputs)
        attributes.pop("noop_with_empty_axes", None)
        if axes:
            attributes["axes"] = ir.AttrInt64s("axes", _constant_of(*axes).tolist())
        _become(node, kind, x)
    elif kind == "Shape" and opset < 15 and attributes:
        bounds = attributes.get_int("start", 0), attributes.get_int("end", np.iinfo("i4").max)
        start, end = (_insert(node, "Constant", value=ir.tensor([bound])) for bound in bounds)
        _become(node, "Slice", _insert(node, "Shape", *node.inputs), start, end)
        attributes.clear()


def _insert(before: Any, kind: str, *inputs: Any, **attributes: Any) -> Any:
    """Insert a new node before another, and return its output."""
    node = ir.node(kind, inputs, attributes)
    before.prepend(node)
    node.outputs[0].name = f"{before.outputs[0].name}_{node.name}"
    return node.outputs[0]


def _become(node: Any, kind: str, *inputs: Any) -> None:
    node.op_type = kind
    node.resize_inputs(len(inputs))
    for place, value in enumerate(inputs):
        node.replace_input_with(place, value)


def _constant_of(value: Any) -> np.ndarray:
    tensor: Any = ir.convenience.get_const_tensor(value)
    return tensor.numpy().ravel()
