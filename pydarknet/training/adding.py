"""`train --add-classes`: teaching a frozen detector new classes, in a branch with its own heads.

A head has one objectness per anchor, so it cannot learn a class without changing the others'
scores. Darknet wants every head to have every class, so each head gives those that are not its own
a constant, very low logit. Training never sees these rows: it runs the branch's heads alone.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pydarknet.data.formats.reader import Reader
from pydarknet.errors import DarknetError, first_few
from pydarknet.model.cfg import NET
from pydarknet.model.class_matching import is_same_class
from pydarknet.model.editing import with_advised_length, with_classes
from pydarknet.model.graph import Graph, format_size
from pydarknet.model.layers.heads import Head, Region, Yolo
from pydarknet.model.weights import Tensors, Weights, layer_of
from pydarknet.training.branch import with_branch, without_heads
from pydarknet.training.overrides import Overrides
from pydarknet.training.resuming import Resumed
from pydarknet.util import files
from pydarknet.zoo.loading import load_weights
from pydarknet.zoo.pretrained import read_pretrained

log = logging.getLogger(__name__)
NEVER = -40.0
"""The logit of a class that a head does not predict. Its exponential is still finite in float32."""


@dataclass(frozen=True)
class Addition:
    """A detector with added classes, and the mapping between it and the network that trains.

    That network has the same layers, but only the branch's heads, and only the added classes.
    """

    model: Weights
    known_layers: int
    """How many layers come before the branch."""
    known_classes: int

    @property
    def names(self) -> list[str]:
        """The names of the added classes."""
        return self.model.class_names[self.known_classes :]

    def applied_to(self, overrides: Overrides) -> Overrides:
        """A run's options, with all but the branch frozen, and what `resumed_addition` needs."""
        return replace(overrides, freeze=self.known_layers, known_classes=self.known_classes)

    def graph_to_train(self, given: Graph) -> Graph:
        """The graph that trains, with the `[net]` of the user's cfg and the advised length."""
        graph = without_heads(self.model.graph, self.known_layers, given.cfg.sections[0])
        return with_advised_length(with_classes(graph, len(self.names)))

    def part_of(self, model: Weights, graph: Graph) -> Weights:
        """The weights of `graph`, which trains, out of those of a whole model."""
        tensors = dict(model.tensors)
        for head in graph.heads:
            known = slice(head.box_fields + 1, head.box_fields + 1 + self.known_classes)
            for key in _keys_before(head):
                rows = np.delete(_by_anchor(tensors[key], head), known, axis=1)
                tensors[key] = np.concatenate(rows)
        return Weights(graph, tensors, self.names, model.seen)

    def whole_graph(self, graph: Graph) -> Graph:
        """The whole model's graph, with the `[net]` of the graph that trains."""
        net = {key: entry.value for key, entry in graph.net.section.entries.items()}
        return self.model.graph.edited({NET: net})

    def whole(self, part: Weights) -> Weights:
        """The whole model, with the weights that are being trained."""
        tensors = dict(part.tensors)
        for head in part.graph.heads:
            tensors |= _with_silent_classes(tensors, head, 0, self.known_classes)
        graph = self.whole_graph(part.graph)
        return replace(part, graph=graph, tensors=tensors, names=self.model.names)

    def warn_of_another_input(self, graph: Graph) -> None:
        """Warn if `graph` trains at another size, which the resulting cfg will have too."""
        if graph.size != self.model.graph.size:
            size = format_size(graph.size)
            log.warning(
                f"The result runs at {size}, not {format_size(self.model.graph.size)}. Its known "
                f"classes' detections are those that the weights give with --size {size}."
            )


def new_addition(
    reader: Reader, given: Graph, weights: files.PathLike | None, origin: files.PathLike | None
) -> Addition:
    """Read the detector in `weights`, and give it a branch for the data's classes that it lacks."""
    if not weights:
        raise DarknetError("--add-classes needs the WEIGHTS of a trained detector.")
    _check_heads(given)
    source = read_pretrained(weights, given, given, origin)
    source.require_whole(origin=weights)
    graph = with_classes(given, source.graph.classes)
    if graph.stored() != source.graph.stored() or graph.anchors != source.graph.anchors:
        raise DarknetError(
            f"--add-classes keeps the network of {weights} as it is, but {given.origin} has other "
            "layers or anchors. Give the weights' own cfg."
        )
    if source.names is None:
        log.warning(
            f"The classes of {weights} have no names, so they are called class_0 and so on. To "
            "keep their names, put them in a .names file beside it."
        )
    return added(replace(source, graph=graph), _new_names(reader, source.class_names))


def added(source: Weights, names: Sequence[str]) -> Addition:
    """Give a detector a branch for more classes, which starts as a copy of its last layers."""
    known = source.graph.classes
    branched, copies = with_branch(source.graph)
    graph = with_classes(branched, known + len(names))
    tensors = dict(source.tensors)
    for key, values in source.tensors.items():
        if layer_of(key) in copies:
            tensors[f"{copies[layer_of(key)]}.{key.partition('.')[2]}"] = values.copy()
    for head in branched.heads:
        tensors |= _with_silent_classes(tensors, head, known, len(names))
    for head in graph.heads[len(source.graph.heads) :]:
        _swap_classes(tensors, head, known)
    log.info(
        f"Adding {len(names):,} to the {known:,} known classes, in a branch of "
        f"{len(graph.layers) - len(source.graph.layers)} layers. The network will take "
        f"{graph.flops / source.graph.flops:.2f} times the arithmetic."
    )
    model = Weights(graph, tensors, [*source.class_names, *names])
    return Addition(model, len(source.graph.layers), known)


def resumed_addition(resumed: Resumed, reader: Reader) -> Addition:
    """The addition that a run was making, from its checkpoint."""
    stored = resumed.state.overrides
    if not (stored.known_classes and stored.freeze):
        raise DarknetError(
            f"{resumed.path} is of a run without --add-classes. To add classes to its weights in "
            "a new run, give them as WEIGHTS, with --clear."
        )
    model = resumed.saved or load_weights(resumed.run.cfg, resumed.path)
    addition = Addition(model, stored.freeze, stored.known_classes)
    if _new_names(reader, model.class_names[: stored.known_classes]) != addition.names:
        raise DarknetError(
            f"{resumed.path} is of a run that adds other classes than those of {reader.origin}. "
            "To add these too, give it as WEIGHTS, with --add-classes and --clear."
        )
    return addition


def _new_names(reader: Reader, known: Sequence[str]) -> list[str]:
    names = reader.names()
    if not names:
        raise DarknetError(f"--add-classes needs names for the classes of {reader.origin}.")
    repeated = [name for name in names if any(is_same_class(name, other) for other in known)]
    if repeated == names:
        raise DarknetError(
            f"The weights know every class of {reader.origin} already, so there is none to add. "
            "To fine-tune them, leave out --add-classes."
        )
    if repeated:
        log.warning(
            "The weights know these classes already. They stay as they are, and their labels are "
            "not used." + first_few(repeated)
        )
    return [name for name in names if name not in repeated]


def _check_heads(graph: Graph) -> None:
    """Refuse a network whose heads cannot take more classes without changing their detections."""
    if not graph.heads:
        raise DarknetError(f"--add-classes is for detectors, and {graph.origin} is a classifier.")
    for head in graph.heads:
        if isinstance(head, Yolo) and not head.class_loss:
            raise head.error("--add-classes cannot extend a head without classes.", "class_loss")
        last = graph.head_convolution(head)
        others = [layer for layer in graph.layers if layer is not head]
        is_shared = any({last.index, head.index} & {x.owner, *x.sources} for x in others)
        is_plain = last.index > 0 and last.groups == 1 and last.owner is None
        activation = "linear" if head.logistic else "logistic"
        if is_shared or not is_plain or last.normalized or last.activation != activation:
            raise last.error(
                f"--add-classes needs a {activation} convolution before each head, without batch "
                "norm, groups or shared weights, that only the head reads."
            )
    if isinstance(graph.heads[-1], Region):
        log.warning("The result will have several [region] heads, which OpenCV cannot read.")


def _with_silent_classes(tensors: Tensors, head: Head, place: int, count: int) -> Tensors:
    """A head's convolution with `count` classes that it never predicts, before class `place`."""
    places = [head.box_fields + 1 + place] * count
    return {
        key: np.concatenate(np.insert(_by_anchor(tensors[key], head), places, value, axis=1))
        for key, value in zip(_keys_before(head), (0, NEVER), strict=True)
    }


def _swap_classes(tensors: Tensors, head: Head, known: int) -> None:
    """Silence a copied head's `known` classes, and make the others equally likely."""
    kernel, bias = (_by_anchor(tensors[key], head) for key in _keys_before(head))
    first = head.box_fields + 1
    kernel[:, first:] = 0
    bias[:, first : first + known] = NEVER
    bias[:, first + known :] = -math.log(head.classes - known)


def _keys_before(head: Head) -> tuple[str, str]:
    """The keys of the kernel and the bias of a head's convolution."""
    return f"{head.index - 1}.conv.weight", f"{head.index - 1}.conv.bias"


def _by_anchor(values: np.ndarray, head: Head) -> np.ndarray:
    """A view of a head convolution's tensor, with an axis for the anchor and one for the field."""
    return values.reshape(len(head.slots), -1, *values.shape[1:])
