"""Arguments and options that several commands share."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from pydarknet.model.levels import parse_levels
from pydarknet.util import machine

Decorator = Callable[[Any], Any]
FRACTION = click.FloatRange(0, 1)
COUNT = click.IntRange(1, 2**31 - 1)


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator, in this order."""

    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def whole_numbers(text: str) -> list[int]:
    """Parse an option's comma-separated integers, such as 3,3,4."""
    if not re.fullmatch(r"-?\d+(, ?\d+)*", text):
        raise ValueError("expected whole numbers with commas between")
    return [int(item) for item in text.split(",")]


def class_list(text: str) -> list[str]:
    """Parse an option's comma-separated classes, such as person,dog."""
    return [name.strip() for name in text.split(",")] if text else []


def thresh(text: str) -> float | str:
    """Check a `--thresh` that is one score. One that names classes is left to the detector."""
    return text if "=" in text else FRACTION(text)


def split_model(arguments: Sequence[str], rest: str = "") -> tuple[str, str | None, list[str]]:
    """Split a command's arguments into the model, its weights if any, and the remaining ones.

    `rest` names the arguments that must follow the model, such as "OUT".
    """
    from pydarknet.zoo.loading import is_whole_model, require_file

    first, *others = arguments
    is_whole = is_whole_model(first)
    if not is_whole:
        require_file(first)
    weights = None
    if others:
        # A .pt or a stock name can stand for just its cfg, unless a .weights file is what follows.
        could_be_rest = bool(rest) and len(others) == 1
        if not is_whole or (others[0].lower().endswith(".weights") and not could_be_rest):
            weights = others.pop(0)
    if bool(others) != bool(rest) or (rest == "OUT" and len(others) > 1):
        wanted = f"MODEL {rest}".strip()
        raise click.UsageError(
            f"Expected {wanted}, where MODEL is CFG WEIGHTS, a .pt or .onnx file, a "
            "run's backup folder or a catalogue name."
        )
    return first, weights, others


def _limit_cores(context: click.Context, _option: click.Parameter, count: int | None) -> None:
    if count is not None:
        context.find_root().with_resource(_held_to(count))


@contextmanager
def _held_to(count: int) -> Iterator[None]:
    """Hold the whole process to `count` cores: our own threads, torch's and OpenCV's."""
    import cv2
    import torch

    earlier = torch.get_num_threads(), cv2.getNumThreads()
    with machine.limited_to(count):
        torch.set_num_threads(machine.cores())
        cv2.setNumThreads(machine.cores())
        try:
            yield
        finally:
            torch.set_num_threads(earlier[0])
            cv2.setNumThreads(earlier[1])


names = click.option("--names", metavar="FILE", help="Class names, one per line.")
size = click.option("--size", metavar="WxH", help="The network's input size. [default: the cfg's]")
device = click.option("--device", help="cpu, mps, cuda or cuda:N. [default: the fastest present]")
levels = click.option(
    "--levels",
    type=parse_levels,
    metavar="LOW,HIGH|auto",
    help="The black and white levels of images deeper than 8 bits.",
)
compile_ = click.option("--compile", is_flag=True, help="Start slower, then run faster.")
calibration = click.option("--calibration", metavar="SOURCE", help="Typical images, for int8.")
letterbox = click.option(
    "--letterbox/--stretch",
    default=None,
    help="Keep the aspect ratio, or not. [default: the cfg's]",
)
precision = click.option(
    "--precision", type=click.Choice(["fp32", "bf16", "fp16", "int8"]), default="fp32"
)
threads = click.option(
    "--threads",
    type=COUNT,
    metavar="N",
    callback=_limit_cores,
    expose_value=False,
    help="Use at most so many cores. [default: all]",
)
running = together(names, size, levels, device, precision, calibration, compile_, threads)
_nms = click.option("--nms", type=FRACTION, help="IoU threshold of NMS. [default: 0.45]")
limits = together(
    click.option("--thresh", type=FRACTION, help="Score threshold. [default: 0.25]"), _nms
)
detecting = together(
    click.option(
        "--thresh",
        type=thresh,
        metavar="X[,CLASS=X]",
        help="Score threshold, with any classes' own, as in 0.3,dog=0.5. [default: 0.25]",
    ),
    _nms,
    letterbox,
    running,
)
tiling = together(
    click.option("--tile", is_flag=True, help="Also search overlapping tiles, for large scenes."),
    click.option("--tile-size", metavar="WxH", help="In the image's pixels. [default: --size]"),
)
