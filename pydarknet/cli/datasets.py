"""The `check`, `anchors` and `dataset` commands, which inspect and convert data sets."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli import options
from pydarknet.cli.console import table
from pydarknet.errors import DarknetError
from pydarknet.util import replacing, writing

if TYPE_CHECKING:
    from pydarknet.data.survey import Survey
    from pydarknet.model.levels import Levels

_PERCENTILES = {"least": 0, "5%": 5, "median": 50, "95%": 95, "most": 100}


@click.command()
@click.argument("data")
@click.argument("cfg", required=False)
@click.option("--json", metavar="FILE", help="The counts and the problems. - is standard output.")
@options.levels
@options.threads
def check(data: str, cfg: str | None, json: str | None, levels: Levels | None) -> None:
    """Report what is in a data set, and everything that is wrong with it."""
    from pydarknet.data.dataset import Dataset
    from pydarknet.data.formats import reader_for
    from pydarknet.data.survey import Survey
    from pydarknet.zoo.loading import load_graph

    graph = load_graph(cfg, training=True) if cfg else None
    reader = reader_for(data, classifier=not graph.heads if graph else None)
    replacing.check(json, replacing.JSON, inputs=[cfg, *reader.own_files()])
    classes = None
    if graph:
        classes = reader.classes() or graph.classes
        levels = levels or graph.net.levels
    survey = Survey(Dataset(reader, classes=classes, levels=levels, unlabelled=["test"]), graph)
    if json:
        writing.write_json(json, survey.as_json())
    if json != "-":
        _print(survey)
    if survey.problems:
        raise DarknetError(f"{data} needs mending. Problems: {len(survey.problems):,}.")


def _print(survey: Survey) -> None:
    import numpy as np

    click.echo(f"{survey.reading}\n")
    counts = [survey.counts(split) for split in survey.splits]
    rows = [[n, name, *(each[n] for each in counts)] for n, name in enumerate(survey.names)]
    if survey.has_boxes:
        rows.append(["", "all boxes", *map(sum, counts)])
    rows.append(["", "images", *map(len, survey.splits.values())])
    table(["", "<class", *survey.splits], rows)
    sizes = survey.box_sizes()
    if survey.has_boxes and len(sizes):
        widths, heights = np.percentile(sizes, list(_PERCENTILES.values()), 0).round().astype(int).T
        click.echo()
        table(["<box, in pixels", *_PERCENTILES], [["width", *widths], ["height", *heights]])
    click.echo()
    for note in survey.notes:
        click.echo(f"Note: {note}")
    for problem in survey.problems:
        click.echo(f"Problem: {problem}")
    if not survey.problems:
        click.echo("No problems.")


@click.command()
@click.argument("data")
@click.argument("cfg", required=False)
@click.option("--count", type=options.COUNT, help="[default: the cfg's, or 9]")
@click.option("--size", metavar="WxH", help="[default: the cfg's, or 416]")
@click.option("--letterbox/--no-letterbox", default=None, help="[default: the cfg's]")
@options.levels
@click.option("--seeding", type=click.Choice(["k-means++", "plain"]), default="k-means++")
@click.option("--restarts", type=click.IntRange(1, 1000), default=10, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
@click.option("--stretch", type=click.Choice(["linear", "smooth"]), help="Spread the anchors out.")
@click.option("--plot", type=Path, metavar="FILE", help="Draw the boxes and anchors.")
@click.option("--write", is_flag=True, help="Put the anchors in CFG.")
@options.threads
def anchors(
    data: str,
    cfg: str | None,
    count: int | None,
    size: str | None,
    letterbox: bool | None,
    levels: Levels | None,
    seeding: str,
    restarts: int,
    seed: int,
    stretch: str | None,
    plot: Path | None,
    write: bool,
) -> None:
    """Cluster the boxes of DATA's training images, and compare with CFG's anchors."""
    from pydarknet.data import anchors as fitting
    from pydarknet.data.formats import reader_for
    from pydarknet.data.samples import extents_of
    from pydarknet.model.cfg import format_value
    from pydarknet.model.editing import with_anchors
    from pydarknet.model.graph import format_size, parse_size
    from pydarknet.zoo.loading import load_graph

    if write and not (cfg and Path(cfg).suffix == ".cfg"):
        raise click.UsageError("--write needs a .cfg file as CFG.")
    graph = load_graph(cfg) if cfg else None
    sets = {}
    sides = parse_size(size or 416)
    if graph:
        if not graph.heads:
            raise DarknetError(f"{cfg} is a classifier, and has no anchors.")
        graph = graph.resized(size)
        sets["current"] = graph.anchors
        sides = graph.size
        count = count or sum(graph.anchors_per_head)
        levels = levels or graph.net.levels
        letterbox = graph.net.letter_box if letterbox is None else letterbox

    samples = fitting.training_samples(reader_for(data), levels, needs_sizes=bool(letterbox))
    extents = extents_of(samples, sides, bool(letterbox))
    fitted = fitting.cluster(extents, count or 9, seed, restarts, plus_plus=seeding == "k-means++")
    if stretch:
        fitted = fitting.stretch(fitted, stretch)
    compared = {"fitted": fitted, **sets}
    rows = []
    for name, each in compared.items():
        mean_iou, recall = fitting.quality(extents, each)
        rows.append([name, f"{mean_iou:.2%}", f"{recall:.2%}", format_value(each)])
    click.echo(f"{len(extents):,} boxes at {format_size(sides)}\n")
    table(["<", "mean IoU", "recall", "<anchors"], rows)
    if plot:
        fitting.plot(extents, compared, plot)
    if write and cfg and graph:
        writing.write_text(cfg, with_anchors(graph, fitted).cfg.text, replacing.ANYTHING)
        click.echo(
            f"Wrote the anchors to {cfg}. Pretrained weights often do better with those that they "
            "were trained with, so compare the two.",
            err=True,
        )


def _renamings(_context: click.Context, _option: object, texts: Sequence[str]) -> dict[str, str]:
    """Parse each `--rename OLD=NEW`. One may hold several, as in `a=b,c=d`."""
    renamings: dict[str, str] = {}
    for text in texts:
        pairs = text.split(",")
        for pair in pairs if all("=" in pair for pair in pairs) else [text]:
            old, _, new = (part.strip() for part in pair.rpartition("="))
            if not (old and new):
                raise click.BadParameter(f"expected OLD=NEW, not {pair}")
            if renamings.setdefault(old, new) != new:
                raise click.BadParameter(f"{old} cannot become both {renamings[old]} and {new}")
    return renamings


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.argument("out")
@click.option(
    "--format",
    type=click.Choice(["darknet", "yaml", "coco", "voc"]),
    default="darknet",
    show_default=True,
)
@click.option(
    "--classes",
    type=options.class_list,
    metavar="A,B",
    help="Keep only these, by their new names, and number them in this order.",
)
@click.option(
    "--rename",
    multiple=True,
    callback=_renamings,
    metavar="OLD=NEW",
    help="Rename a class, or merge it into another. It can be repeated.",
)
@options.levels
@options.threads
def dataset(data: Sequence[str], out: str, **settings: Any) -> None:
    """Merge data sets by class name, filter them and convert them, into the new folder OUT."""
    from pydarknet.data.writers.conversion import convert_dataset

    convert_dataset(data, out, **settings)
