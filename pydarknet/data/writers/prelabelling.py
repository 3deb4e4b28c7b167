"""`detect --save-dataset`: images and video frames as a data set, labelled by a model."""

import functools
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from pydarknet.data.samples import Sample
from pydarknet.data.writers.darknet import UNSPLIT, DataYamlWriter
from pydarknet.data.writers.image_files import ImageFile
from pydarknet.inference import outputs
from pydarknet.inference.detections import Detections
from pydarknet.inference.detector import Detector
from pydarknet.inference.scheduling import OnError
from pydarknet.media.sources import Sources
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.util import replacing, writing
from pydarknet.util.background import Background
from pydarknet.util.files import PathLike

log = logging.getLogger(__name__)
_MOST_WAITING = 4
_README = """\
This data set is model-labelled. pydarknet wrote its labels from the detections of {model}.
A model misses some objects and invents others, so correct the labels before you rely on them.
"""


def save_dataset(
    detector: Detector,
    source: Sources,
    out: PathLike,
    *,
    every: int | str | None = None,
    blur: bool = False,
    reconnect: float | None = None,
    on_error: OnError | None = None,
) -> Path:
    """Save images or video frames as a data set that a detector labels, and return its folder.

    The folder is a valid set from its first image on, so Ctrl-C may end the job.

    Args:
        detector: Finds the boxes. The set has its `classes`, numbered in that order.
        source: An image, folder, glob, .txt list, video, camera number or URL, or several.
        out: The folder to write. It must be new or empty.
        every: Take only every Nth frame, or one in so many seconds, as in `"0.5s"`.
        blur: Make what is found unrecognisable in the saved images.
        reconnect: As for `Detector.stream`.
        on_error: As for `Detector.stream`.
    """
    replacing.check_folder(out)
    with prelabelling(Path(out), detector, is_blurred=blur) as save:
        for found in detector.stream(source, on_error, every=every, blur=blur, reconnect=reconnect):
            save(outputs.shown(found))
    return Path(out)


@contextmanager
def prelabelling(
    folder: Path, detector: Detector, is_blurred: bool, group: ProcessGroup | None = None
) -> Iterator[outputs.Sink]:
    """A sink that saves a data set. However it ends, it finishes it and says what was saved."""
    prelabels = Prelabels(folder, detector, is_blurred)
    saved = [prelabels.box_counts]
    try:
        with closing(prelabels):
            yield prelabels
        saved = group.gathered(prelabels.box_counts) if group else saved
    finally:
        if images := sum(map(len, saved)):
            log.info(
                f"Saved {folder}. Images: {images:,}. Boxes: {sum(map(sum, saved)):,}. Its labels "
                "are a model's, so correct them before you train on it."
            )


class Prelabels:
    """A sink that adds each image or frame to a data set, with its detections as the labels."""

    def __init__(self, folder: Path, detector: Detector, is_blurred: bool) -> None:
        self._folder = folder
        self._model = Path(detector.info.origin).name
        self._is_blurred = is_blurred
        kept = list(dict.fromkeys(detector.classes or range(len(detector.names))))
        self._new_ids = np.full(len(detector.names), -1)
        self._new_ids[kept] = range(len(kept))
        self._writer = DataYamlWriter(folder, [detector.names[number] for number in kept], _save)
        self._background = Background()
        self.box_counts: list[int] = []
        """The number of boxes in each image that is saved."""

    def __call__(self, found: Detections) -> None:
        self._background.submit(functools.partial(self._add, found))
        self._background.wait(pending=_MOST_WAITING)

    def close(self) -> None:
        """Wait for every file."""
        self._background.close()
        self._background.wait()

    def _add(self, found: Detections) -> None:
        if not self.box_counts:
            readme = _README.format(model=self._model)
            _save(self._folder / "README.txt", [readme.encode(errors="replace")])
            self._writer.describe({UNSPLIT: []})
        stem = outputs.stem_of(found.source, is_live=found.clock is not None)
        if found.frame is not None:
            stem += f"_frame_{found.frame:06}"
        if found.frame is not None or self._is_blurred:
            image = ImageFile.of_pixels(found.pixels())
        else:
            image = ImageFile.of_file(Path(str(found.source)), found.levels)
        best = outputs.as_labels(found)
        labels = np.column_stack([self._new_ids[best.class_ids], best.relative])
        self._writer.add(UNSPLIT, Sample(Path(stem + image.suffix), labels), image)
        self.box_counts.append(len(labels))


def _save(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a file atomically. Under torchrun, another process may have written the same one."""
    data = b"".join(chunks)
    writing.write_bytes(path, data, replacing.same_bytes(lambda: [data]))
