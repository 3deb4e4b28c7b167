"""What every section type defines: keys, output shape, stored tensors and computation."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from pydarknet.errors import DarknetError
from pydarknet.model import keys
from pydarknet.model.cfg import Section
from pydarknet.model.layers import custom
from pydarknet.model.layers.deferred import nn, np
from pydarknet.model.ties import KEPT, Channels, Ties

if TYPE_CHECKING:
    from torch import Tensor

Size = tuple[int, int]
"""Width and height."""

SECTIONS: dict[str, type[Layer]] = {}
UNSUPPORTED = {
    **dict.fromkeys(["rnn", "gru", "lstm", "crnn", "conv_lstm", "history"], "recurrent networks"),
    **dict.fromkeys(["detection", "local"], "YOLOv1 models"),
    "contrastive": "contrastive tracking models",
    "implicit": "implicit (YOLOR) layers",
    **dict.fromkeys(["crop", "lrn", "normalization"], "crop and local response layers"),
}


class SizeError(DarknetError):
    """A mismatch between feature map sizes, which another input size might fix."""


class Shape(NamedTuple):
    """The channels, height and width of one image's feature map."""

    channels: int
    height: int
    width: int

    @property
    def volume(self) -> int:
        """The number of values in the feature map."""
        return math.prod(self)

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels}"


class Stored(NamedTuple):
    """One array of a .weights file, named by its place in the layer's module."""

    name: str
    shape: tuple[int, ...]
    fill: float | None = None
    """The starting value. None marks a kernel, which starts as noise and is decayed.

    A tensor that follows from `parts` starts as its module made it, whatever this says.
    """
    flipped: bool = False
    """Whether the file holds it transposed."""

    @property
    def volume(self) -> int:
        """The number of values in the array."""
        return math.prod(self.shape)


class Parts(Protocol):
    """A layer's module, whose attributes are whatever the layer's `parts` made."""

    def __getattr__(self, name: str) -> Any: ...


class Layer(keys.Settings):
    """The base class of cfg section types. An instance is one section, placed in a network.

    To register a new type, subclass it with `names=`, as in `class Mine(Layer, names="mine")`.
    Declare its keys as class attributes, and override what differs from passing the input through:
    `connect`, `output_shape`, `parts` and `forward`. See [Extending](extending.md).

    Args:
        section: The parsed cfg section, with its keys and their line numbers.
        earlier: The layers before this one, in order.
        image: The shape of the network's input.
    """

    kind: ClassVar[str]
    """The section's name in a cfg, such as `convolutional`: the first of its `names`."""
    native: ClassVar[bool] = True
    """Whether C Darknet has this section. For your own it is False, unless you set it."""
    is_custom: ClassVar[bool] = False
    """Whether the section type is defined outside pydarknet."""
    is_map: ClassVar[bool] = True
    """Whether the output is an NCHW map, which other layers can read."""
    untrained = keys.names("clip")
    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ["dontload", "dontloadscales"], "layers that skip their weights"
    )

    learning_rate = keys.number(1.0)
    """A factor on the learning rate, for this layer."""
    stopbackward = keys.integer(0)
    """1 stops backpropagation at this layer. A larger number does so until that iteration."""
    onlyforward = keys.flag()
    """Whether the output is detached, so that no gradient flows back through this layer."""
    train_only_bn = keys.flag()
    """Whether this layer and all before it are frozen, but for their batch-norm statistics."""
    dont_update = keys.integer(0)
    """The iteration until which this layer's weights are not updated."""
    burnin_update = keys.integer(0)
    """For how many burn-in periods this layer's weights are not updated."""

    def __init_subclass__(cls, names: str = "") -> None:
        cls.is_custom = cls.__module__.partition(".")[0] != "pydarknet"
        if cls.is_custom and "native" not in vars(cls):
            cls.native = False
        if names:
            cls.kind = names.split()[0]
            SECTIONS.update(dict.fromkeys(names.split(), cls))

    def __init__(self, section: Section, earlier: Sequence[Layer], image: Shape) -> None:
        super().__init__(section)
        self.index = len(earlier)
        """The layer's number, counted from 0 as Darknet does."""
        self.sources = self.connect()
        """The numbers of the layers that it reads. -1 is the input image."""
        if self.is_custom:
            custom.check_signatures(self)
        self.inputs = [earlier[source].shape if source >= 0 else image for source in self.sources]
        """The output shape of each source."""
        if self.is_map and not all(earlier[i].is_map for i in self.sources if i >= 0):
            raise self.error(f"[{self.kind}] reads a layer whose output is not a map.")
        self.owner = self.find_owner(earlier)
        """The number of the layer whose weights it shares, or None."""
        self.shape: Shape = self._as_shape(self.output_shape(*self.inputs))
        """The shape of its output for one image."""
        if min(self.shape) < 1:
            raise self.misfit(f"[{self.kind}] leaves nothing of its {self.inputs[0]} input.")

    def _as_shape(self, sides: Sequence[int]) -> Shape:
        try:
            return Shape(*map(operator.index, sides))
        except TypeError:
            raise self.error(
                f"{type(self).__name__}.output_shape must return whole numbers of channels, "
                f"height and width, not {sides!r}."
            ) from None

    def connect(self) -> tuple[int, ...]:
        """The numbers of the layers to read, by default the previous one. -1 is the image."""
        return (self.index - 1,)

    def find_owner(self, earlier: Sequence[Layer]) -> int | None:
        """The number of the layer, among `earlier`, whose weights this one shares, or None."""
        return None

    def output_shape(self, source: Shape, /) -> Shape:
        """The output shape, given each source's shape. It raises if the keys do not fit them."""
        return source

    def stored(self) -> list[Stored]:
        """This layer's tensors, in the order of a .weights file. They follow from `parts`."""
        return self._stored_parts if self.follows_parts else []

    @property
    def follows_parts(self) -> bool:
        """Whether its tensors are found in its `parts`, as it does not override `stored`."""
        return self.is_custom and type(self).stored is Layer.stored

    @functools.cached_property
    def _stored_parts(self) -> list[Stored]:
        tensors = custom.add_parts(self, nn.Module())
        return [
            Stored(name, tuple(values.shape), fill=None if values.ndim > 1 else 1)
            for name, values in tensors.items()
        ]

    @property
    def parameters(self) -> int:
        """The number of values that this layer has in a .weights file."""
        return sum(stored.volume for stored in self.stored())

    def parts(self) -> Mapping[str, nn.Module | Tensor | None]:
        """Create the layer's PyTorch submodules, parameters and buffers, by attribute name."""
        return {}

    def forward(self, block: Parts, x: Tensor, /) -> Tensor:
        """Compute the layer's output from one tensor per source.

        `block` is the layer's module, which has its `parts` as attributes.
        """
        return x

    def tie_channels(self, ties: Ties, /, *inputs: Channels) -> Channels:
        """For pruning: record in `ties` which channels can only be removed together.

        `inputs` are each source's channel ids. It returns the output's channel ids.
        """
        if self.is_channelwise:
            ties.tie(*inputs)
            return inputs[0]
        ties.keep(*inputs)
        return [KEPT] * self.shape.channels

    @property
    def is_channelwise(self) -> bool:
        """Whether each channel of the output comes from that channel of each input alone."""
        return False

    @property
    def mixes_channels(self) -> bool:
        """Whether its FLOPs grow with both input and output channels, as a convolution's do."""
        return False

    def narrowed_keys(self, source: np.ndarray, output: np.ndarray) -> dict[str, object]:
        """For pruning: the cfg keys to change, such as `filters`, with their new values.

        `source` and `output` are masks of the input and output channels that are kept.
        """
        return {}

    def narrowed(self, values: np.ndarray, source: np.ndarray, output: np.ndarray) -> np.ndarray:
        """For pruning: slice `values`, one of the layer's tensors, to the channels that are kept.

        `source` and `output` mask the input and output channels. By default `output` slices the
        last axis of its length, if there is one.
        """
        axes = [axis for axis, length in enumerate(values.shape) if length == len(output)]
        return np.compress(output, values, axes[-1]) if axes else values

    def flops(self) -> int:
        """FLOPs per image, as Darknet counts them. For your own type, a trial run counts them."""
        return self._counted_flops if self.follows_parts else 0

    @functools.cached_property
    def _counted_flops(self) -> int:
        return custom.counted_flops(self)

    def describe(self) -> str:
        """A short summary of the layer's settings, for the table that `pydarknet info` prints."""
        return ""

    def needs_pydarknet(self) -> bool:
        """Whether C Darknet would fail on this layer, or read it differently."""
        return not self.native

    def resolve(self, key: str, references: Sequence[int], most: float = math.inf) -> list[int]:
        """Convert the layer `references` of `key` to absolute numbers, checking their range.

        Negative references are relative to this layer. There must be from 1 to `most` of them.
        """
        if not 0 < len(references) <= most:
            wanted = "one layer" if most == 1 else "one or more layers"
            raise self.error(f"[{self.kind}] needs {key}= with {wanted}.", key)
        layers = [self.index + number if number < 0 else number for number in references]
        for number, layer in zip(references, layers, strict=True):
            if not 0 <= layer < self.index:
                raise self.error(
                    f"{key}={number} is out of range: layer {self.index} can read only the "
                    f"{self.index} layers before it.",
                    key,
                )
        return layers

    def misfit(self, message: str, key: str = "") -> SizeError:
        """Like `error`, but make a SizeError: a mismatch that another input size might fix."""
        return SizeError(f"{self.section.where(key)}: {message}")
