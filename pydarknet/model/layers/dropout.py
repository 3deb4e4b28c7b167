"""Layers that pass their input through at inference."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydarknet.model import keys
from pydarknet.model.layers.base import Layer
from pydarknet.model.layers.deferred import F, torch

if TYPE_CHECKING:
    from torch import Tensor


class Empty(Layer, names="empty silence"):
    pass


class Dropout(Layer, names="dropout"):
    probability = keys.number(0.2, most=1)
    dropblock = keys.flag()
    dropblock_size_abs = keys.number(0.0)
    dropblock_size_rel = keys.number(0.0)

    def parts(self) -> dict[str, Any]:
        return {"progress": 1.0}  # The share of training done, which ramps DropBlock up.

    def forward(self, block: Any, x: Tensor) -> Tensor:
        if not block.training:
            return x
        if self.dropblock:
            return self._drop_blocks(x, ramp=min(1.0, block.progress / 0.85))
        return F.dropout(x, self.probability)

    def _drop_blocks(self, x: Tensor, ramp: float) -> Tensor:
        """Zero at most one block per channel, and rescale each image by what it keeps."""
        sides = [self._block_side(extent, ramp) for extent in x.shape[2:]]
        seed_chance = self.probability * ramp / max(sides) ** 2
        chance = 1 - (1 - seed_chance) ** (x.shape[2] * x.shape[3])
        draws = torch.rand(3, *x.shape[:2], 1, device=x.device)
        spans = []
        for draw, side, extent in zip(draws[1:], sides, x.shape[2:], strict=True):
            offset = torch.arange(extent, device=x.device) - (draw * (extent - side + 1)).floor()
            spans.append((offset >= 0) & (offset < side))
        kept = ~((spans[0] & (draws[0] < chance))[..., None] & spans[1][..., None, :])
        fraction = kept.float().mean((1, 2, 3), keepdim=True).clamp(min=1e-6)
        return x * (kept / fraction).to(x.dtype)

    def _block_side(self, extent: int, ramp: float) -> int:
        size = self.dropblock_size_rel * extent or self.dropblock_size_abs or 7
        return min(max(int(ramp * size), 1), extent)

    def describe(self) -> str:
        return f"{self.probability:g}" + " in blocks" * self.dropblock
