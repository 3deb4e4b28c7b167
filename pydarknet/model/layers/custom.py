"""What is worked out for a user's own section type: its tensors, their first values, its FLOPs.

The built-in sections state these themselves, so that reading a cfg needs no torch.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pydarknet.model.layers.deferred import nn, torch

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from pydarknet.model.layers.base import Layer


def check_signatures(layer: Layer) -> None:
    """Refuse a layer whose methods cannot take the arguments that they will be given."""
    calls = {
        "output_shape": ["source"] * len(layer.sources),
        "parts": [],
        "forward": ["block", *["x"] * len(layer.sources)],
    }
    for method, arguments in calls.items():
        try:
            inspect.signature(getattr(layer, method)).bind(*arguments)
        except TypeError:
            wanted = ", ".join(["self", *arguments])
            raise layer.error(
                f"[{layer.kind}] needs {type(layer).__name__}.{method}({wanted})."
            ) from None


def add_parts(layer: Layer, module: nn.Module, seed: int = 0) -> dict[str, Tensor]:
    """Create a layer's parts as attributes of `module`, initialised from `seed`.

    It returns the tensors to save, by name, in the order of a .weights file.
    """
    with _on_cpu(seed):
        parts = layer.parts()
    if not isinstance(parts, Mapping):
        raise _fault(layer, "parts must return a dict of modules and parameters, by name.")
    for name, part in parts.items():
        if name == "layer" or hasattr(module, name) or not str(name).isidentifier():
            raise _fault(layer, f"parts cannot use the name {name!r}. Choose another.")
        if _hides_parameters(part) and not isinstance(part, nn.Module | nn.Parameter):
            raise _fault(layer, f"parts must hold {name} in an nn.ModuleList or nn.ParameterList.")
        if isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter):
            module.register_buffer(name, part, getattr(part, "persistent", True))
        else:
            setattr(module, name, part)
    for name, value in vars(layer).items():
        if _hides_parameters(value):
            raise _fault(layer, f"{name} would be neither trained nor saved. Return it from parts.")
    _turn_frozen_into_buffers(module)
    tensors = _tensors_to_save(module.float(), list(parts))
    for name, values in tensors.items():
        if problem := _problem_with(values):
            raise _fault(layer, f"parts: {name} {problem}.")
    return tensors


def initial_values(layer: Layer, seed: int) -> dict[str, np.ndarray]:
    """A layer's tensors as its modules initialise them, by name."""
    tensors = add_parts(layer, nn.Module(), seed)
    return {name: x.detach().float().contiguous().numpy().copy() for name, x in tensors.items()}


def checked_forward(layer: Layer, block: Any, inputs: Sequence[Tensor]) -> Tensor:
    """Run a layer, and refuse an output whose shape is not the one that it declared."""
    # Copies in the plain layout, so that the layer may use `view` and work in place.
    output = layer.forward(block, *(x.clone(memory_format=torch.contiguous_format) for x in inputs))
    if not isinstance(output, torch.Tensor):
        raise _fault(layer, f"forward must return one tensor, not {type(output).__name__}.")
    if layer.is_map and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        sources = [type(layer.shape)(*x.shape[1:]) for x in inputs]
        declared = (len(inputs[0]), *layer.output_shape(*sources))
        if output.shape != declared:
            raise _fault(
                layer,
                f"forward returned a tensor of shape {tuple(output.shape)}, but its output_shape "
                f"means {declared}, as images, channels, height and width.",
            )
    return output


def counted_flops(layer: Layer) -> int:
    """The FLOPs of a layer's convolutions and matrix products, from a trial run on one image."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    block = nn.Module()
    add_parts(layer, block)
    counter = FlopCounterMode(display=False)
    # The counter cannot see into fused attention, which torch uses where it needs no gradients.
    with _on_cpu(seed=0), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        inputs = [torch.rand(1, *shape, dtype=torch.float32) for shape in layer.inputs]
        with counter:
            checked_forward(layer, block.eval(), inputs)
    return counter.get_total_flops()


@contextmanager
def _on_cpu(seed: int) -> Iterator[None]:
    """A context that makes ordinary CPU tensors from `seed`, whatever the caller has set."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        yield


def _hides_parameters(value: object) -> bool:
    """Whether a value, or an item of a plain list, tuple or dict, has parameters that learn."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_hides_parameters, value))
    if isinstance(value, nn.Module):
        return any(map(_hides_parameters, value.parameters()))
    return isinstance(value, nn.Parameter) and value.requires_grad


def _turn_frozen_into_buffers(module: nn.Module) -> None:
    """Keep parameters with `requires_grad=False` fixed: training sets that flag by layer."""
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(owner, name)
                owner.register_buffer(name, parameter.detach())


def _tensors_to_save(module: nn.Module, order: list[str]) -> dict[str, Tensor]:
    """A module's state dict in the `order` of its parts, with each shared tensor once."""
    state = module.state_dict(keep_vars=True)
    for path, owner in module.named_modules(remove_duplicate=False):
        if getattr(owner, "momentum", None) is not None:  # Then batch norm never reads its count.
            state.pop(f"{path}.num_batches_tracked", None)
    first_names: dict[int, str] = {}
    for name, values in state.items():
        first_names.setdefault(id(values), name)
    names = sorted(first_names.values(), key=lambda name: order.index(name.partition(".")[0]))
    return {name: state[name] for name in names}


def _problem_with(values: object) -> str | None:
    """Why an entry of a state dict cannot be saved, if it cannot."""
    if not isinstance(values, torch.Tensor) or values.is_complex():
        return "is not a tensor of real numbers, and weights files hold only those"
    if nn.parameter.is_lazy(values):
        return "belongs to a lazy module. Give it its size, from self.inputs"
    if not values.is_cpu:
        return f"is on the device {values.device}. Make it on the CPU"
    if not values.isfinite().all():
        return "starts with NaN or infinity. If it is a constant, give it persistent=False"
    return None


def _fault(layer: Layer, message: str) -> Exception:
    return layer.error(f"in [{layer.kind}], {type(layer).__name__}.{message}")
