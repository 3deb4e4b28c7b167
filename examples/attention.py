"""Add self-attention and a loss term to the bundled model, compare with the baseline, and export.

python examples/attention.py [ITERATIONS]
pydarknet --import examples/attention.py detect attention/modified examples/shapes.jpg
"""

import sys
from pathlib import Path

import torch
from torch import nn

import pydarknet
from pydarknet.model import keys
from pydarknet.zoo.new import new_cfg


class SelfAttention(pydarknet.Layer, names="self_attention"):
    """Lets each cell of a map attend to every other, and adds the result to the map."""

    heads = keys.integer(4, least=1)

    def parts(self):
        channels = self.shape.channels
        return {
            "norm": nn.LayerNorm(channels),
            "attention": nn.MultiheadAttention(channels, self.heads, batch_first=True),
            "gain": nn.Parameter(torch.zeros(channels)),  # So it starts as the pretrained model.
        }

    def forward(self, block, x):
        cells = block.norm(x.flatten(2).transpose(1, 2))
        context, _ = block.attention(cells, cells, cells, need_weights=False)
        return x + (block.gain * context).transpose(1, 2).reshape(x.shape)


def small_logits(heads, truth):
    """A loss term that discourages overconfidence."""
    return 0.01 * sum(head.square().mean() for head in heads)


def main(iterations):
    from train_shapes import write_data_set

    folder = Path("attention")
    pretrained = Path(__file__).with_name("shapes.pt")
    data = write_data_set(folder / "data", train=64, valid=16, seed=1)

    sections = folder / "sections.cfg"
    sections.write_text("[self_attention]\nheads=2\n")
    cfg = folder / "attention.cfg"
    cfg.write_text(new_cfg(pretrained, insert=[(4, sections)]))

    baseline = folder / "baseline"
    modified = folder / "modified"
    options = {"recipe": "fast", "iterations": iterations, "batch": 8, "clear": True}
    pydarknet.train(data, pretrained, backup=baseline, **options)
    pydarknet.train(data, cfg, pretrained, backup=modified, extra_loss=small_logits, **options)

    for row in pydarknet.compare(data, [baseline, modified]):
        print(f"{row.model}: mAP50 {row.report.map:.1%}, {row.bflops:.3f} BFLOPs")
    pydarknet.convert(modified, folder / "attention.onnx")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
