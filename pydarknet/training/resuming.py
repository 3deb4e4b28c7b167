"""A training run's saved state, and finding the checkpoint to resume from.

`_last.pt` holds a run's whole state. A .weights file alone gives only the weights and `seen`, the
number of images trained on.
"""

import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pydarknet.errors import DarknetError
from pydarknet.model.formats.darknet_weights import WeightsFile
from pydarknet.model.formats.pt import is_pt, read_pt
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights
from pydarknet.training.backup import Backup
from pydarknet.training.history import History
from pydarknet.training.overrides import Overrides
from pydarknet.util import files
from pydarknet.zoo.loading import require_file

log = logging.getLogger(__name__)
_UNRECORDED = {"always_validates": False, "keeps_groups": False, "precision": "fp32"}
"""The options of a run whose checkpoint is from before they were stored."""


@dataclass
class RunState:
    """A training run's state apart from its weights: options, iteration, history and optimiser."""

    overrides: Overrides = field(default_factory=Overrides)
    iteration: int = 0
    best: dict[str, float] = field(default_factory=dict)
    """The scores of the `_best` weights."""
    history: History = field(default_factory=History)
    step: dict[str, Any] | None = None
    """What `TrainStep` keeps between iterations: the optimiser's buffers and the loss scale."""

    @classmethod
    def unpack(cls, training: dict[str, Any]) -> "RunState":
        """Read the run's state from the `training` entry of a .pt checkpoint."""
        return cls(
            overrides=Overrides(**_UNRECORDED | training["overrides"]),
            iteration=training["iteration"],
            history=History.from_rows(training["history"].tolist()),
            step={"update": training["update"], "scaler": training["scaler"]},
        )

    def pack(self) -> dict[str, Any]:
        """The state as the `training` entry of a .pt."""
        assert self.step
        return {
            "iteration": self.iteration,
            "best": self.best.get("map"),
            "overrides": asdict(self.overrides),
            "history": torch.tensor(self.history.rows, dtype=torch.float64),
            **self.step,
        }


class Resumed(NamedTuple):
    """A checkpoint that training resumes from, with the run's state at that point."""

    path: Path
    run: Backup
    """The backup files of the run that wrote the checkpoint."""
    state: RunState
    saved: Weights | None
    """The weights, if the checkpoint is a .pt. A .weights file cannot be read without its graph."""

    def weights(self, graph: Graph, names: list[str]) -> Weights:
        """The checkpoint's weights, which must be for this network and these classes."""
        weights = self.saved or WeightsFile(self.path).read(graph)
        if weights.graph.stored() != graph.stored() or weights.names not in (None, names):
            raise DarknetError(
                f"{self.path} is from a run with another network or other class names. "
                "To start a new run from its weights, give it with --clear."
            )
        return replace(weights, graph=graph, names=names)


def find_checkpoint(backup: Backup, weights: files.PathLike | None, resume: bool) -> Resumed | None:
    """The checkpoint that WEIGHTS names or, with `resume`, the backup folder's latest."""
    if weights:
        path = Path(weights)
        for name in backup.checkpoint_names:
            run = Backup(path.parent, name)
            if run.checkpoint_tag(path):
                require_file(path)
                return _recall(path, run)
    if resume:
        if latest := backup.latest():
            return _recall(latest, backup)
        log.warning(f"There is no {backup.path('last')} to resume from, so the run starts anew.")
    return None


def _recall(path: Path, run: Backup) -> Resumed:
    last = path if is_pt(path) else run.path("last", ".pt")
    saved = read_pt(last) if last.exists() else None
    state = RunState.unpack(saved.training) if saved and saved.training else RunState()
    if is_pt(path):
        return Resumed(path, run, state, saved)
    tag = run.checkpoint_tag(path) or ""
    seen = WeightsFile(path).seen
    # The .pt is written first. If the .weights file is ahead of it, Darknet has trained it since.
    if tag == "last" and saved and saved.seen >= seen:
        return Resumed(last, run, state, saved)
    number = int(tag) if tag.isdecimal() else 0
    iteration = number if seen and number and seen % number == 0 else 0
    history = state.history.up_to(iteration)
    return Resumed(path, run, RunState(state.overrides, iteration, history=history), None)
