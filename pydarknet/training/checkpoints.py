"""The one owner of checkpoints: what they hold, how they are written, and the way back in."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pydarknet.errors import DarknetError, quote
from pydarknet.model import formats
from pydarknet.model.formats.darknet_weights import WeightsFile
from pydarknet.model.formats.pt import is_pt, read_pt
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights
from pydarknet.training.backup import Backup, run_name
from pydarknet.training.history import History
from pydarknet.training.overrides import Overrides, effective_graph
from pydarknet.util import files
from pydarknet.util.background import Background
from pydarknet.zoo.loading import require_file

log = logging.getLogger(__name__)
_MOST_WAITING = 1
"""Writes that may be unfinished when a checkpoint joins them. A slow disk must not fill memory."""


@dataclass
class RunState:
    """Where a run stands, apart from its weights."""

    overrides: Overrides = field(default_factory=Overrides)
    iteration: int = 0
    best: dict[str, float] = field(default_factory=dict)
    """The scores of the `_best` weights."""
    history: History = field(default_factory=History)
    step: dict[str, Any] | None = None
    """What `TrainStep` keeps between iterations: the optimiser's buffers and the loss scale."""

    @classmethod
    def unpack(cls, training: dict[str, Any]) -> "RunState":
        """From the `training` entry of a .pt."""
        return cls(
            overrides=Overrides(**training["overrides"]),
            iteration=training["iteration"],
            history=History.from_rows(training["history"].tolist()),
            step={"update": training["update"], "scaler": training["scaler"]},
        )

    def pack(self, name: str) -> dict[str, Any]:
        """To the `training` entry of a .pt."""
        assert self.step
        return {
            "iteration": self.iteration,
            "best": self.best.get("map"),
            "overrides": asdict(self.overrides),
            "history": torch.tensor(self.history.rows, dtype=torch.float64),
            **self.step,
            "name": name,
        }


class Checkpoints:
    """One run's checkpoints. `open` finds where it starts, and `begin` lets it write."""

    def __init__(self, folder: Path, cfg: files.PathLike, prune: float | None = None) -> None:
        suffix = "" if prune is None else f"-pruned{100 * prune:.0f}"
        self.backup = Backup(folder, run_name(cfg) + suffix)
        self._charts = [self.backup.path("chart", ".png")]
        if prune is None:  # Otherwise, this is the chart of the run that is being pruned.
            self._charts.append(folder / "chart.png")
        self.state = RunState()
        self.continued: Path | None = None
        """The checkpoint that the run goes on from, if it does."""
        self._source = self.backup
        """The run that checkpoint is from."""
        self._saved: Weights | None = None
        self._writer = Background()
        self.saved_iteration = 0
        """Of the newest checkpoint that is wholly on disk."""

    @contextmanager
    def open(
        self,
        given: Graph,
        weights: files.PathLike | None,
        *,
        resume: bool,
        clear: bool,
        leads: bool,
    ) -> Iterator[None]:
        """Claim the folder and find the start. On leaving, every write has ended."""
        with ExitStack() as stack:
            if leads:
                stack.enter_context(self.backup.claimed())
            stack.callback(self._writer.close)
            if not clear:
                self.continued = self._find(given, weights, resume)
            if self.continued:
                self._recall(self.continued, given)
            if not (self._is_own or clear or resume):
                self.backup.refuse_earlier_run()
            yield

    def continued_weights(self, graph: Graph, names: list[str], resume: bool) -> Weights:
        """The weights that the run goes on from."""
        path = self.continued
        assert path
        weights = self._saved or WeightsFile(path).read(graph)
        if weights.graph.stored() != graph.stored() or weights.names not in (None, names):
            raise DarknetError(
                f"{path} is from a run with another network or other class names. "
                "To start a new run from its weights, give it with --clear."
            )
        if not self.state.iteration:
            self.state.iteration = weights.seen // graph.net.batch
        done = self.state.iteration
        self.saved_iteration = done
        if done >= graph.net.max_batches and not (resume and self.backup.path("final").exists()):
            raise DarknetError(
                f"{path} has done {done:,} of {graph.net.max_batches:,} iterations. Train "
                "longer with --iterations, or start a new run from its weights with --clear."
            )
        lost = "" if self.state.step else " It holds only weights, so momentum starts again."
        log.info(f"Continuing from {path}, after iteration {done:,}.{lost}")
        return replace(weights, graph=graph, names=names)

    def begin(self, graph: Graph, names: Sequence[str]) -> None:
        """Make the folder this run's, with the cfg and names that its checkpoints need."""
        if not self._is_own:
            self.backup.move_aside()
        self.backup.describe(graph, names)
        earlier_best = self._source.path("best")
        if self._is_in_folder and not self._is_own and earlier_best.exists():
            formats.save(WeightsFile(earlier_best).read(graph), self.backup.path("best"))

    def best_weights(self, graph: Graph) -> Weights | None:
        """What the run's `_best` file holds, if there is one yet."""
        path = self.backup.path("best")
        return WeightsFile(path).read(graph) if path.exists() else None

    def save(self, weights: Weights, tags: Sequence[object] = ()) -> None:
        """Write `_last`, after the same weights under each of `tags`. It returns at once."""
        assert self.state.step
        training = self.state.pack(self.backup.name)
        average = {key: x.numpy() for key, x in self.state.step["update"]["average"].items()}

        def write() -> None:
            for tag in tags:
                formats.save(weights, self.backup.path(tag))
            formats.save(replace(weights, training=training), self.backup.path("last", ".pt"))
            formats.save(weights, self.backup.path("last"))
            self.saved_iteration = training["iteration"]
            if average:
                averaged = replace(weights, tensors=weights.tensors | average)
                formats.save(averaged, self.backup.path("ema"))

        self._writer.wait(pending=_MOST_WAITING)
        self._writer.submit(write)

    def save_best(self, weights: Weights) -> None:
        """Write `_best`. It returns at once."""
        self._writer.submit(lambda: formats.save(weights, self.backup.path("best")))

    def save_reports(self, length: int) -> None:
        """Write the table and the charts. It returns at once, and a failure is only a warning."""
        backup = self.backup
        history = History(list(self.state.history.rows))
        reports: list[Callable[[], None]] = [
            lambda: history.write_table(backup.path("metrics", ".csv")),
            lambda: history.write_chart(self._charts, backup.name, length),
        ]

        def write() -> None:
            if self.saved_iteration < history.rows[-1].iteration:
                return  # Their checkpoint failed, so a resumed run will repeat these iterations.
            for report in reports:
                try:
                    report()
                except DarknetError as error:  # On Windows, a spreadsheet may hold it open.
                    log.warning(f"{error} Training goes on.")

        if history.rows:
            self._writer.submit(write)

    def poll(self) -> None:
        """Raise the error of a write that has failed."""
        self._writer.poll()

    def wait(self) -> None:
        """Until all is written."""
        self._writer.wait()

    @property
    def _is_in_folder(self) -> bool:
        is_here = self._source.folder.resolve() == self.backup.folder.resolve()
        return self.continued is not None and is_here

    @property
    def _is_own(self) -> bool:
        return self._is_in_folder and self._source.name == self.backup.name

    def _find(self, given: Graph, weights: files.PathLike | None, resume: bool) -> Path | None:
        # Darknet cuts a run's name at its first dot, and so did pydarknet 0.1.
        names = dict.fromkeys([self.backup.name, self.backup.name.partition(".")[0]])
        if weights:
            path = Path(weights)
            for source in (Backup(path.parent, name) for name in names):
                if source.checkpoint_tag(path):
                    require_file(path)
                    self._source = source
                    return path
        if not resume:
            return None
        hint = ""
        for name in names:
            source = Backup(self.backup.folder, name)
            latest = source.latest()
            if latest and (name == self.backup.name or _has_trained(source, given)):
                self._source = source
                return latest
            if latest:
                hint = f" If {quote(latest)} is this cfg's, give it as WEIGHTS."
        last = self.backup.path("last")
        log.warning(f"There is no {last} to resume from, so the run starts anew.{hint}")
        return None

    def _recall(self, path: Path, given: Graph) -> None:
        """A .weights file alone holds no options, so they come from the run around it."""
        last = path if is_pt(path) else self._source.path("last", ".pt")
        saved = read_pt(last) if last.exists() else None
        tag = self._source.checkpoint_tag(path)
        if saved and saved.training:
            self.state = RunState.unpack(saved.training)
        elif trained := self._source.trained_graph():
            self.state = RunState(Overrides.between(given, trained))
        if saved and (is_pt(path) or _stands_for(saved, WeightsFile(path), tag == "last")):
            self._saved = saved
            return

        seen = WeightsFile(path).seen
        number = int(tag) if tag and tag.isdecimal() else 0
        is_numbered = seen > 0 and number > 0 and seen % number == 0
        iteration = number if is_numbered else 0
        history = self.state.history.up_to(iteration)
        self.state = RunState(self.state.overrides, iteration, history=history)


def _stands_for(saved: Weights, file: WeightsFile, is_last: bool) -> bool:
    """Whether a run's .pt is the full form of one of its .weights files."""
    if is_last and saved.seen > file.seen:
        return True  # The run was killed between writing the two.
    if saved.seen != file.seen or file.layers_held(saved.graph) != len(saved.graph.layers):
        return False
    tensors = file.read(saved.graph).tensors
    return all(np.array_equal(tensors[key], values) for key, values in saved.tensors.items())


def _has_trained(source: Backup, given: Graph) -> bool:
    """Whether a run with a shortened name is this cfg's, and not that of another like it."""
    last = source.path("last", ".pt")
    saved = read_pt(last) if last.exists() else None
    if saved is None or saved.training is None or "name" in saved.training:
        return False
    overrides = Overrides(**saved.training["overrides"])
    ours = effective_graph(given, saved.graph.classes, overrides, quiet=True)
    return _settings(ours) == _settings(saved.graph)


def _settings(graph: Graph) -> list[dict[str, str]]:
    return [{key: x.value for key, x in section.entries.items()} for section in graph.cfg.sections]
