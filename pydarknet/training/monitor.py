"""Showing training progress: a bar or log lines, a time estimate, and TensorBoard's files."""

import itertools
import logging
import math
import statistics
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch

from pydarknet.errors import import_extra
from pydarknet.training.history import Row
from pydarknet.training.recipe import Recipe
from pydarknet.util import files, progress

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30
_FORECAST_AFTER_ITERATIONS = 5
_FORECAST_AFTER_SECONDS = 20
_HOUR = 3600


class Monitor(ExitStack):
    """A context that reports training progress, for a run with `done` iterations behind it."""

    def __init__(
        self, recipe: Recipe, done: int, device: torch.device, is_compiled: bool = False
    ) -> None:
        super().__init__()
        self._recipe = recipe
        self._net = recipe.graph.net
        self._done = done
        self._device = device
        self._is_compiled = is_compiled
        self._board: Any = None
        if folder := recipe.overrides.tensorboard:
            with files.reporting(folder, "write"):
                # Events after the checkpoint are of iterations that will be done again.
                writer = tensorboard_writer()(folder, purge_step=done + 1)
            self._board = self.enter_context(writer)
        self._bar = self.enter_context(progress.bar())
        self._task = self._bar.add_task("Starting", total=self._net.max_batches, completed=done)
        self._times = [time.monotonic()]
        """The clock at the start and after each iteration, until the duration is estimated."""
        self._has_forecast = False
        self._logged_at = self._times[0]

    def iteration(self, row: Row) -> None:
        """Report a finished iteration's loss and learning rate to the terminal and TensorBoard."""
        n = int(row.iteration)
        self._bar.update(self._task, completed=n, description=f"Loss {row.average_loss:.3f}")
        if self._bar.disable:
            self._log_line(row, (time.monotonic() - self._times[0]) / (n - self._done))
        if not self._has_forecast:
            self._forecast(n)
        if self._board:
            self._board.add_scalar("rate", row.rate, n)
            for name, value in {"total": row.loss, **row.losses}.items():
                self._board.add_scalar(f"loss/{name}", value, n)

    def measurement(self, row: Row) -> None:
        """Write an iteration's validation scores to TensorBoard, if that is enabled."""
        if self._board:
            for name, value in row.scores.items():
                self._board.add_scalar(f"valid/{name}", value, int(row.iteration))

    def _log_line(self, row: Row, seconds_each: float) -> None:
        n = int(row.iteration)
        length = self._net.max_batches
        if n not in (1, length) and time.monotonic() - self._logged_at < _SECONDS_BETWEEN_LINES:
            return
        self._logged_at = time.monotonic()
        parts = ", ".join(f"{name} {value:.3f}" for name, value in row.losses.items())
        parts = f" ({parts})" if self._recipe.graph.heads or "extra" in row.losses else ""
        left = timedelta(seconds=round((length - n) * seconds_each))
        log.info(
            f"{n}/{length}: loss {row.loss:.3f}{parts}, average {row.average_loss:.3f}, "
            f"rate {row.rate:.3g}, {self._net.batch / seconds_each:.1f} images/s, {left} left"
        )

    def _forecast(self, n: int) -> None:
        """Time iteration n and, once enough are timed, log an estimate of the run's duration.

        The first iteration includes warm-up, so it suffices alone only if it is very slow, on a CPU
        and uncompiled.
        """
        times = self._times
        times.append(time.monotonic())
        count = len(times) - 1
        has_waited = times[-1] - times[0] > _FORECAST_AFTER_SECONDS
        is_telling = count > 1 or (self._device.type == "cpu" and not self._is_compiled)
        if count < _FORECAST_AFTER_ITERATIONS and not (has_waited and is_telling):
            return
        self._has_forecast = True
        left = range(n + 1, self._net.max_batches + 1)
        if not left:
            return
        sizes = self._recipe.sizes
        pixels = statistics.mean(math.prod(sizes.at(m)) for m in left[:: len(left) // 100 + 1])
        quickest = min(later - earlier for earlier, later in itertools.pairwise(times))
        seconds = len(left) * quickest * pixels / math.prod(sizes.at(n))
        log.info(f"This run will take about {in_words(seconds)}.{self._advice(seconds)}")

    def _advice(self, seconds: float) -> str:
        if seconds < _HOUR or self._device.type != "cpu":
            return ""
        return (
            f" To shorten it: {self._recipe.if_slow}, a smaller --size, --freeze, "
            "--precision bf16 on recent CPUs, or a GPU."
        )


def tensorboard_writer() -> Any:
    """Import torch's `SummaryWriter`, or raise an error that says how to install TensorBoard."""
    import_extra("tensorboard", "tensorboard")
    return import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter


def in_words(seconds: float) -> str:
    """A rough duration, such as `3 hours`."""
    for unit, span in {"days": 24 * _HOUR, "hours": _HOUR, "minutes": 60}.items():
        if seconds >= 2 * span:
            return f"{seconds / span:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
