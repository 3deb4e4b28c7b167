"""`train`: checking the options, data and weights, setting up a run, and starting its loop."""

import logging
import math
import os
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydarknet.data.formats import reader_for
from pydarknet.data.formats.reader import Reader
from pydarknet.data.loader import Batches
from pydarknet.data.training_set import Scenes
from pydarknet.errors import DarknetError
from pydarknet.model.formats.pt import is_pt
from pydarknet.model.graph import SizeLike, format_size, parse_size
from pydarknet.model.levels import LevelsLike, parse_levels
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.runtime.cpu.threads import limited, most
from pydarknet.runtime.devices import Device, float_type
from pydarknet.runtime.distributed import ProcessGroup, joined
from pydarknet.training import pruning
from pydarknet.training.adding import new_addition, resumed_addition
from pydarknet.training.backup import Backup, run_name
from pydarknet.training.checkpoints import Checkpoints, opened
from pydarknet.training.extra_loss import ExtraLoss
from pydarknet.training.loop import Callback, Loop
from pydarknet.training.loss import Loss
from pydarknet.training.memory import Footprint, fitted
from pydarknet.training.monitor import tensorboard_writer
from pydarknet.training.overrides import Overrides
from pydarknet.training.planning import (
    Plan,
    RecipeName,
    choose_precision,
    make_plan,
    warn_of_forgetting,
)
from pydarknet.training.preview import write_previews
from pydarknet.training.pruning import PruningReport
from pydarknet.training.step import TrainStep
from pydarknet.util import files, machine
from pydarknet.zoo.loading import load_graph, refuse_swapped
from pydarknet.zoo.pretrained import read_pretrained
from pydarknet.zoo.runs import runs_in
from pydarknet.zoo.transfer import carry_over

log = logging.getLogger(__name__)
_MOST_WORKERS = 32
_LEAST_USEFUL_MAP = 0.03
_LEAST_USEFUL_TOP1 = 1.2
"""The top-1 accuracy below which a classifier has learnt nothing, as a multiple of guessing's."""


@dataclass
class Trained:
    """The result of `train`: the trained network, its files and its best validation scores."""

    network: Network
    """The network after the last iteration, in evaluation mode."""
    cfg: Path
    """The path of the cfg as it was trained. The class names file is beside it."""
    weights: Path
    """The path of the final weights or, if the callback stopped the run, of the last checkpoint."""
    best_weights: Path | None
    """The path of the weights that scored best in validation, or None without validation."""
    best_scores: dict[str, float]
    """The validation scores of the best weights, or empty without validation.

    A detector has `map` (mAP50), `ap` (mAP50-95), `precision` and `recall`. A classifier has `top1`
    and `top5`.
    """
    pruning: PruningReport | None = None
    """With `prune`, a comparison of the original model with the best pruned weights."""

    @property
    def best_map(self) -> float | None:
        """The validation mAP50 of the best weights, or None if it was not measured."""
        return self.best_scores.get("map")

    @property
    def learnt_nothing(self) -> bool:
        """Whether validation shows that even the best weights are next to useless.

        That is an mAP50 below 3%, or a top-1 accuracy below 1.2 times that of guessing.
        """
        if "top1" in self.best_scores:
            return self.best_scores["top1"] < _LEAST_USEFUL_TOP1 / self.network.graph.classes
        return self.best_map is not None and self.best_map < _LEAST_USEFUL_MAP


def train(
    data: files.PathLike,
    cfg: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    origin: files.PathLike | None = None,
    recipe: RecipeName | None = None,
    iterations: int | None = None,
    epochs: float | None = None,
    batch: int | None = None,
    subdivisions: int | None = None,
    lr: float | None = None,
    freeze: int | None = None,
    patience: int | None = None,
    prune: float | None = None,
    add_classes: bool = False,
    size: SizeLike | None = None,
    seed: int | None = None,
    levels: LevelsLike | None = None,
    backup: files.PathLike | None = None,
    resume: bool = False,
    clear: bool = False,
    preview: files.PathLike | None = None,
    tensorboard: files.PathLike | None = None,
    callback: Callback | None = None,
    extra_loss: ExtraLoss | None = None,
    device: Device = None,
    precision: Literal["fp32", "bf16", "fp16"] | None = None,
    compile: bool = False,
    workers: int | None = None,
    threads: int | None = None,
) -> Trained | None:
    """Train or fine-tune a detector or a classifier, writing checkpoints to the backup folder.

    It returns a `Trained`, or None with `preview`.

    Args:
        data: The data set: a .data file, a data.yaml, a COCO .json or a folder.
        cfg: The cfg of the network and its training settings. Its heads are adapted to the data's
            classes.
        weights: The weights to start from: a whole model, a backbone, a .pt, a run's folder, a
            catalogue name, or a checkpoint to continue.
        origin: The cfg that `weights` belong to, if it is not `cfg`. The command calls it `--from`.
        recipe: "darknet", the default, follows the cfg's optimiser and schedule. "fast" uses Adam,
            with a length and a learning rate chosen for the data.
        iterations: The number of iterations to train for. Burn-in and steps move with it.
        epochs: The run's length in passes over the training images, in place of `iterations`.
        batch: Images per iteration. In Darknet's recipe, the learning rate scales with it.
        subdivisions: Mini-batches per batch. It is raised if they would not fit in memory.
        lr: The peak learning rate. It is not scaled with `batch`.
        freeze: How many layers, from the first, keep their weights unchanged.
        patience: Stop after this many validations without improvement. The default is never.
        prune: First prune the channels of `weights` down to this fraction of their FLOPs.
        add_classes: Add the data's classes after those that `weights` know, whose detections do
            not change. The network is frozen, and grows a branch for the new classes.
        size: The network's input size, in place of the cfg's.
        seed: The random seed of initialisation, sampling and augmentation. The default is 0.
        levels: The pixel values that mean black and white in images deeper than 8 bits, or "auto".
        backup: The folder for checkpoints. The default is the .data file's, or `backup`.
        resume: Continue from the last checkpoint, with that run's options.
        clear: Start at iteration 0, and move an earlier run's files to a subfolder.
        preview: Write augmented samples to this folder instead of training.
        tensorboard: A folder for TensorBoard's event files.
        callback: Called with a `Progress` after each iteration. Returning True saves and stops.
        extra_loss: Called with each mini-batch's raw heads and truth, as a `Loss` is. The scalar
            that it returns is added to the recipe's loss, which is a mean over the images.
        device: cpu, mps, cuda or cuda:N. The default is the fastest that is present.
        precision: fp32, or bf16 or fp16 for mixed precision. The default is a resumed run's own, or
            else fp32 for Darknet's recipe, and the fastest that the device has for the fast one.
        compile: Put the loss, and on a GPU the network, through `torch.compile`.
        workers: The number of processes that load images, or 0 to load them in this one. The
            default depends on the device and the number of cores.
        threads: The most CPU cores to use. The default is all that torch and the container allow.
    """
    cores = most(threads)
    if resume and clear:
        raise DarknetError("--resume continues a run and --clear starts anew. Choose one.")
    if epochs is not None and (iterations is not None or not 0 < epochs < math.inf):
        raise DarknetError("Give a number of --epochs above 0, or of --iterations, but not both.")
    if extra_loss is not None and not callable(extra_loss):
        raise DarknetError("extra_loss must be a function of the heads and the truth.")
    if weights is None and (is_pt(cfg) or runs_in(cfg)):
        weights = cfg
    if prune is not None and not (0 < prune < 1 and weights):
        raise DarknetError("--prune takes a share between 0 and 1, and needs a trained model.")
    refuse_swapped(cfg, weights)
    given = load_graph(cfg, training=True)
    Loss(given)  # Refuses what cannot be trained, before the slow part.
    reader = reader_for(data, classifier=not given.heads)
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
        precision=precision,
        has_extra_loss=extra_loss is not None,
    )
    if preview:
        write_previews(make_plan(reader, given, asked, epochs, bool(weights)), Path(preview))
        return None

    run = Backup(Path(backup) if backup else reader.output_folder("backup"), run_name(cfg), prune)
    with (
        limited(cores),
        joined(device) as group,
        opened(run, weights, resume=resume, clear=clear, leads=group.leads) as checkpoints,
    ):
        overrides = asked.over(checkpoints.state.overrides)
        addition = None
        if add_classes or overrides.known_classes:
            if freeze is not None or prune:
                raise DarknetError("--add-classes takes neither --freeze nor --prune.")
            if checkpoints.resumed:
                addition = resumed_addition(checkpoints.resumed, reader)
            else:
                addition = new_addition(reader, given, weights, origin)
            checkpoints.addition = addition
            given = addition.graph_to_train(given)
            overrides = addition.applied_to(overrides)
        arithmetic = choose_precision(precision, overrides, group.device)
        overrides = replace(overrides, precision=arithmetic)
        if overrides.tensorboard:
            tensorboard_writer()
        with group.leader_first():
            only = addition.names if addition else None
            plan = make_plan(reader, given, overrides, epochs, bool(weights or addition), only)
        dtype = float_type(arithmetic, group.device)
        plan = plan._replace(recipe=fitted(plan.recipe, group, dtype))

        source = None
        if addition:
            addition.warn_of_another_input(plan.recipe.graph)
        elif weights and (prune or not checkpoints.resumed):
            source = read_pretrained(weights, given, plan.recipe.graph, origin)
            warn_of_forgetting(source, plan)
        original = None
        if source and prune:
            source.require_whole(origin=weights)
            original = carry_over(
                source, plan.recipe.graph, plan.names, overrides.seed or 0
            ).weights
            source = pruning.pruned_start(original, prune, plan, checkpoints, group)
            plan = plan._replace(recipe=plan.recipe.for_graph(source.graph))

        network = _first_network(source, plan, checkpoints)
        step = TrainStep(network, group, arithmetic, compile, plan.recipe, extra_loss)
        workers = _usual_workers(group, cores) if workers is None else workers
        trained = _run(_make_loop(step, plan, reader, checkpoints, workers, callback), plan.names)
    if original and group.leads:
        kept = checkpoints.best_weights(network.graph) or trained.network.weights()
        trained.pruning = pruning.compare([original, kept], plan, group.device)
    return trained


def _first_network(source: Weights | None, plan: Plan, checkpoints: Checkpoints) -> Network:
    """Build the network to train: from the resumed checkpoint, or else starting from `source`."""
    graph = plan.recipe.graph
    overrides = plan.recipe.overrides
    if checkpoints.resumed:
        return Network(checkpoints.continued_weights(graph, plan.names))
    if addition := checkpoints.addition:
        return Network(addition.part_of(addition.model, graph))
    start = carry_over(source, graph, plan.names, overrides.seed or 0)
    frozen = graph.layers[: overrides.freeze or 0]
    if new := [x.index for x in frozen if x.stored() and x.index not in start.carried]:
        raise DarknetError(f"--freeze would keep layer {new[0]} at random: no weights fill it.")
    return Network(start.weights)


def _make_loop(
    step: TrainStep,
    plan: Plan,
    reader: Reader,
    checkpoints: Checkpoints,
    workers: int,
    callback: Callback | None,
) -> Loop:
    graph = plan.recipe.graph
    group = step.group
    cache_bytes = machine.free_memory() // 4 // group.local_size
    scenes = Scenes(plan.samples, graph, cache_bytes, shared=workers > 0)
    usual_period = 1000 if graph.net.max_batches < 10_000 else 10_000
    return Loop(
        step=step,
        batches=Batches(scenes, plan.recipe.overrides.seed or 0),
        validation=plan.validation,
        checkpoints=checkpoints,
        workers=workers,
        keep_every=reader.count("saveweights") or usual_period,
        save_every=reader.count("savelast") or 100,
        callback=callback,
    )


def _usual_workers(group: ProcessGroup, most_cores: int) -> int:
    """The default number of loader processes: one per core with a GPU, one per eight on a CPU.

    On a CPU, workers take their cores from the network. A GPU's process mostly waits.
    """
    cores = min(machine.cores() // group.local_size, most_cores)
    wanted = cores // 8 if group.device.type == "cpu" else max(cores, 1)
    return min(wanted, _MOST_WORKERS)


def _run(loop: Loop, names: list[str]) -> Trained:
    """Run the training loop and return its result, with a warning if the model learnt nothing."""
    state = loop.state
    state.overrides = loop.recipe.overrides
    if state.step:
        loop.step.restore(state.step)
    loop.group.barrier()  # Nothing is written until every process has read its part.
    if loop.group.leads:
        loop.checkpoints.begin(loop.network.graph, names)
    _announce(loop)
    with closing(loop.step):
        loop.run()

    run = loop.checkpoints.backup
    trained = Trained(
        network=Network(loop.checkpoints.whole(loop.network.weights().copy())).eval(),
        cfg=run.cfg,
        weights=run.path("last" if loop.is_paused else "final"),
        best_weights=run.path("best") if state.best else None,
        best_scores=state.best,
    )
    if trained.learnt_nothing and not loop.is_paused:
        log.warning(
            "The model has learnt next to nothing. Look at the labels with --preview and "
            f"`pydarknet check`, and at the loss in {run.path('chart', '.png')}. If it was "
            "still falling, train for longer. Pretrained WEIGHTS, --recipe fast and a larger "
            "--size may help."
        )
    return trained


def _announce(loop: Loop) -> None:
    net = loop.net
    footprint = Footprint(loop.recipe, loop.group, loop.step.dtype)
    log.info(
        f"Training on {len(loop.batches.scenes.samples):,} images at "
        f"{format_size(loop.network.graph.size)} for {net.max_batches:,} iterations of {net.batch} "
        f"in {net.subdivisions} subdivisions, by the {loop.recipe.name} recipe at a rate of "
        f"{loop.recipe.peak_rate:g}, in {loop.recipe.overrides.precision} on {loop.group.device} "
        f"in about {footprint.total / 1e9:.1f} GB."
    )
