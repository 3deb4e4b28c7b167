"""`train`: everything that is decided and checked before the first iteration."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from pydarknet.data.dataset import Dataset
from pydarknet.data.loader import Batches, workers_that_fit
from pydarknet.data.training_set import Scenes
from pydarknet.errors import DarknetError
from pydarknet.model.cfg import NET
from pydarknet.model.formats.pt import is_pt
from pydarknet.model.graph import Graph, SizeLike, format_size, parse_size
from pydarknet.model.levels import LevelsLike, parse_levels
from pydarknet.model.weights import numbered_names
from pydarknet.network import Network
from pydarknet.runtime.devices import Device, float_type
from pydarknet.training.checkpoints import Checkpoints
from pydarknet.training.distributed import ProcessGroup, joined
from pydarknet.training.loop import Loop
from pydarknet.training.loss import trainable_heads
from pydarknet.training.pretrained import read_pretrained
from pydarknet.training.preview import write_previews
from pydarknet.training.recipe import Overrides, effective_graph, subdivisions_that_fit
from pydarknet.training.schedule import Sizes
from pydarknet.training.step import TrainStep
from pydarknet.training.transfer import carry_over
from pydarknet.util import files, machine
from pydarknet.zoo.loading import load_graph, refuse_swapped

log = logging.getLogger(__name__)
_MOST_WORKERS = 32


@dataclass
class Trained:
    """What a finished run leaves."""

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
    levels: LevelsLike | None = None,
    backup: files.PathLike | None = None,
    resume: bool = False,
    clear: bool = False,
    preview: files.PathLike | None = None,
    device: Device = None,
    precision: str = "fp32",
    compile: bool = False,
    workers: int | None = None,
) -> Trained | None:
    """Train or fine-tune a detector.

    Args:
        data: A .data file, a data.yaml, a COCO .json or a folder.
        cfg: The network and its recipe. Its heads are adapted to the data's classes.
        weights: A whole model, a backbone, a .pt, a catalogue name, or a checkpoint to continue.
        origin: The cfg of `weights`, if it is another. The command calls it `--from`.
        iterations: The run's length. Burn-in and steps move with it.
        batch: Images per iteration. The learning rate scales with it.
        subdivisions: Mini-batches per batch.
        size: The network's input size.
        seed: Decides the whole run. The default is 0.
        levels: Black and white in images deeper than 8 bits, or "auto".
        backup: The folder for checkpoints. The default is the .data file's, or `backup`.
        resume: Continue from the last checkpoint, with that run's options.
        clear: Start at iteration 0, and move an earlier run aside.
        preview: Only write augmented samples to this folder, and return None.
        device: cpu, mps, cuda or cuda:N. The default is the fastest that is present.
        precision: fp32, bf16 or fp16.
        compile: Put the network and the loss through `torch.compile`.
        workers: Processes that load images.
    """
    if resume and clear:
        raise DarknetError("--resume continues a run and --clear starts anew. Choose one.")
    refuse_swapped(cfg, weights)
    given = load_graph(cfg, training=True)
    trainable_heads(given)
    if weights is None and is_pt(cfg):
        weights = cfg
    dataset = Dataset(data, given.classes)
    names = dataset.names or numbered_names(dataset.classes or given.classes)
    asked = Overrides(
        iterations=iterations,
        batch=batch,
        subdivisions=subdivisions,
        size=None if size is None else parse_size(size),
        seed=seed,
        levels=None if levels is None else parse_levels(levels),
    )
    if preview:
        graph = effective_graph(given, len(names), asked)
        dataset.levels = graph.net.levels
        batches = Batches(Scenes(dataset.samples("train"), graph), seed or 0)
        write_previews(batches, names, Path(preview))
        return None

    checkpoints = Checkpoints(Path(backup) if backup else dataset.output_folder("backup"), cfg)
    with (
        joined(device) as group,
        checkpoints.open(given, weights, resume=resume, clear=clear, leads=group.leads),
    ):
        state = checkpoints.state
        state.overrides = asked.over(state.overrides)
        seed = state.overrides.seed or 0
        graph = effective_graph(given, len(names), state.overrides)
        fitting = subdivisions_that_fit(graph, group, float_type(precision, group.device))
        fitting = group.most(fitting)
        if fitting != graph.net.subdivisions:
            state.overrides = replace(state.overrides, subdivisions=fitting)
            graph = graph.edited({NET: {"subdivisions": fitting}})

        if checkpoints.continued:
            start = checkpoints.continued_weights(graph, names, resume)
        else:
            source = read_pretrained(weights, given, graph, origin) if weights else None
            start = carry_over(source, graph, names, seed)
        step = TrainStep(Network(start), group, precision, compile, seed)
        if state.step:
            step.restore(state.step)
        loop = _make_loop(step, dataset, checkpoints, workers, seed)

        group.barrier()  # Nothing is written until every process has read its part.
        if group.leads:
            checkpoints.begin(graph, names)
        _announce(loop)
        with closing(step):
            loop.run()
    folder = checkpoints.backup
    return Trained(step.network.copy().eval(), folder.cfg, folder.path("final"), state.best)


def _make_loop(
    step: TrainStep, dataset: Dataset, checkpoints: Checkpoints, workers: int | None, seed: int
) -> Loop:
    graph = step.network.graph
    group = step.group
    dataset.levels = graph.net.levels
    with group.leader_first():
        samples = dataset.samples("train")
        validation = (
            dataset.samples("valid", may_be_empty=True) if "valid" in dataset.splits else []
        )
    if not any(len(sample.labels) for sample in samples):
        raise DarknetError(f"{dataset.origin} has no boxes to learn from.")
    if workers is None:
        workers = _usual_workers(graph, group, images=len(step.slots[0]))
    cache_bytes = machine.free_memory() // 4 // group.local_size
    scenes = Scenes(samples, graph, cache_bytes, shared=workers > 0)

    def period(key: str, default: int) -> int:
        stated = dataset.settings.count(key) if dataset.settings else None
        return stated or default

    return Loop(
        step=step,
        batches=Batches(scenes, seed),
        validation=validation,
        checkpoints=checkpoints,
        workers=workers,
        keep_every=period("saveweights", 1000 if graph.net.max_batches < 10_000 else 10_000),
        save_every=period("savelast", 100),
    )


def _usual_workers(graph: Graph, group: ProcessGroup, images: int) -> int:
    """On a CPU, workers take their cores from the network. A GPU's process mostly waits."""
    cores = machine.cores() // group.local_size
    wanted = cores // 8 if group.device.type == "cpu" else max(cores, 1)
    width, height = Sizes(graph, seed=0).largest
    batch_bytes = images * width * height * graph.image.channels
    return workers_that_fit(min(wanted, _MOST_WORKERS), batch_bytes * group.local_size)


def _announce(loop: Loop) -> None:
    net = loop.net
    log.info(
        f"Training on {len(loop.batches.scenes.samples):,} images at "
        f"{format_size(loop.network.graph.size)} for {net.max_batches:,} iterations of {net.batch} "
        f"in {net.subdivisions} subdivisions, at a rate of {net.learning_rate:g}, on "
        f"{loop.group.device}."
    )
