"""The `train` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli import options
from pydarknet.cli.console import is_leader, table
from pydarknet.errors import quote

if TYPE_CHECKING:
    from pydarknet.training.pruning import PruningReport


@click.command()
@click.argument("data")
@click.argument("cfg")
@click.argument("weights", required=False)
@click.option("--from", "origin", metavar="CFG", help="The cfg of WEIGHTS, if it is another.")
@click.option(
    "--recipe",
    type=click.Choice(["darknet", "fast"]),
    help="The cfg's own, or ours for fine-tuning. [default: darknet]",
)
@click.option("--iterations", type=options.COUNT, help="Rescales burn-in and steps.")
@click.option("--epochs", type=float, help="The length, in passes over the images.")
@click.option("--batch", type=options.COUNT, help="Rescales the learning rate.")
@click.option("--subdivisions", type=options.COUNT, help="Mini-batches per batch.")
@click.option("--lr", type=float, help="The learning rate, whatever the batch.")
@click.option("--freeze", type=int, metavar="N", help="Keep the first N layers as they are.")
@click.option("--patience", type=int, metavar="N", help="Stop after N measurements without gain.")
@click.option("--prune", type=float, metavar="SHARE", help="First prune to this share of FLOPs.")
@click.option("--add-classes", is_flag=True, help="Keep all that WEIGHTS know, and add DATA's.")
@options.size
@options.levels
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--backup", metavar="DIR", help="For checkpoints. [default: DATA's, or backup]")
@click.option("--resume", is_flag=True, help="Continue from the last checkpoint.")
@click.option("--clear", is_flag=True, help="Start at iteration 0, and move an earlier run aside.")
@click.option("--preview", metavar="DIR", help="Write augmented samples, and do not train.")
@click.option("--tensorboard", metavar="DIR", help="Write TensorBoard's event files.")
@options.device
@click.option(
    "--precision",
    type=click.Choice(["fp32", "bf16", "fp16"]),
    help="[default: fp32, or the device's fastest with --recipe fast]",
)
@options.compile_
@options.threads
@click.option("--workers", type=click.IntRange(0, 256), help="Processes that load images.")
def train(**arguments: Any) -> None:
    """Train or fine-tune. WEIGHTS is a whole model, a backbone, a .pt or a catalogue name."""
    from pydarknet.training.history import describe
    from pydarknet.training.train import train as run

    trained = run(**arguments)
    if trained is None or not is_leader():
        return
    if trained.pruning:
        _print_pruning(trained.pruning)
    if trained.best_weights:
        click.echo(f"{trained.best_weights} has {describe(trained.best_scores)}.")
    if trained.learnt_nothing:
        return
    command = "detect" if trained.network.graph.heads else "classify"
    weights = trained.best_weights or trained.weights
    click.echo(f"To use it: pydarknet {command} {quote(trained.cfg)} {quote(weights)} IMAGE")


def _print_pruning(report: PruningReport) -> None:
    from pydarknet.training.history import SCORES

    before, after = report
    costs = {
        "BFLOPs": (before.flops / 1e9, after.flops / 1e9),
        "MB": (before.bytes / 1e6, after.bytes / 1e6),
        "ms per image": (before.milliseconds, after.milliseconds),
    }
    rows = [
        [name, f"{old:.2f}", f"{new:.2f}", f"{old / new:.2f} times less"]
        for name, (old, new) in costs.items()
    ]
    for key, old in before.scores.items():
        new = after.scores[key]
        rows.append([SCORES[key], f"{old:.2%}", f"{new:.2%}", f"{100 * (new - old):+.1f} points"])
    table(["<", "before", "after", "change"], rows)
