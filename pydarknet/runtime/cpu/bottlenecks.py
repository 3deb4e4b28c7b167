"""MobileNet's expand, depthwise and project, as one kernel."""

from typing import Any

from pydarknet.model.layers import Shape
from pydarknet.runtime.cpu.convolutions import (
    CACHE_BYTES,
    CpuConv,
    DepthwiseConv,
    KernelConv,
    PointwiseConv,
)
from pydarknet.runtime.cpu.kernels import ACTIVATION_CODES
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map, Stage
from pydarknet.runtime.rewrite import Sources, count_readers


class InvertedResidual(KernelConv):
    """Takes the place of the last of three convolutions, and uses the weights of all."""

    def __init__(
        self, expand: PointwiseConv, spatial: DepthwiseConv, project: PointwiseConv
    ) -> None:
        CpuConv.__init__(self, project.layer, project.dtype, project.kernels)
        self.bias = project.bias
        self.expand = expand
        self.spatial = spatial
        self.project = project

    def output_shape(self, source: Shape) -> Shape:
        return self.project.output_shape(
            self.spatial.output_shape(self.expand.output_shape(source))
        )

    def compute(self, x: Map, images: int, ending: Ending) -> None:
        wide = self.expand.layer.filters
        size = self.spatial.layer.size
        slot = self.spatial.slot(x._replace(channels=max(wide, x.channels)))
        sums = (x.width + self.kernels.BLOCK) * self.kernels.WIDEST
        self.kernels.inverted_residual(
            x=x,
            images=images,
            expand=_stage(self.expand),
            wide=wide,
            spatial=_stage(self.spatial),
            size=size,
            stride=self.spatial.stride[0],
            weights=self.project.weights,
            span=self.project.span,
            ending=ending,
            slot=slot,
            scratch=(size + 1) * slot + sums,
        )


def _stage(conv: Any) -> Stage:
    return Stage(conv.weights, conv.span, conv.bias, ACTIVATION_CODES[conv.layer.activation])


def fuse(blocks: list[Any], sources: Sources, results: list[int]) -> None:
    """Wherever nothing else reads the two wide maps."""
    readers = count_readers(sources, results)

    def only_feeder(index: int, kind: type) -> int | None:
        source = sources[index][0]
        is_private = source >= 0 and readers[source] == 1 and len(sources[source]) == 1
        return source if is_private and type(blocks[source]) is kind else None

    for last, project in enumerate(blocks):
        if type(project) is not PointwiseConv:
            continue
        middle = only_feeder(last, DepthwiseConv)
        first = None if middle is None else only_feeder(middle, PointwiseConv)
        if first is None or middle is None:
            continue
        stays_in_cache = blocks[first].weights.nbytes + project.weights.nbytes <= CACHE_BYTES
        if stays_in_cache and project.kernels.inverted_residual.compiles():
            blocks[last] = InvertedResidual(blocks[first], blocks[middle], project)
            sources[last][0] = sources[first][0]
            sources[first].clear()
            sources[middle].clear()
