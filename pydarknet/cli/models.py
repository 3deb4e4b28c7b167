"""The `info`, `convert`, `new` and `download` commands, which work on model files."""

import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from pydarknet.cli import options
from pydarknet.cli.console import table
from pydarknet.export.onnx_options import OPSETS
from pydarknet.model.graph import format_size
from pydarknet.model.layers.activations import ACTIVATIONS
from pydarknet.model.layers.heads import BOX_LOSSES
from pydarknet.util import replacing, writing
from pydarknet.zoo.blocks import ATTENTION


@click.command()
@click.argument("cfg")
@click.argument("weights", required=False)
@options.size
@click.option("--plot", type=Path, metavar="FILE", help="Draw the network: .png, .svg or .pdf.")
def info(cfg: str, weights: str | None, size: str | None, plot: Path | None) -> None:
    """List the layers, parameters and BFLOPs of a cfg or .pt, and check that WEIGHTS fit."""
    from pydarknet.zoo.loading import load_graph, load_weights

    model = load_weights(cfg, weights, size=size, partial=True) if weights else None
    graph = model.graph if model else load_graph(cfg).resized(size)
    if plot:
        from pydarknet.media.diagram import plot_network

        plot_network(graph, plot)
    rows = []
    for layer in graph.layers:
        parameters = f"{layer.parameters:,}"
        bflops = f"{layer.flops() / 1e9:.3f}"
        rows.append([layer.index, layer.kind, layer.describe(), layer.shape, parameters, bflops])
    table(["", "<section", "<", "output", "parameters", "BFLOPs"], rows)
    heads = "1 head" if len(graph.heads) == 1 else f"{len(graph.heads)} heads"
    kind = f"detector with {heads}" if graph.heads else "classifier"
    click.echo(f"\nA {kind}, for {graph.classes:,} classes, at {format_size(graph.size)}.")
    click.echo(f"{graph.parameters:,} parameters, {graph.flops / 1e9:.3f} BFLOPs.")
    click.echo(f"Its weights take {20 + 4 * graph.parameters:,} bytes, with a 20-byte header.")
    if graph.needs_pydarknet:
        click.echo("It needs pydarknet: it has sections or keys that C Darknet lacks.")
    if graph.custom_sections:
        click.echo(f"It needs --import, for {graph.custom_sections}.")
    if model:
        fit = "fits"
        if not model.is_whole:
            fit = f"is a backbone of {model.layers_held} layers, for training"
        click.echo(f"{weights} {fit}. It has seen {model.seen:,} images.")


@click.command()
@click.argument("arguments", metavar="MODEL OUT", nargs=-1, required=True)
@click.option("--layers", type=options.COUNT, help="Cut a backbone of this many layers.")
@click.option("--dynamic-size", is_flag=True, help="Let the ONNX file take any image size.")
@click.option("--end-to-end", is_flag=True, help="Put the resize and NMS inside the ONNX file.")
@options.limits
@click.option("--precision", type=click.Choice(["fp32", "fp16", "int8"]), default="fp32")
@click.option(
    "--opset", type=int, default=OPSETS[-1], show_default=True, help=f"ONNX's, from {OPSETS[0]}."
)
@options.names
@options.size
@options.letterbox
@options.levels
@options.calibration
@click.option("--overwrite", is_flag=True, help="Replace a .weights or .pt file that differs.")
@options.threads
def convert(arguments: Sequence[str], **settings: Any) -> None:
    """Write a .pt, .weights or .onnx file, or a backbone named like yolov4.conv.137."""
    from pydarknet.export.convert import convert as run

    cfg, weights, (out,) = options.split_model(arguments, "OUT")
    run(cfg, weights, out, **settings)


def anchor_list(text: str) -> int | list[tuple[float, float]]:
    """Parse `--anchors`: either a count, or pairs of width and height."""
    numbers = [float(item) for item in text.replace(",", " ").split()]
    if not (numbers and all(0 < number < math.inf for number in numbers)):
        raise ValueError("expected positive numbers")
    if len(numbers) == 1 and numbers[0] in range(1001):
        return int(numbers[0])
    if len(numbers) % 2:
        raise ValueError("expected a count up to 1,000, or pairs of width and height")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _switch(name: str, description: str) -> options.Decorator:
    return click.option(f"--{name}/--no-{name}", default=None, help=description)


@click.command()
@click.argument("base")
@click.argument("out", type=Path, metavar="OUT.cfg")
@click.option("--classes", type=options.COUNT, help="Also sets filters, max_batches and steps.")
@options.size
@click.option("--channels", type=options.COUNT)
@options.levels
@click.option("--anchors", type=anchor_list, metavar="N|W,H,...", help="How many, or which.")
@click.option(
    "--masks", type=options.whole_numbers, metavar="3,3,4", help="Anchors per head, finest first."
)
@click.option("--data", metavar="DATA", help="Choose the classes, scales and anchors for it.")
@click.option("--box-loss", type=click.Choice(BOX_LOSSES))
@click.option(
    "--class-loss/--no-class-loss", default=True, help="Without it, one class scores by objectness."
)
@click.option(
    "--insert",
    type=(int, str),
    multiple=True,
    metavar="N FILE",
    help="Put FILE's sections after layer N, and renumber what refers across them.",
)
@click.option("--scales", type=int, help="How many heads. The fourth is at stride 4.")
@click.option(
    "--depths", type=options.whole_numbers, metavar="1,4,8,8,4", help="Residual units per stage."
)
@click.option("--attention", type=click.Choice(list(ATTENTION)))
@_switch("dense", "DenseNet blocks at strides 16 and 32.")
@_switch("dilated", "A block of dilated convolutions at stride 32.")
@_switch("spp", "Spatial pyramid pooling.")
@click.option("--neck", type=click.Choice(["fpn", "pan"]))
@_switch("csp", "Cross-stage partial backbone.")
@click.option("--activation", type=click.Choice(list(ACTIVATIONS)), metavar="NAME")
@_switch("cbn", "Cross mini-batch normalisation.")
@click.option("--overwrite", is_flag=True, help="Replace OUT.cfg if it exists.")
@options.threads
def new(base: str, out: Path, data: str | None, overwrite: bool, **settings: Any) -> None:
    """Write a cfg from BASE: any cfg file, or a stock name.

    The options from --depths on rebuild the network, and need yolov3, yolov3-spp, yolov3-tiny,
    yolov4 or yolov4-tiny as BASE.
    """
    from pydarknet.zoo.architecture import Architecture
    from pydarknet.zoo.new import new_cfg

    if out.suffix.lower() != ".cfg":
        raise click.UsageError(f"{out} must end in .cfg.")
    parts = {field.name: settings.pop(field.name) for field in fields(Architecture)}
    if data is None:
        text = new_cfg(base, Architecture(**parts), **settings)
    else:
        from pydarknet.data.design import designed_cfg

        text = designed_cfg(base, data, Architecture(**parts), **settings)
    writing.write_text(out, text, replacing.unless_overwrite(replacing.same_text(text), overwrite))
    click.echo(f"Wrote {out}", err=True)


@click.command()
@click.argument("name")
@click.option("--out", type=Path, default="weights", metavar="DIR", show_default=True)
def download(name: str, out: Path) -> None:
    """Fetch and verify yolov3, yolov3-tiny, yolov4, yolov4-tiny or yolov7-tiny."""
    from pydarknet.zoo import catalogue

    click.echo(catalogue.download(name, out))
