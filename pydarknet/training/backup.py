"""The backup folder: a run's files under Darknet's names, and the way back into the run."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights, WeightsFile, is_pt, read_pt
from pydarknet.util import files

log = logging.getLogger(__name__)
_HEADER = "# As trained by pydarknet, with the run's options applied.\n"


class Backup:
    def __init__(self, folder: files.PathLike, cfg: files.PathLike) -> None:
        self.folder, self.name = Path(folder), Path(cfg).name.partition(".")[0] or "model"
        self.cfg, self.names = (self.folder / f"{self.name}.{kind}" for kind in ("cfg", "names"))

    def path(self, tag: object, suffix: str = ".weights") -> Path:
        return self.folder / f"{self.name}_{tag}{suffix}"

    def is_checkpoint(self, weights: files.PathLike) -> bool:
        """Whether the file's name makes it a point to continue this cfg from."""
        return self._is_named(Path(weights), r"_(last|\d+)\.(weights|pt)")

    def latest(self) -> Path | None:
        return next(filter(Path.exists, [self.path("last"), self.path("last", ".pt")]), None)

    def earlier_files(self) -> list[Path]:
        pattern = r"_((last|best|final|ema|\d+)\.(weights|pt)|metrics\.csv|chart\.png)"
        with files.reporting(self.folder):
            found = sorted(self.folder.iterdir()) if self.folder.is_dir() else []
        return [path for path in found if self._is_named(path, pattern)]

    def refuse_earlier_run(self) -> None:
        if earlier := self.earlier_files():
            raise DarknetError(
                f"{self.folder} holds an earlier run, such as {earlier[0].name}. Continue it with "
                "--resume, move it aside with --clear, or choose another --backup."
            )

    def move_aside(self) -> None:
        if not (earlier := self.earlier_files()):
            return
        folders = (self.folder / f"{self.name}-earlier-{n}" for n in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        with files.reporting(aside, "write"):
            aside.mkdir()
            for path in filter(Path.exists, [self.cfg, self.names]):
                (aside / path.name).write_bytes(path.read_bytes())
            for path in earlier:
                path.rename(aside / path.name)
        log.info(f"The earlier run is now in {aside}.")

    def describe(self, graph: Graph, names: Sequence[str]) -> None:
        """Write the cfg and names that the checkpoints need, but never over the user's own."""
        text = graph.cfg.text.removeprefix(_HEADER)
        is_ours = self.cfg.exists() and files.first_bytes(self.cfg).startswith(_HEADER.encode())
        listed = "".join(f"{name}\n" for name in names)
        files.write_text(probe := self.folder / ".writable", text)
        probe.unlink()
        if is_ours or not self.cfg.exists():
            (files.write_text if is_ours else files.write_unless_different)(self.names, listed)
            files.write_text(self.cfg, _HEADER + text)
        else:
            files.write_unless_different(self.cfg, text)
            files.write_unless_different(self.names, listed)

    def _is_named(self, path: Path, ending: str) -> bool:
        return bool(re.fullmatch(re.escape(self.name) + ending, path.name))


def full_state(checkpoint: Path) -> Weights | None:
    """The .pt that belongs to a checkpoint, with the optimiser and the rest, if there is one."""
    if is_pt(checkpoint):
        return read_pt(checkpoint)
    twin = checkpoint.with_name(re.sub(r"_\d+$", "_last", checkpoint.stem) + ".pt")
    if not twin.exists():
        return None
    model, file = read_pt(twin), WeightsFile(checkpoint)
    if model.seen > file.seen and twin.stem == checkpoint.stem:
        return model  # The run was killed between writing the two.
    if model.seen != file.seen or file.layers_held(model.graph) != len(model.graph.layers):
        return None
    tensors = file.read(model.graph).tensors
    return model if all(np.array_equal(tensors[k], v) for k, v in model.tensors.items()) else None
