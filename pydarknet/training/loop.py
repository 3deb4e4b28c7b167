"""The training loop: step, measure, save."""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import torch

from pydarknet.data.loader import Batches, BatchRequest
from pydarknet.evaluation.evaluate import Validation
from pydarknet.evaluation.tally import Tally
from pydarknet.inference.detector import Detector
from pydarknet.model.weights import Weights
from pydarknet.training.backup import Backup
from pydarknet.training.history import History
from pydarknet.training.recipe import Overrides
from pydarknet.training.schedule import Sizes, learning_rate
from pydarknet.training.step import Diverged, TrainStep
from pydarknet.util import files, interrupts, progress

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_SAVES, _SECONDS_BETWEEN_LINES = 600, 30


@dataclass
class Loop:
    stepper: TrainStep
    batches: Batches
    validation: Validation | None
    backup: Backup
    overrides: Overrides
    workers: int
    keep_every: int
    save_every: int
    done: int = 0
    best: float | None = None
    history: History = field(default_factory=History)

    def __post_init__(self) -> None:
        self.network, self.group = self.stepper.network, self.stepper.group
        self.net = self.network.graph.net
        self._saved_at = self._logged_at = time.monotonic()

    def run(self) -> None:
        first, started, length = self.done, time.monotonic(), self.net.max_batches
        device = self.group.device
        loaded = self.batches.load(self._orders(), self.workers, pin=device.type == "cuda")
        with interrupts.deferred() as stop, progress.bar(self.group.leads) as bar:
            task = bar.add_task("Starting", total=length, completed=first)
            for n in range(first + 1, length + 1):
                batches = itertools.islice(loaded, len(self.stepper.slots))
                parts = self.stepper.step(n, (batch.to(device) for batch in batches))
                self.done, self.network.seen = n, n * self.net.batch
                self.history.add(n, parts, learning_rate(self.net, n))
                stopping = bool(self.group.mean(torch.tensor(float(stop.is_set()))))
                if self.group.leads:
                    bar.update(
                        task, completed=n, description=f"Loss {self.history.average_loss:.3f}"
                    )
                    if bar.disable:
                        self._log_line((time.monotonic() - started) / (n - first))
                    self._measure_and_save(n, stopping)
                if stopping:
                    log.info(f"Stopped and saved after iteration {n}. Continue with --resume.")
                    raise KeyboardInterrupt

    def _orders(self) -> Iterator[BatchRequest]:
        sizes = Sizes(self.network.graph, self.batches.seed)
        numbers = range(self.done + 1, self.net.max_batches + 1)
        return (
            BatchRequest(n, slots, sizes.at(n)) for n in numbers for slots in self.stepper.slots
        )

    def _log_line(self, seconds_each: float) -> None:
        n, length = self.done, self.net.max_batches
        if n in (1, length) or time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES:
            self._logged_at = time.monotonic()
            _, loss, average, box, objectness, classes, rate, _ = self.history.rows[-1]
            log.info(
                f"{n}/{length}: loss {loss:.3f} (box {box:.3f}, objectness {objectness:.3f}, class "
                f"{classes:.3f}), average {average:.3f}, rate {rate:.3g}, "
                f"{self.net.batch / seconds_each:.1f} images/s, "
                f"{timedelta(seconds=round((length - n) * seconds_each))} left"
            )

    def _measure_and_save(self, n: int, stopping: bool) -> None:
        is_last, is_kept = n == self.net.max_batches, n % self.keep_every == 0
        period = max(100, 4 * len(self.batches.samples) // self.net.batch)
        measures = self.validation and (is_last or (n % period == 0 and n >= self.net.burn_in))
        is_due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        if not (is_last or is_kept or measures or stopping or is_due or n % self.save_every == 0):
            return
        model = self.network.weights()
        if not all(np.isfinite(values).all() for values in model.tensors.values()):
            raise Diverged(f"The weights are not finite after iteration {n}.")
        if measures and (is_last or not stopping):
            self._measure(model)
        if is_kept:
            model.save(self.backup.path(n))
        if is_last:
            model.save(self.backup.path("final"))
        self._save_last(model)

    def accuracy(self, model: Weights) -> float:
        assert self.validation
        detector = Detector(dataclasses.replace(model), device=self.group.device, brief=True)
        return self.validation.measure(detector, Tally(detector.names), quiet=True).map

    def _measure(self, model: Weights) -> None:
        accuracy = self.accuracy(model)
        self.history.set_map(accuracy)
        if accuracy >= (-math.inf if self.best is None else self.best):
            self.best = accuracy
            model.save(self.backup.path("best"))
        log.info(f"{self.done}/{self.net.max_batches}: mAP50 {accuracy:.2%}, best {self.best:.2%}")

    def _save_last(self, model: Weights) -> None:
        backup, updater = self.backup, self.stepper.optimizer
        if updater.average:
            average = {key: values.cpu().numpy() for key, values in updater.average.items()}
            dataclasses.replace(model, tensors=model.tensors | average).save(backup.path("ema"))
        self.history.write_table(backup.path("metrics", ".csv"))
        self.history.write_chart(backup.path("chart", ".png"), backup.name, self.net.max_batches)
        files.write_bytes(backup.folder / "chart.png", backup.path("chart", ".png").read_bytes())
        dataclasses.replace(model, training=self.state()).save(backup.path("last", ".pt"))
        model.save(backup.path("last"))
        self._saved_at = time.monotonic()

    def state(self) -> dict:
        return {
            "iteration": self.done,
            "best": self.best,
            "overrides": dataclasses.asdict(self.overrides),
            "history": torch.tensor(self.history.rows, dtype=torch.float64),
            "update": self.stepper.optimizer.state(),
            "scaler": self.stepper.scaler.state_dict(),
        }

    def restore(self, state: dict) -> None:
        self.done, self.best = state["iteration"], state["best"]
        self.history = History(state["history"].tolist())
        self.stepper.optimizer.restore(state["update"])
        if state["scaler"]:
            self.stepper.scaler.load_state_dict(state["scaler"])
