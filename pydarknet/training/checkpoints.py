"""Writing a training run's checkpoints, metrics table and chart on a background thread."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.media.saving import DRAWING
from pydarknet.model import formats
from pydarknet.model.formats.darknet_weights import WeightsFile
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights
from pydarknet.training.adding import Addition
from pydarknet.training.backup import Backup
from pydarknet.training.history import History
from pydarknet.training.resuming import RunState, find_checkpoint
from pydarknet.util import files, replacing
from pydarknet.util.background import Background
from pydarknet.util.naming import usual_or_numbered

log = logging.getLogger(__name__)
_MOST_WAITING = 1
"""How many writes may be pending when a checkpoint is queued. A slow disk must not fill memory."""


@contextmanager
def opened(
    backup: Backup, weights: files.PathLike | None, *, resume: bool, clear: bool, leads: bool
) -> Iterator["Checkpoints"]:
    """A context that yields a run's `Checkpoints`, and waits for their writes on exit.

    The process that `leads` also holds the backup folder's lock.
    """
    with ExitStack() as stack:
        if leads:
            stack.enter_context(backup.claimed())
        checkpoints = Checkpoints(backup, weights, resume=resume, clear=clear)
        stack.callback(checkpoints.close)
        yield checkpoints


class Checkpoints:
    """Finds the checkpoint that a run resumes from, and writes new ones in the background.

    No file is written before `begin`.
    """

    def __init__(
        self, backup: Backup, weights: files.PathLike | None, *, resume: bool, clear: bool
    ) -> None:
        self.backup = backup
        self.resumed = None if clear else find_checkpoint(backup, weights, resume)
        """The checkpoint that the run resumes from, or None for a new run."""
        self.state = self.resumed.state if self.resumed else RunState()
        self.saved_iteration = 0
        """The iteration of the newest checkpoint that is wholly on disk."""
        self.addition: Addition | None = None
        """If the run adds classes, the whole model, which files hold in place of what trains."""
        self._resume = resume
        self._charts = [backup.path("chart", ".png")]
        self._writer = Background()
        if not (self._continues_own_run or clear or resume):
            backup.refuse_earlier_run()

    def continued_weights(self, graph: Graph, names: list[str]) -> Weights:
        """Load the resumed checkpoint's weights, and set the run's iteration from it."""
        assert self.resumed
        weights = self._part_of(self.resumed.weights(*self._described(graph, names)), graph)
        done = self.state.iteration or weights.seen // graph.net.batch
        self.state.iteration = self.saved_iteration = done
        path = self.resumed.path
        if done >= graph.net.max_batches and not (self._resume and self._has_finished):
            raise DarknetError(
                f"{path} has done {done:,} of {graph.net.max_batches:,} iterations. Train "
                "longer with --iterations, or start a new run from its weights with --clear."
            )
        lost = "" if self.state.step else " It holds only weights, so momentum starts again."
        log.info(f"Continuing from {path}, after iteration {done:,}.{lost}")
        return weights

    def begin(self, graph: Graph, names: list[str]) -> None:
        """Prepare the backup folder: set earlier results aside, and write the cfg and names."""
        backup = self.backup
        if not self._continues_own_run:
            backup.move_aside()
        elif self._would_replace_results:
            backup.copy_aside(after=self.state.iteration)
        graph, names = self._described(graph, names)
        backup.describe(graph, names)
        if not backup.is_pruned:  # Otherwise, this is the chart of the run that is being pruned.
            self._charts.append(usual_or_numbered(backup.folder / "chart.png", DRAWING))
        if self.resumed and self._continues_here and not self._continues_own_run:
            earlier_best = self.resumed.run.path("best")
            if earlier_best.exists():
                _save(WeightsFile(earlier_best).read(graph), backup.path("best"))

    def best_weights(self, graph: Graph) -> Weights | None:
        """Read the run's `_best` weights, or return None if there are none yet."""
        path = self.backup.path("best")
        if not path.exists():
            return None
        whole_graph, _ = self._described(graph, [])
        return self._part_of(WeightsFile(path).read(whole_graph), graph)

    def whole(self, weights: Weights) -> Weights:
        """The model to save for the weights that are being trained."""
        return self.addition.whole(weights) if self.addition else weights

    def save(self, weights: Weights, tags: Sequence[object] = ()) -> None:
        """Queue writing the weights under each of `tags`, and then the `_last` checkpoint."""
        assert self.state.step
        training = self.state.pack()
        average = {key: x.numpy() for key, x in self.state.step["update"]["average"].items()}

        def write() -> None:
            model = self.whole(weights)
            for tag in tags:
                _save(model, self.backup.path(tag))
            _save(replace(model, training=training), self.backup.path("last", ".pt"))
            _save(model, self.backup.path("last"))
            self.saved_iteration = training["iteration"]
            if average:
                averaged = replace(weights, tensors=weights.tensors | average)
                _save(self.whole(averaged), self.backup.path("ema"))

        self._writer.wait(pending=_MOST_WAITING)
        self._writer.submit(write)

    def save_best(self, weights: Weights) -> None:
        """Queue writing the `_best` weights, and return at once."""
        self._writer.submit(lambda: _save(self.whole(weights), self.backup.path("best")))

    def save_reports(self, length: int) -> None:
        """Queue writing the metrics table and the charts. A failure is only a warning."""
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
        """Block until every queued file is written."""
        self._writer.wait()

    def close(self) -> None:
        """Wait for the pending writes, and stop the background thread."""
        self._writer.close()

    def _described(self, graph: Graph, names: list[str]) -> tuple[Graph, list[str]]:
        """The graph and class names in the run's files, given those that are being trained."""
        if self.addition is None:
            return graph, names
        return self.addition.whole_graph(graph), self.addition.model.class_names

    def _part_of(self, model: Weights, graph: Graph) -> Weights:
        return self.addition.part_of(model, graph) if self.addition else model

    @property
    def _continues_here(self) -> bool:
        resumed = self.resumed
        return resumed is not None and resumed.run.folder.resolve() == self.backup.folder.resolve()

    @property
    def _continues_own_run(self) -> bool:
        resumed = self.resumed
        return resumed is not None and self._continues_here and resumed.run.name == self.backup.name

    @property
    def _has_finished(self) -> bool:
        return self.backup.path("final").exists()

    @property
    def _would_replace_results(self) -> bool:
        """Whether this continues a numbered checkpoint, or a finished run without `resume`."""
        assert self.resumed
        goes_back = self.backup.checkpoint_tag(self.resumed.path) != "last"
        return goes_back or (self._has_finished and not self._resume)


def _save(weights: Weights, path: Path) -> None:
    formats.save(weights, path, replacing.ANYTHING)
