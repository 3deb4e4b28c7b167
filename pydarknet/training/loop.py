"""The training loop: step, save, measure."""

import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch

from pydarknet.data.loader import Batch, Batches, BatchRequest
from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.evaluation.evaluate import detections
from pydarknet.evaluation.tally import Tally
from pydarknet.inference.detector import Detector
from pydarknet.model.weights import Weights
from pydarknet.training.checkpoints import Checkpoints
from pydarknet.training.schedule import Sizes, learning_rate
from pydarknet.training.step import Diverged, TrainStep
from pydarknet.util import interrupts, progress

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_SAVES = 600
_SECONDS_BETWEEN_LINES = 30


@dataclass
class Loop:
    """Runs the iterations that its checkpoints' state has not done yet."""

    step: TrainStep
    batches: Batches
    validation: Sequence[Sample]
    checkpoints: Checkpoints
    workers: int
    keep_every: int
    """Iterations between numbered checkpoints."""
    save_every: int

    def __post_init__(self) -> None:
        self.network = self.step.network
        self.group = self.step.group
        self.net = self.network.graph.net
        self.state = self.checkpoints.state
        self._saved_at = time.monotonic()
        self._logged_at = time.monotonic()

    def run(self) -> None:
        """Train to the end. Any failure but divergence saves, and then stops."""
        try:
            if self.group.leads:
                self._catch_up()
            self._iterate()
            self._finish_together()
        except Diverged as error:
            self.checkpoints.wait()
            last = self.checkpoints.backup.path("last")
            kept = f" The last good checkpoint is {last}." if last.exists() else ""
            raise DarknetError(f"{error}{kept} Lower learning_rate, or raise burn_in.") from None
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
        first = self.state.iteration
        length = self.net.max_batches
        pin = self.group.device.type == "cuda"
        with (
            interrupts.deferred() as stop,
            self.batches.loading(self._requests(), self.workers, pin) as loaded,
            progress.bar(self.group.leads) as bar,
        ):
            task = bar.add_task("Starting", total=length, completed=first)
            started = time.monotonic()
            for n in range(first + 1, length + 1):
                # All are loaded first, so that a bad image leaves the last iteration's state whole.
                batches = list(itertools.islice(loaded, len(self.step.slots)))
                is_stopping = self._train(n, batches, stop.is_set())
                if self.group.leads:
                    loss = self.state.history.rows[-1].average_loss
                    bar.update(task, completed=n, description=f"Loss {loss:.3f}")
                    if bar.disable:
                        self._log_line((time.monotonic() - started) / (n - first))
                    self._save_and_measure(is_stopping)
                if is_stopping and n < length:
                    self._finish_together()
                    log.info(f"Stopped and saved after iteration {n}. Continue with --resume.")
                    raise KeyboardInterrupt

    def _finish_together(self) -> None:
        """If a process left early and failed, torchrun would kill the leader while it saves."""
        self.checkpoints.wait()
        self.group.barrier()

    def _train(self, n: int, batches: list[Batch], wants_to_stop: bool) -> bool:
        on_device = (batch.to(self.group.device) for batch in batches)
        outcome = self.step(n, on_device, wants_to_stop)
        self.state.iteration = n
        self.state.history.add(n, outcome.parts, learning_rate(self.net, n))
        self.network.seen = n * self.net.batch
        return outcome.is_stopping

    def _requests(self) -> Iterator[BatchRequest]:
        sizes = Sizes(self.network.graph, self.batches.seed)
        numbers = range(self.state.iteration + 1, self.net.max_batches + 1)
        return (BatchRequest(n, slots, sizes.at(n)) for n in numbers for slots in self.step.slots)

    def _log_line(self, seconds_each: float) -> None:
        n = self.state.iteration
        length = self.net.max_batches
        if n not in (1, length) and time.monotonic() - self._logged_at < _SECONDS_BETWEEN_LINES:
            return
        self._logged_at = time.monotonic()
        row = self.state.history.rows[-1]
        left = timedelta(seconds=round((length - n) * seconds_each))
        log.info(
            f"{n}/{length}: loss {row.loss:.3f} (box {row.box:.3f}, objectness "
            f"{row.objectness:.3f}, class {row.classes:.3f}), average {row.average_loss:.3f}, "
            f"rate {row.rate:.3g}, {self.net.batch / seconds_each:.1f} images/s, {left} left"
        )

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
        period = max(100, 4 * len(self.batches.scenes.samples) // self.net.batch)
        is_due = n == self.net.max_batches or (n % period == 0 and n >= self.net.burn_in)
        return is_due and len(self.validation) > 0

    def _measure(self, weights: Weights) -> None:
        state = self.state
        accuracy = self._accuracy(weights)
        state.history.set_map(accuracy)
        if state.best is None or accuracy >= state.best:
            state.best = accuracy
            self.checkpoints.save_best(weights)
        if state.iteration == self.net.max_batches:
            self._save()  # No later checkpoint will record this.
        log.info(
            f"{state.iteration}/{self.net.max_batches}: mAP50 {accuracy:.2%}, best {state.best:.2%}"
        )

    def _accuracy(self, weights: Weights) -> float:
        detector = Detector(weights, device=self.group.device, brief=True)
        tally = Tally(detector.names)
        results = detections(detector, self.validation, tally.thresh)
        for found, sample in zip(results, self.validation, strict=True):
            tally.add(found, sample.labels, sample.difficult, sample.crowds)
        return tally.report().map

    def _catch_up(self) -> None:
        """When continuing: the data may have changed, and a kill may have cut off the reports."""
        if not self.checkpoints.continued:
            return
        if self.validation and (best := self.checkpoints.best_weights(self.network.graph)):
            self.state.best = self._accuracy(best)
        rows = self.state.history.rows
        if rows and math.isnan(rows[-1].map) and self._measures_now():
            self._measure(self.network.weights().copy())
        self.checkpoints.save_reports(self.net.max_batches)

    def _rescue(self) -> None:
        """Keep what has been learned. The failure that led here is the one to report."""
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
