"""`train`: everything that is decided and checked before the first iteration."""

import logging
import math
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pydarknet.data.dataset import Dataset
from pydarknet.data.loader import Batches, workers_that_fit
from pydarknet.data.samples import Sample
from pydarknet.data.training_set import Scenes
from pydarknet.errors import DarknetError
from pydarknet.model.formats.pt import is_pt
from pydarknet.model.graph import SizeLike, format_size, parse_size
from pydarknet.model.levels import LevelsLike, parse_levels
from pydarknet.model.weights import Weights, numbered_names
from pydarknet.network import Network
from pydarknet.runtime.devices import Device
from pydarknet.training.checkpoints import Checkpoints
from pydarknet.training.distributed import ProcessGroup, joined
from pydarknet.training.loop import Callback, Loop
from pydarknet.training.loss import Loss
from pydarknet.training.memory import Footprint
from pydarknet.training.monitor import tensorboard_writer
from pydarknet.training.overrides import Overrides
from pydarknet.training.planning import completed, fitted, recipe_for
from pydarknet.training.pretrained import read_pretrained
from pydarknet.training.preview import write_previews
from pydarknet.training.pruning import PruningReport, compare, pruned
from pydarknet.training.recipe import Recipe
from pydarknet.training.step import TrainStep
from pydarknet.training.transfer import carry_over
from pydarknet.util import files, machine
from pydarknet.zoo.loading import load_graph, refuse_swapped

log = logging.getLogger(__name__)
_MOST_WORKERS = 32


@dataclass
class Trained:
    """What a run leaves."""

    network: Network
    cfg: Path
    """The cfg as it was trained. The class names are beside it."""
    weights: Path
    """The final weights or, if the callback stopped the run, the last."""
    best_weights: Path | None
    """Those that did best on the validation images."""
    best_scores: dict[str, float]
    """Their `map`, `ap`, `precision` and `recall`, or their `top1` and `top5`."""
    pruning: PruningReport | None = None
    """With `prune`, the original model beside the best weights."""

    @property
    def best_map(self) -> float | None:
        """The mAP50 of the best weights."""
        return self.best_scores.get("map")


def train(
    data: files.PathLike,
    cfg: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    origin: files.PathLike | None = None,
    recipe: str | None = None,
    iterations: int | None = None,
    epochs: float | None = None,
    batch: int | None = None,
    subdivisions: int | None = None,
    lr: float | None = None,
    freeze: int | None = None,
    patience: int | None = None,
    prune: float | None = None,
    size: SizeLike | None = None,
    seed: int | None = None,
    levels: LevelsLike | None = None,
    backup: files.PathLike | None = None,
    resume: bool = False,
    clear: bool = False,
    preview: files.PathLike | None = None,
    tensorboard: files.PathLike | None = None,
    callback: Callback | None = None,
    device: Device = None,
    precision: str = "fp32",
    compile: bool = False,
    workers: int | None = None,
) -> Trained | None:
    """Train or fine-tune a detector or a classifier.

    Args:
        data: A .data file, a data.yaml, a COCO .json or a folder.
        cfg: The network and its recipe. Its heads are adapted to the data's classes.
        weights: A whole model, a backbone, a .pt, a catalogue name, or a checkpoint to continue.
        origin: The cfg of `weights`, if it is another. The command calls it `--from`.
        recipe: "darknet", which is the cfg's and the default, or "fast", which is ours.
        iterations: The run's length. Burn-in and steps move with it.
        epochs: The same, in passes over the training images.
        batch: Images per iteration. In Darknet's recipe, the learning rate scales with it.
        subdivisions: Mini-batches per batch.
        lr: The learning rate, whatever the batch.
        freeze: How many layers, from the first, stay as they are.
        patience: Stop after this many measurements without gain. 0 never stops.
        prune: Cut `weights` down to this share of their arithmetic first.
        size: The network's input size.
        seed: Decides the whole run. The default is 0.
        levels: Black and white in images deeper than 8 bits, or "auto".
        backup: The folder for checkpoints. The default is the .data file's, or `backup`.
        resume: Continue from the last checkpoint, with that run's options.
        clear: Start at iteration 0, and move an earlier run aside.
        preview: Only write augmented samples to this folder, and return None.
        tensorboard: A folder for TensorBoard's event files.
        callback: Called with a `Progress` after each iteration. A true result saves and stops.
        device: cpu, mps, cuda or cuda:N. The default is the fastest that is present.
        precision: fp32, bf16 or fp16.
        compile: Put the network and the loss through `torch.compile`.
        workers: Processes that load images.
    """
    if resume and clear:
        raise DarknetError("--resume continues a run and --clear starts anew. Choose one.")
    if epochs is not None and (iterations is not None or not 0 < epochs < math.inf):
        raise DarknetError("Give a number of --epochs above 0, or of --iterations, but not both.")
    if prune is not None and not (0 < prune < 1 and (weights or is_pt(cfg))):
        raise DarknetError("--prune takes a share between 0 and 1, and needs a trained model.")
    refuse_swapped(cfg, weights)
    given = load_graph(cfg, training=True)
    Loss(given)  # Refuses what cannot be trained, before the slow part.
    if weights is None and is_pt(cfg):
        weights = cfg
    dataset = Dataset(data, given.classes, classifier=not given.heads)
    names = dataset.names or numbered_names(dataset.classes or given.classes)
    asked = Overrides(
        iterations=iterations,
        batch=batch,
        subdivisions=subdivisions,
        size=None if size is None else parse_size(size),
        seed=seed,
        levels=None if levels is None else parse_levels(levels),
        recipe=recipe,
        lr=lr,
        freeze=freeze,
        patience=patience,
        tensorboard=None if tensorboard is None else os.fspath(tensorboard),
    )
    if preview:
        dataset.levels = asked.levels or given.net.levels
        samples = dataset.samples("train")
        overrides = completed(asked, given, samples, epochs, bool(weights))
        write_previews(
            samples, recipe_for(given, len(names), overrides, len(samples)), names, Path(preview)
        )
        return None

    folder = Path(backup) if backup else dataset.output_folder("backup")
    checkpoints = Checkpoints(folder, cfg, prune)
    with (
        joined(device) as group,
        checkpoints.open(given, weights, resume=resume, clear=clear, leads=group.leads),
    ):
        state = checkpoints.state
        overrides = asked.over(state.overrides)
        if overrides.tensorboard:
            tensorboard_writer()
        dataset.levels = overrides.levels or given.net.levels
        samples, validation = _samples(dataset, group)
        overrides = completed(overrides, given, samples, epochs, bool(weights))
        chosen = recipe_for(given, len(names), overrides, len(samples))
        chosen, footprint = fitted(chosen, group, precision)

        source = None
        if weights and (prune or not checkpoints.continued):
            source = read_pretrained(weights, given, chosen.graph, origin)
        original = None
        if source and prune:
            source.require_whole(origin=weights)
            original = carry_over(source, chosen.graph, names, overrides.seed or 0).weights
            narrow = checkpoints.continued and checkpoints.backup.trained_graph()
            if not narrow:
                source = pruned(original.copy(), prune, chosen, samples, group)
                narrow = source.graph
            chosen = recipe_for(narrow, len(names), overrides, len(samples))
            chosen, footprint = fitted(chosen, group, precision)
        state.overrides = chosen.overrides
        graph = chosen.graph

        if checkpoints.continued:
            network = Network(checkpoints.continued_weights(graph, names, resume))
        else:
            network = _new_network(source, chosen, names)
        step = TrainStep(network, group, precision, compile, chosen)
        if state.step:
            step.restore(state.step)
        loop = _make_loop(step, dataset, samples, validation, checkpoints, workers, callback)

        group.barrier()  # Nothing is written until every process has read its part.
        if group.leads:
            checkpoints.begin(graph, names)
        _announce(loop, footprint)
        with closing(step):
            loop.run()
    run = checkpoints.backup
    report = None
    if original and group.leads:
        kept = (state.best and checkpoints.best_weights(graph)) or step.network.weights()
        report = compare([original, kept], validation, samples[0], group.device)
    return Trained(
        network=step.network.copy().eval(),
        cfg=run.cfg,
        weights=run.path("last" if loop.is_paused else "final"),
        best_weights=run.path("best") if state.best else None,
        best_scores=state.best,
        pruning=report,
    )


def _samples(dataset: Dataset, group: ProcessGroup) -> tuple[list[Sample], list[Sample]]:
    """The images to train on, and those to measure on."""
    validation = []
    with group.leader_first():
        samples = dataset.samples("train")
        if "valid" in dataset.splits:
            validation = dataset.samples("valid", may_be_empty=True)
    if not any(len(sample.labels) for sample in samples):
        raise DarknetError(f"{dataset.origin} has no boxes to learn from.")
    return samples, validation


def _new_network(source: Weights | None, recipe: Recipe, names: list[str]) -> Network:
    start = carry_over(source, recipe.graph, names, recipe.overrides.seed or 0)
    frozen = recipe.graph.layers[: recipe.overrides.freeze or 0]
    if new := [x.index for x in frozen if x.stored() and x.index not in start.carried]:
        raise DarknetError(f"--freeze would keep layer {new[0]} at random: no weights fill it.")
    return Network(start.weights)


def _make_loop(
    step: TrainStep,
    dataset: Dataset,
    samples: list[Sample],
    validation: list[Sample],
    checkpoints: Checkpoints,
    workers: int | None,
    callback: Callback | None,
) -> Loop:
    graph = step.network.graph
    group = step.group
    if workers is None:
        workers = _usual_workers(step.recipe, group, images=len(step.slots[0]))
    cache_bytes = machine.free_memory() // 4 // group.local_size
    scenes = Scenes(samples, graph, cache_bytes, shared=workers > 0)

    def period(key: str, default: int) -> int:
        stated = dataset.settings.count(key) if dataset.settings else None
        return stated or default

    return Loop(
        step=step,
        batches=Batches(scenes, step.recipe.overrides.seed or 0),
        validation=validation,
        checkpoints=checkpoints,
        workers=workers,
        keep_every=period("saveweights", 1000 if graph.net.max_batches < 10_000 else 10_000),
        save_every=period("savelast", 100),
        callback=callback,
    )


def _usual_workers(recipe: Recipe, group: ProcessGroup, images: int) -> int:
    """On a CPU, workers take their cores from the network. A GPU's process mostly waits."""
    cores = machine.cores() // group.local_size
    wanted = cores // 8 if group.device.type == "cpu" else max(cores, 1)
    width, height = recipe.sizes.largest
    batch_bytes = images * width * height * recipe.graph.image.channels
    return workers_that_fit(min(wanted, _MOST_WORKERS), batch_bytes * group.local_size)


def _announce(loop: Loop, footprint: Footprint) -> None:
    net = loop.net
    log.info(
        f"Training on {len(loop.batches.scenes.samples):,} images at "
        f"{format_size(loop.network.graph.size)} for {net.max_batches:,} iterations of {net.batch} "
        f"in {net.subdivisions} subdivisions, by the {loop.recipe.name} recipe at a rate of "
        f"{loop.recipe.peak_rate:g}, on {loop.group.device} in about "
        f"{footprint.total / 1e9:.1f} GB."
    )
    if loop.recipe.overrides.patience and not loop.validation:
        log.warning("There are no validation images, so --patience cannot stop the run.")
