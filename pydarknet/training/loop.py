"""The training loop: optimiser steps, checkpoints, validation and early stopping."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pydarknet.data.loader import Batch, Batches, BatchRequest
from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.training.checkpoints import Checkpoints
from pydarknet.training.history import describe
from pydarknet.training.monitor import Monitor
from pydarknet.training.step import Diverged, TrainStep
from pydarknet.training.validation import Scores, validate
from pydarknet.util import interrupts

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_SAVES = 600


class Progress(NamedTuple):
    """The state of a training run, which `train` passes to its callback after each iteration."""

    iteration: int
    """The number of the iteration that has just ended, counted from 1."""
    iterations: int
    """The total number of iterations in the run."""
    loss: float
    """This iteration's loss per image."""
    average_loss: float
    """The exponential moving average of the loss, which is Darknet's "avg loss"."""
    losses: dict[str, float]
    """The `box`, `objectness` and `class` parts of the loss, and `extra` with `extra_loss`."""
    rate: float
    """This iteration's learning rate."""
    scores: Scores
    """The validation scores, if they were measured after this iteration, or else empty.

    A detector has `map` (mAP50), `ap` (mAP50-95), `precision` and `recall`. A classifier has `top1`
    and `top5`.
    """
    network: Network
    """The network that is being trained, and not a copy of it.

    With `add_classes`, it has only the new heads and classes.
    """


Callback = Callable[[Progress], object]


@dataclass
class Loop:
    """The training loop: runs the remaining iterations, and saves and validates on schedule."""

    step: TrainStep
    batches: Batches
    validation: Sequence[Sample]
    checkpoints: Checkpoints
    workers: int
    keep_every: int
    """Iterations between numbered checkpoints."""
    save_every: int
    callback: Callback | None = None

    def __post_init__(self) -> None:
        self.network = self.step.network
        self.recipe = self.step.recipe
        self.group = self.step.group
        self.net = self.network.graph.net
        self.state = self.checkpoints.state
        self.is_paused = False
        """Whether the callback has stopped the run before its end."""
        self._monitor: Monitor | None = None
        self._saved_at = time.monotonic()

    def run(self) -> None:
        """Train to the end. On any error but divergence, save a checkpoint before raising it."""
        try:
            if self.group.leads:
                self._catch_up()
            if not self._agree(self._has_stalled):
                self._iterate()
            self._finish_together()
        except Diverged as error:
            self.checkpoints.wait()
            last = self.checkpoints.backup.path("last")
            kept = f" The last good checkpoint is {last}." if last.exists() else ""
            raise DarknetError(f"{error}{kept} {self.recipe.if_diverged}") from None
        except torch.OutOfMemoryError as error:
            self._rescue()
            raise DarknetError(
                f"{self.group.device} ran out of memory. Train with --subdivisions "
                f"{2 * self.net.subdivisions}, a smaller --size, or --precision bf16."
            ) from error
        except Exception:
            self._rescue()
            raise

    def _iterate(self) -> None:
        done = self.state.iteration
        length = self.net.max_batches
        device = self.group.device
        with ExitStack() as stack:
            stop = stack.enter_context(interrupts.deferred())
            loading = self.batches.loading(self._requests(), self.workers, device.type == "cuda")
            loaded = stack.enter_context(loading)
            if self.group.leads:
                monitor = Monitor(self.recipe, done, device, self.step.is_compiled)
                self._monitor = stack.enter_context(monitor)
            for n in range(done + 1, length + 1):
                # All are loaded first, so that a bad image leaves the last iteration's state whole.
                batches = list(itertools.islice(loaded, len(self.step.slots)))
                is_stopping = self._train(n, batches, stop.is_set())
                if self._monitor:
                    self._monitor.iteration(self.state.history.rows[-1])
                    self._save_and_measure(is_stopping)
                if is_stopping and n < length:
                    self._finish_together()
                    log.info(f"Stopped and saved after iteration {n}. Continue with --resume.")
                    raise KeyboardInterrupt
                is_asked_to_stop = self.callback is not None and self._agree(self._call_back)
                if n == length or (self._measures_now() and self._agree(self._has_stalled)):
                    return
                if is_asked_to_stop:
                    self._pause()
                    return

    def _agree(self, decide: Callable[[], bool]) -> bool:
        """Call `decide` on rank 0 only, and return its answer in every process."""
        return bool(self.group.most(int(self.group.leads and decide())))

    def _finish_together(self) -> None:
        """Wait for the checkpoint writes, and then for every process.

        If a process left early and failed, torchrun would kill rank 0 while it saves.
        """
        self.checkpoints.wait()
        self.group.barrier()

    def _train(self, n: int, batches: list[Batch], wants_to_stop: bool) -> bool:
        on_device = (batch.to(self.group.device) for batch in batches)
        outcome = self.step(n, on_device, wants_to_stop)
        self.state.iteration = n
        self.state.history.add(n, outcome.parts, self.step.optimizer.rate(n))
        self.network.seen = n * self.net.batch
        return outcome.is_stopping

    def _requests(self) -> Iterator[BatchRequest]:
        for n in range(self.state.iteration + 1, self.net.max_batches + 1):
            size = self.recipe.sizes.at(n)
            for slots in self.step.slots:
                yield BatchRequest(n, slots, size, self.recipe.augmentation(n))

    def _call_back(self) -> bool:
        assert self.callback
        row = self.state.history.rows[-1]
        progress = Progress(
            iteration=self.state.iteration,
            iterations=self.net.max_batches,
            loss=row.loss,
            average_loss=row.average_loss,
            losses=row.losses,
            rate=row.rate,
            scores=row.scores,
            network=self.network,
        )
        answer = self.callback(progress)
        # A count, as a file's `write` returns, is no request to stop.
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) in (
            bool,
            torch.bool,
        )
        return is_boolean and bool(answer)

    def _pause(self) -> None:
        self.is_paused = True
        if self.group.leads:
            self._save()
            self.checkpoints.save_reports(self.net.max_batches)
            log.info(f"The callback stopped the run after iteration {self.state.iteration}.")

    def _has_stalled(self) -> bool:
        """Whether early stopping's patience has run out. If so, save the weights as `_final`."""
        patience = self.recipe.overrides.patience
        if not patience or self.state.iteration == self.net.max_batches:
            return False
        if self.state.history.measurements_without_gain(self.recipe.fitness) < patience:
            return False
        self._save(["final"])
        log.info(
            f"Stopping after iteration {self.state.iteration}: {patience} measurements brought no "
            "gain. To go on, --resume with more --patience."
        )
        return True

    def _save_and_measure(self, is_stopping: bool) -> None:
        self.checkpoints.poll()
        n = self.state.iteration
        is_last = n == self.net.max_batches
        tags: list[object] = [n] if n % self.keep_every == 0 else []
        if is_last:
            tags.append("final")
        is_due = (
            n % self.save_every == 0 or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        )
        if not (tags or is_due or is_stopping or self._measures_now()):
            return
        weights = self._save(tags)  # First, since measuring can fail.
        if self._measures_now() and (is_last or not is_stopping):
            self._measure(weights)
        self.checkpoints.save_reports(self.net.max_batches)

    def _save(self, tags: Sequence[object] = ()) -> Weights:
        weights = self.network.weights().copy()
        if not all(np.isfinite(values).all() for values in weights.tensors.values()):
            raise Diverged(f"The weights are not finite after iteration {self.state.iteration}.")
        self.state.step = self.step.state()
        self.checkpoints.save(weights, tags)
        self._saved_at = time.monotonic()
        return weights

    def _measures_now(self) -> bool:
        n = self.state.iteration
        is_due = n == self.net.max_batches or self.recipe.measures(n)
        return is_due and len(self.validation) > 0

    def _measure(self, weights: Weights) -> None:
        state = self.state
        fitness = self.recipe.fitness
        scores = validate(weights, self.validation, self.group.device)
        state.history.set_scores(scores)
        if self._monitor:
            self._monitor.measurement(state.history.rows[-1])
        if not state.best or scores[fitness] >= state.best[fitness]:
            state.best = scores
            self.checkpoints.save_best(weights)
        if state.iteration == self.net.max_batches:
            self._save()  # No later checkpoint will record this.
        n = f"{state.iteration}/{self.net.max_batches}"
        best = describe({fitness: state.best[fitness]})
        log.info(f"{n}: {describe(scores)}; the best weights have {best}")

    def _catch_up(self) -> None:
        """On resuming, validate the best weights again and redo any missed validation and reports.

        The data may have changed, and the run may have been killed before it wrote its reports.
        """
        if not self.checkpoints.resumed:
            return
        if self.validation and (best := self.checkpoints.best_weights(self.network.graph)):
            self.state.best = validate(best, self.validation, self.group.device)
        rows = self.state.history.rows
        if rows and not rows[-1].scores and self._measures_now():
            self._measure(self.network.weights().copy())
        self.checkpoints.save_reports(self.net.max_batches)

    def _rescue(self) -> None:
        """Try to save a checkpoint after a failure, without raising errors that would hide it."""
        if not self.group.leads or self.state.iteration == 0:
            return
        with suppress(Exception):
            self.checkpoints.wait()
        with suppress(Exception):
            if self.state.iteration > self.checkpoints.saved_iteration:
                self._save()
            self.checkpoints.save_reports(self.net.max_batches)
            self.checkpoints.wait()
            log.info(f"Saved after iteration {self.state.iteration}. Continue with --resume.")
