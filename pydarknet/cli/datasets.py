"""check and anchors."""

from pathlib import Path

import click

from pydarknet.cli import options
from pydarknet.cli.console import table
from pydarknet.errors import DarknetError
from pydarknet.util import files

_PERCENTILES = {"least": 0, "5%": 5, "median": 50, "95%": 95, "most": 100}


@click.command()
@click.argument("data")
@click.argument("cfg", required=False)
def check(data: str, cfg: str | None) -> None:
    """Report what is in a data set, and everything that is wrong with it."""
    import numpy as np

    from pydarknet.data.datafile import DataFile
    from pydarknet.data.survey import Survey
    from pydarknet.zoo.loading import load_graph

    survey = Survey.of(DataFile(data), load_graph(cfg, training=True) if cfg else None)
    splits, counts = survey.splits, [survey.counts(key) for key in survey.splits]
    rows = [[n, name, *(c[n] for c in counts)] for n, name in enumerate(survey.names)]
    totals = [
        ["", "all boxes", *map(sum, counts)],
        ["", "images", *(len(d.samples) for d in splits.values())],
    ]
    table(["", "<class", *splits], rows + totals)
    sizes = [s.labels[:, 3:] * s.size for dataset in splits.values() for s in dataset.samples]
    if sum(map(len, sizes)):
        spread = np.percentile(np.vstack(sizes), list(_PERCENTILES.values()), 0).T
        click.echo()
        table(
            ["<box, in pixels", *_PERCENTILES],
            [
                [side, *(f"{x:.0f}" for x in row)]
                for side, row in zip(["width", "height"], spread, strict=True)
            ],
        )
    click.echo()
    for kind, lines in {"Note": survey.notes, "Problem": survey.problems}.items():
        for line in dict.fromkeys(lines):
            click.echo(f"{kind}: {line}")
    if survey.problems:
        raise DarknetError(f"{data} needs mending. Problems: {len(set(survey.problems)):,}.")
    click.echo("No problems.")


@click.command()
@click.argument("data")
@click.argument("cfg", required=False)
@click.option("--count", type=options.COUNT, help="[default: the cfg's, or 9]")
@click.option("--size", metavar="WxH", help="[default: the cfg's, or 416]")
@click.option("--letterbox/--no-letterbox", default=None, help="[default: the cfg's]")
@click.option("--seeding", type=click.Choice(["k-means++", "plain"]), default="k-means++")
@click.option("--restarts", type=click.IntRange(1, 1000), default=10, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
@click.option("--stretch", type=click.Choice(["linear", "smooth"]), help="Spread the anchors out.")
@click.option("--plot", type=Path, metavar="FILE", help="Draw the boxes and anchors.")
@click.option("--write", is_flag=True, help="Put the anchors in CFG.")
def anchors(
    data: str,
    cfg: str | None,
    count: int | None,
    size: str | None,
    letterbox: bool | None,
    seeding: str,
    restarts: int,
    seed: int,
    stretch: str | None,
    plot: Path | None,
    write: bool,
) -> None:
    """Cluster the boxes of DATA's train list, and compare with CFG's anchors."""
    from pydarknet.data import anchors as fitting
    from pydarknet.data.datafile import DataFile
    from pydarknet.model.cfg import format_value
    from pydarknet.model.editing import with_anchors
    from pydarknet.model.graph import format_size, parse_size
    from pydarknet.zoo.loading import load_graph

    if write and not (cfg and Path(cfg).suffix == ".cfg"):
        raise click.UsageError("--write needs a .cfg file as CFG.")
    graph = load_graph(cfg).resized(size) if cfg else None
    if graph and not graph.heads:
        raise DarknetError(f"{cfg} is a classifier, and has no anchors.")
    sides = graph.size if graph else parse_size(size or 416)
    letterbox = bool(graph and graph.net.letter_box) if letterbox is None else letterbox
    extents = fitting.training_extents(DataFile(data), sides, letterbox)
    count = count or (sum(graph.anchors_per_head) if graph else 9)
    fitted = fitting.cluster(extents, count, seed, restarts, seeding == "k-means++")
    sets = {"fitted": fitting.stretch(fitted, stretch) if stretch else fitted}
    sets |= {"current": graph.anchors} if graph else {}
    click.echo(f"{len(extents):,} boxes at {format_size(sides)}\n")
    table(
        ["<", "mean IoU", "recall", "<anchors"],
        [
            [name, *(f"{x:.2%}" for x in fitting.quality(extents, each)), format_value(each)]
            for name, each in sets.items()
        ],
    )
    if plot:
        fitting.plot(extents, sets, plot)
    if write and cfg and graph:
        files.write_text(cfg, with_anchors(graph, sets["fitted"]).text)
        click.echo(f"Wrote the anchors to {cfg}", err=True)
