"""Detection as Darknet does it, on the fast path."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from pydarknet.errors import DarknetError, suggest
from pydarknet.inference import tiling
from pydarknet.inference.detections import Detections
from pydarknet.inference.predictor import Predictor, batched, size_of
from pydarknet.media import sources
from pydarknet.media.fitting import Fit, restore
from pydarknet.media.images import Picture, to_pixels
from pydarknet.media.video import Video
from pydarknet.model.graph import SizeLike, parse_size
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.ops.boxes import nms, to_corners
from pydarknet.ops.decode import Decoder
from pydarknet.util import files

OnError = Callable[[DarknetError], None]


class Detector(Predictor):
    """Finds objects in images. It works on its own copy of the weights, and threads may share it.

    thresh: the score that a box must pass.
    nms: the overlap above which the lower of two boxes of a class goes.
    classes: the names or numbers to keep.
    tile: also search overlapping tiles of this size in the image's pixels; True is the network's.
    letterbox: keep the aspect ratio, or stretch. The default is the cfg's `letter_box`.
    device, precision, calibration, compile: see docs/speed.md.
    brief: start sooner and run slower, for a few images.
    """

    def __init__(
        self,
        model: Weights | Network,
        *,
        thresh: float = 0.25,
        nms: float = 0.45,
        classes: Iterable[str | int] | None = None,
        tile: SizeLike | bool | None = None,
        **options: Any,
    ) -> None:
        graph = model.graph
        if not graph.heads:
            raise DarknetError(f"{graph.cfg.origin} is a classifier. Use `pydarknet classify`.")
        if not (0 <= thresh <= 1 and 0 <= nms <= 1):
            raise DarknetError(f"thresh and nms are from 0 to 1, not {thresh:g} and {nms:g}.")
        self.thresh, self.nms = thresh, nms
        self.tile = graph.size if tile is True else parse_size(tile) if tile else None
        if self.tile and min(self.tile) < tiling.SMALLEST:
            raise DarknetError(f"A tile is at least {tiling.SMALLEST} pixels on each side.")
        self.distance_power = graph.heads[-1].distance_power
        self.nms_in_pixels = False
        """Darknet's `valid` command measures the distance between boxes in pixels."""
        super().__init__(model, **options)
        self.classes = None if classes is None else _class_ids(classes, self.names)
        self.decoder = Decoder(graph).to(self.engine.device)

    @overload
    def __call__(self, images: Picture, *, rgb: bool = False) -> Detections: ...
    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], *, rgb: bool = False
    ) -> list[Detections]: ...
    def __call__(self, images: Any, *, rgb: bool = False) -> Any:
        """Detect in a path, a PIL image or a uint8 BGR array (RGB with `rgb`), or in a list."""
        channels = self.graph.image.channels
        if not isinstance(images, list | tuple):
            return _traced(self._detect([to_pixels(images, channels, rgb)])[0], images)
        decoded = sources.ahead(lambda image: to_pixels(image, channels, rgb), images)
        return list(map(_traced, self._each(decoded, self.engine.batch), images))

    def stream(
        self, source: sources.Sources, on_error: OnError | None = None
    ) -> Iterator[Detections]:
        """Detect in images, folders, globs, lists, videos, cameras and URLs, in bounded memory.

        What cannot be read raises, or is passed to `on_error` and skipped.
        """
        for is_video, group in groupby(sources.expand(source), lambda x: isinstance(x, Video)):
            items: list[Any] = list(group)
            yield from (self._in_videos if is_video else self.in_files)(items, on_error)

    @torch.inference_mode()
    def finish(
        self, maps: Sequence[Tensor], images: Sequence[np.ndarray], fits: Sequence[Fit]
    ) -> list[Detections]:
        """Threshold, decode and suppress what the network made of some images."""
        candidates = self.decoder.candidates(maps, self.graph.size, self.thresh)
        owners, boxes, scores, ids, precedence = candidates
        boxes = to_corners(restore(boxes, owners, fits))
        pixels = boxes * boxes.new_tensor([size_of(image) * 2 for image in images])[owners]
        groups, power = owners * self.graph.classes + ids, self.distance_power
        kept = nms(pixels if self.nms_in_pixels else boxes, scores, groups, self.nms, power)
        parts = owners, pixels, scores, ids, precedence
        owner, *columns = (part[kept].cpu().numpy() for part in parts)
        wanted = np.isfinite(columns[0]).all(1)
        if self.classes is not None:
            wanted &= np.isin(columns[2], self.classes)
        results = []
        for number, image in enumerate(images):
            box, score, class_id, order = (column[wanted & (owner == number)] for column in columns)
            about = self.names, size_of(image), image
            results.append(Detections(box, score, class_id, *about, precedence=order))
        return results

    def _whole(self, images: Sequence[np.ndarray]) -> list[Detections]:
        batch, fits = self.prepare(images)
        return self.finish(self.engine(batch), images, fits)

    def _detect(self, images: Sequence[np.ndarray]) -> list[Detections]:
        found = self._whole(images)
        return list(map(self._with_tiles, found, images)) if self.tile else found

    def _with_tiles(self, whole: Detections, pixels: np.ndarray) -> Detections:
        assert self.tile
        windows = tiling.windows(whole.size, self.tile)
        crops = (pixels[top:bottom, left:right].copy() for left, top, right, bottom in windows)
        parts = (found for some in batched(crops, self.engine.batch) for found in self._whole(some))
        return tiling.merge(whole, windows, parts, self.nms) if len(windows) > 1 else whole

    def _each(self, images: Iterable[np.ndarray], batch: int) -> Iterator[Detections]:
        for some in batched(images, batch):
            yield from self._detect(some)

    def in_files(
        self, paths: Iterable[files.PathLike], on_error: OnError | None = None
    ) -> Iterator[Detections]:
        """Like `stream`, for paths that are known to be single images."""

        def read(path: str) -> tuple[str, np.ndarray | DarknetError]:
            try:
                return path, to_pixels(path, self.graph.image.channels)
            except DarknetError as error:
                return path, error

        for some in batched(sources.ahead(read, map(str, paths)), self.engine.batch):
            good = [pixels for _, pixels in some if isinstance(pixels, np.ndarray)]
            results = self._each(good, len(some))
            for path, pixels in some:
                if isinstance(pixels, DarknetError):
                    (on_error or _raise)(pixels)
                else:
                    found = next(results)
                    found.source = path
                    yield found

    def _in_videos(self, videos: Iterable[Video], on_error: OnError | None) -> Iterator[Detections]:
        for video in videos:
            try:
                yield from self._frames(video)
            except DarknetError as error:
                (on_error or _raise)(error)

    def _frames(self, video: Video) -> Iterator[Detections]:
        for some in batched(video, 1 if video.live else self.engine.batch):
            results = self._detect([to_pixels(x, self.graph.image.channels) for _, x in some])
            for found, (number, frame) in zip(results, some, strict=True):
                found.source, found.frame, found.image = video.name, number, frame
                yield found
        video.check_complete()


def _raise(error: DarknetError) -> None:
    raise error


def _traced(found: Detections, image: Picture) -> Detections:
    """Results for a file keep its path and not its pixels, so that a long list stays small."""
    if isinstance(image, str | Path):
        found.source, found.image = str(image), Path(image).absolute()
    return found


def _class_ids(classes: Iterable[str | int], names: Sequence[str]) -> list[int]:
    ids = []
    for wanted in map(str, [classes] if isinstance(classes, str | int) else classes):
        if wanted in names:
            ids += [number for number, name in enumerate(names) if name == wanted]
        elif wanted.isdecimal() and int(wanted) < len(names):
            ids.append(int(wanted))
        else:
            raise DarknetError(f"The model has no class {wanted}.{suggest(wanted, names)}")
    return ids
