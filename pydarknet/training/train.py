"""`train`: everything that is decided and checked before the first iteration."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from pydarknet.data.datafile import DataFile
from pydarknet.data.dataset import Dataset
from pydarknet.data.loader import Batches
from pydarknet.errors import DarknetError
from pydarknet.evaluation.evaluate import Validation
from pydarknet.inference.detections import Detections
from pydarknet.media import drawing
from pydarknet.model.graph import Graph, SizeLike, parse_size
from pydarknet.model.weights import Weights, WeightsFile, is_pt
from pydarknet.network import Network
from pydarknet.runtime.devices import Device, float_type
from pydarknet.training.backup import Backup, full_state
from pydarknet.training.carry import carry_over
from pydarknet.training.distributed import ProcessGroup, joined
from pydarknet.training.loop import Loop
from pydarknet.training.loss import trainable_heads
from pydarknet.training.pretrained import read_pretrained
from pydarknet.training.recipe import Overrides, effective_graph, free_memory, subdivisions_that_fit
from pydarknet.training.schedule import Sizes
from pydarknet.training.step import Diverged, TrainStep
from pydarknet.util import files
from pydarknet.zoo.loading import load_graph, numbered_names, refuse_swapped, require_file

log = logging.getLogger(__name__)
_PREVIEWS = 16


@dataclass
class Trained:
    network: Network
    cfg: Path
    """The cfg as it was trained. The class names are beside it."""
    weights: Path
    """The final weights."""
    best_map: float | None


def train(
    data: files.PathLike,
    cfg: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    origin: files.PathLike | None = None,
    iterations: int | None = None,
    batch: int | None = None,
    subdivisions: int | None = None,
    size: SizeLike | None = None,
    seed: int | None = None,
    backup: files.PathLike | None = None,
    resume: bool = False,
    clear: bool = False,
    preview: files.PathLike | None = None,
    device: Device = None,
    precision: str = "fp32",
    compile: bool = False,
    workers: int | None = None,
) -> Trained | None:
    """Train or fine-tune. The options are those of `pydarknet train`, where `origin` is `--from`.

    With `preview`, it only writes augmented samples to that folder, and returns None.
    """
    if resume and clear:
        raise DarknetError("--resume continues a run and --clear starts anew. Choose one.")
    refuse_swapped(cfg, weights)
    data_file, given = DataFile(data), load_graph(cfg, training=True)
    trainable_heads(given)
    names = data_file.names() or numbered_names(data_file.classes() or given.classes)
    folder = Backup(backup or data_file.text("backup", "backup"), cfg)
    weights = cfg if weights is None and is_pt(cfg) else weights
    checkpoint = None if clear or preview else _checkpoint(folder, weights, resume)
    saved = full_state(checkpoint) if checkpoint else None
    state = saved.training if saved else None
    overrides = Overrides(iterations, batch, subdivisions, size and parse_size(size), seed)  # type: ignore[arg-type]
    overrides = overrides.over(state["overrides"] if state else {})
    graph, seed = effective_graph(given, len(names), overrides), overrides.seed or 0
    if preview:
        samples = Dataset.read(data_file.file("train"), len(names)).samples
        _write_previews(Batches(samples, graph, seed), names, Path(preview))
        return None

    with joined(device) as group:
        is_own = checkpoint and checkpoint.parent.resolve() == folder.folder.resolve()
        if not (is_own or clear or resume):
            folder.refuse_earlier_run()
        graph = _fitted_to_memory(graph, overrides, group, precision)
        torch.manual_seed(seed)
        if checkpoint:
            model = _continued(
                saved or WeightsFile(checkpoint).read(graph), checkpoint, graph, names
            )
        else:
            source = read_pretrained(weights, given, graph, origin) if weights else None
            model = carry_over(source, graph, names)
        stepper = TrainStep(Network(model), group, precision, compile, seed)
        loop = _make_loop(stepper, data_file, folder, overrides, workers)
        if checkpoint:
            _rejoin(loop, checkpoint, state, resume)
        group.mean(torch.zeros(()))  # Nothing is written until every process has read its part.
        if group.leads:
            if not is_own:
                folder.move_aside()
            folder.describe(graph, names)
        _run(loop)
    return Trained(loop.network.copy().eval(), folder.cfg, folder.path("final"), loop.best)


def _checkpoint(folder: Backup, weights: files.PathLike | None, resume: bool) -> Path | None:
    if weights and folder.is_checkpoint(weights):
        require_file(weights)
        return Path(weights)
    if resume and not folder.latest():
        log.warning(f"There is no {folder.path('last')} to resume from, so the run starts anew.")
    return folder.latest() if resume else None


def _fitted_to_memory(
    graph: Graph, overrides: Overrides, group: ProcessGroup, precision: str
) -> Graph:
    fitting = group.agree(
        subdivisions_that_fit(graph, group.device, float_type(precision, group.device))
    )
    if fitting == graph.net.subdivisions:
        return graph
    overrides.subdivisions = fitting  # type: ignore[assignment]
    return Graph(graph.cfg.edited({-1: {"subdivisions": fitting}}))


def _continued(model: Weights, checkpoint: Path, graph: Graph, names: list[str]) -> Weights:
    if model.graph.stored() != graph.stored() or model.names not in (None, names):
        raise DarknetError(
            f"{checkpoint} is from a run with another network or other class names. "
            "To start a new run from its weights, give it with --clear."
        )
    return replace(model, graph=graph, names=names)


def _make_loop(
    stepper: TrainStep, data: DataFile, folder: Backup, overrides: Overrides, workers: int | None
) -> Loop:
    graph, group = stepper.network.graph, stepper.group
    dataset = Dataset.read(data.file("train"), graph.classes)
    if not len(dataset.labels):
        raise DarknetError(f"{dataset.origin} has no boxes to learn from.")
    validation = Validation(data, graph.classes) if "valid" in data else None
    if workers is None:  # On a CPU, workers take their cores from the network.
        cores = (os.cpu_count() or 1) // group.size
        workers = min(8, cores // 8 if group.device.type == "cpu" else cores - 1)
    cache = free_memory(torch.device("cpu")) // 10 // group.size // max(workers, 1)
    batches = Batches(dataset.samples, graph, stepper.seed, cache)
    keep_every = data.count("saveweights") or (1000 if graph.net.max_batches < 10_000 else 10_000)
    periods = keep_every, data.count("savelast") or 100
    return Loop(stepper, batches, validation, folder, overrides, max(workers, 0), *periods)


def _rejoin(loop: Loop, checkpoint: Path, state: dict | None, resume: bool) -> None:
    graph, best = loop.network.graph, loop.backup.path("best")
    loop.done = loop.network.seen // graph.net.batch
    if state:
        loop.restore(state)
    if loop.done >= graph.net.max_batches and not (resume and loop.backup.path("final").exists()):
        raise DarknetError(
            f"{checkpoint} has done {loop.done:,} of {graph.net.max_batches:,} iterations. Train "
            "longer with --iterations, or start a new run from its weights with --clear."
        )
    if loop.validation and best.exists() and checkpoint.parent.samefile(best.parent):
        loop.best = loop.accuracy(WeightsFile(best).read(graph))  # The data may have changed.
    lost = "" if state else " It holds only weights, so momentum starts again."
    log.info(f"Continuing from {checkpoint}, after iteration {loop.done:,}.{lost}")


def _run(loop: Loop) -> None:
    net, last = loop.net, loop.backup.path("last")
    log.info(
        f"Training on {len(loop.batches.samples):,} images at {net.width}x{net.height} "
        f"for {net.max_batches:,} iterations of {net.batch} in {net.subdivisions} subdivisions, "
        f"at a rate of {net.learning_rate:g}, on {loop.group.device}."
    )
    try:
        loop.run()
    except Diverged as error:
        kept = f" The last good checkpoint is {last}." if last.exists() else ""
        raise DarknetError(f"{error}{kept} Lower learning_rate, or raise burn_in.") from None
    except torch.OutOfMemoryError as error:
        raise DarknetError(
            f"{loop.group.device} ran out of memory. Train with --subdivisions "
            f"{2 * net.subdivisions}, a smaller --size, or --precision bf16."
        ) from error


def _write_previews(batches: Batches, names: list[str], folder: Path) -> None:
    sizes = Sizes(batches.graph, batches.seed)
    for number in range(_PREVIEWS):
        size = sizes.at(1 + 10 * number)
        pixels, boxes = batches.scene(1 + 10 * number, 0, size)
        found = Detections(boxes[:, :4], np.ones(len(boxes)), boxes[:, 4].astype(int), names, size)
        drawing.save(folder / f"preview_{number:02}.jpg", found.draw(pixels, scores=False))
    log.info(f"Wrote {_PREVIEWS} augmented samples to {folder}.")
