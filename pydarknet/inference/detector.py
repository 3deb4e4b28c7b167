"""`Detector`: object detection in images and video, with Darknet's resizing and NMS."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Unpack, overload

import numpy as np
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.inference import inputs, scheduling, tiling
from pydarknet.inference.criteria import Criteria
from pydarknet.inference.detections import Detections
from pydarknet.inference.heatmaps import GradCam
from pydarknet.inference.inputs import Input, PictureBatch
from pydarknet.inference.predictor import Model, Predictor, PredictorKeywords
from pydarknet.inference.runners import Started
from pydarknet.inference.scheduling import OnError
from pydarknet.inference.streaming import Stream
from pydarknet.inference.thresholds import Classes, Thresh, Thresholds, class_numbers
from pydarknet.media.images import Picture
from pydarknet.media.sampling import Every
from pydarknet.media.sources import Sources, expand
from pydarknet.model.graph import SizeLike
from pydarknet.model.layers import Size
from pydarknet.model.layers.heads import NMS, THRESH
from pydarknet.ops.boxes import Rect
from pydarknet.runtime.cpu import threads
from pydarknet.runtime.onnx_runtime import OnnxModel
from pydarknet.util.files import PathLike


class DetectorKeywords(PredictorKeywords, total=False):
    """A detector's keywords besides `thresh`, for the functions that pass them on."""

    nms: float | None
    classes: Classes | None
    tile: SizeLike | bool | None
    letterbox: bool | None


class Detector(Predictor):
    """Finds objects in images. It works on its own copy of the weights, and threads may share it.

    Args:
        model: A cfg, a .pt or .onnx file, a run's backup folder, a catalogue name, or a `Network`.
        weights: The weights file, if `model` is a cfg.
        thresh: The score that a detection must exceed. The default is 0.25. Classes can have their
            own, as in `{"dog": 0.5}` or `"0.3,dog=0.5"`.
        nms: The IoU above which NMS drops the lower of two boxes of a class. The default is 0.45.
        classes: The names or numbers of the classes to keep.
        tile: Also search overlapping tiles of this size in pixels. True means the network's size.
        letterbox: Pad to keep the aspect ratio, or else stretch. The default is the cfg's.
        names: The class names, or a file of them.
        size: The network's input size, in place of the cfg's: 416, "640x384" or (640, 384).
        levels: The (black, white) pixel values of images deeper than 8 bits, or "auto" for each
            image's own minimum and maximum.
        calibration: Typical images to measure int8 ranges on: a folder, a glob or a list.
        threads: The most CPU cores to use. The default is all that torch and the container allow.
        device: cpu, mps, cuda or cuda:N. The default is the fastest that is present.
        precision: The number format to run in: fp32 (the default), bf16, fp16 or int8.
        compile: Compile the network: it starts slower, and then runs faster.
        brief: Optimise for a few images: start sooner and use less memory, but run slower.
    """

    _is_detector = True

    def __init__(
        self,
        model: Model,
        weights: PathLike | None = None,
        *,
        thresh: Thresh | None = None,
        nms: float | None = None,
        classes: Classes | None = None,
        tile: SizeLike | bool | None = None,
        letterbox: bool | None = None,
        **options: Unpack[PredictorKeywords],
    ) -> None:
        Criteria(
            Thresholds.parse(thresh, 0).usual, nms or 0
        )  # Refuses bad values before the slow part.
        super().__init__(model, weights, letterbox=letterbox, **options)
        usual = (self._model.limits if isinstance(self._model, OnnxModel) else None) or {}
        self._usual_thresh = usual.get("thresh", THRESH)
        self.thresh: Thresh = self._usual_thresh if thresh is None else thresh
        """The score that a detection must exceed, for all classes or for each."""
        self.nms = usual.get("nms", NMS) if nms is None else nms
        """The IoU above which NMS drops the lower of two boxes of a class."""
        self.classes = classes
        self.tile = tile
        self.criteria()  # Refuses a threshold for a class that the model lacks.

    @property
    def classes(self) -> tuple[int, ...] | None:
        """The numbers of the classes that are kept, or None for all. It can be set to names."""
        return self._classes

    @classes.setter
    def classes(self, classes: Classes | None) -> None:
        self._classes = None if classes is None else class_numbers(classes, self.names)

    @property
    def tile(self) -> Size | None:
        """The width and height of the tiles that are also searched, or None without tiling."""
        return self._tile

    @tile.setter
    def tile(self, tile: SizeLike | bool | None) -> None:
        self._tile = tiling.tile_size(tile, self.info.size)

    @overload
    def __call__(
        self,
        images: Picture,
        *,
        rgb: bool = False,
        thresh: Thresh | None = None,
        nms: float | None = None,
        classes: Classes | None = None,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        images: PictureBatch,
        *,
        rgb: bool = False,
        thresh: Thresh | None = None,
        nms: float | None = None,
        classes: Classes | None = None,
    ) -> list[Detections]: ...

    def __call__(
        self,
        images: Picture | PictureBatch,
        *,
        rgb: bool = False,
        thresh: Thresh | None = None,
        nms: float | None = None,
        classes: Classes | None = None,
    ) -> Detections | list[Detections]:
        """Detect objects in one image, or in a batch, which gives a list of results.

        Args:
            images: A path, encoded bytes, an open file, a PIL image or a uint8 array; a list of
                those; or an NCHW tensor of RGB images, as uint8 or as floats in 0..1.
            rgb: Whether NumPy arrays are RGB rather than BGR.
            thresh: The score threshold, for this call only.
            nms: The IoU threshold of NMS, for this call only.
            classes: The names or numbers of the classes to keep, for this call only.
        """
        criteria = self.criteria(thresh=thresh, nms=nms, classes=classes)
        if isinstance(images, Tensor):
            return self(
                inputs.from_tensor(images), rgb=True, thresh=thresh, nms=nms, classes=classes
            )

        def read(image: Picture) -> Input:
            return Input.of(image, self.read(image, rgb))

        if isinstance(images, list | tuple):
            return list(self._each(criteria, read, images))
        wait = self._start(criteria, [read(images)], slots=1)
        return wait()[0]

    def stream(
        self,
        source: Sources,
        on_error: OnError | None = None,
        *,
        thresh: Thresh | None = None,
        nms: float | None = None,
        classes: Classes | None = None,
        reconnect: float | None = None,
        every: int | str | None = None,
        track: bool = False,
        blur: bool = False,
        heatmap: bool = False,
        keep_pixels: bool = False,
    ) -> Iterator[Detections]:
        """Yield the detections in each image or video frame of some sources, in bounded memory.

        Files come first, in order. Then cameras and URLs run together, each with its newest frame.

        Args:
            source: An image, folder, glob, .txt list, video, camera number or URL, or several.
            on_error: Is given the error for each input that cannot be read, which is then skipped.
                Without it, the error is raised.
            thresh: The score threshold, for this call only.
            nms: The IoU threshold of NMS, for this call only.
            classes: The names or numbers of the classes to keep, for this call only.
            reconnect: Give up once every live source has been down for so many seconds. The
                default is 60.
            every: Take only every Nth frame, or one in so many seconds, as in `"0.5s"`.
            track: Follow objects through each video, and give their `track_ids`.
            blur: Blur what is found in each result's image, and so in all that is made from it.
            heatmap: Give each result a `heatmap`, as `with_heatmap` does.
            keep_pixels: Have a file's result hold its pixels, so that drawing need not decode it
                again. Otherwise it holds the path, and a long list of results stays small.
        """
        criteria = self.criteria(thresh=thresh, nms=nms, classes=classes)
        interval = Every.parse(every)
        add_heatmap = self._heatmap_adder() if heatmap else None
        keep_pixels = keep_pixels or blur or heatmap
        stream = Stream(self, criteria, on_error, reconnect, interval, track, keep_pixels)
        for found in stream.results(expand(source)):
            found = add_heatmap(found) if add_heatmap else found
            yield found.blurred() if blur else found

    def with_heatmap(self, found: Detections) -> Detections:
        """A copy of this detector's result with its Grad-CAM as `heatmap`, which `draw` shows.

        For the map of some detections alone, select them first, as in `found[:1]`.
        """
        return self._heatmap_adder()(found)

    def in_files(
        self,
        paths: Iterable[PathLike],
        criteria: Criteria,
        on_error: OnError | None = None,
        keep_pixels: bool = False,
    ) -> Iterator[Detections]:
        """Yield the detections in each image file, without expanding folders or globs.

        Args:
            paths: The image files.
            criteria: The thresholds and class filter, from the `criteria` method.
            on_error: As for `stream`.
            keep_pixels: As for `stream`.
        """

        def read(path: PathLike) -> Input | DarknetError:
            item = self._read_file(path)
            return item.keeping_pixels() if keep_pixels and isinstance(item, Input) else item

        return self._each(criteria, read, paths, on_error)

    def in_frames(
        self, frames: Iterable[Input | DarknetError], criteria: Criteria, on_error: OnError | None
    ) -> Iterator[Detections]:
        """Like `in_files`, for frames that are decoded already."""
        return self._each(criteria, lambda frame: frame, frames, on_error)

    def criteria(
        self,
        *,
        thresh: Thresh | None = None,
        nms: float | None = None,
        classes: Classes | None = None,
    ) -> Criteria:
        """Bundle the detector's `thresh`, `nms` and `classes`, overridden by any given here."""
        thresholds = Thresholds.parse(self.thresh, self._usual_thresh)
        if thresh is not None:
            thresholds = Thresholds.parse(thresh, thresholds.usual)
        return Criteria(
            thresh=thresholds.lowest,
            class_thresholds=thresholds.of_each(self.names) if thresholds.by_class else None,
            nms=self.nms if nms is None else nms,
            names=self.names,
            class_ids=self.classes if classes is None else class_numbers(classes, self.names),
            distance_power=self.info.distance_power,
        )

    def _heatmap_adder(self) -> Callable[[Detections], Detections]:
        if isinstance(self._model, OnnxModel):
            raise DarknetError(
                f"A heat map needs gradients, which {self.info.origin} cannot give. Use the model "
                "that it was exported from."
            )
        if self.tile:
            raise DarknetError("A heat map shows one pass over the image, so it takes no --tile.")
        tensors = self._files.tensors() if self._files else self._model.tensors
        grad_cam = GradCam(replace(self._model, tensors=tensors))

        def add(found: Detections) -> Detections:
            if found.image is None:
                raise DarknetError("These detections have no image to make a heat map of.")
            pixels = self.read(found.image)
            with threads.limited(self.runner.threads):
                return replace(found, heatmap=grad_cam(found, pixels, self._fit(pixels)))

        return add

    def _each[T](
        self,
        criteria: Criteria,
        read: scheduling.Read[T],
        items: Iterable[T],
        on_error: OnError | None = None,
    ) -> Iterator[Detections]:
        """Read and detect in many images."""
        start = functools.partial(self._start, criteria)
        results = scheduling.each_result(self.runner, start, read, items)
        return scheduling.handled(results, on_error)

    def _start(self, criteria: Criteria, batch: Sequence[Input], slots: int) -> Started:
        wait = self._start_views(criteria, batch, slots)

        def finish() -> list[Detections]:
            results = []
            for item, found in zip(batch, wait(), strict=True):
                if self.tile:
                    found = self._with_tiles(found, item.pixels, criteria)
                found.image = item.image
                found.source = item.source
                found.frame = item.frame
                found.time = item.time
                found.clock = item.clock
                found.levels = self.levels
                results.append(found)
            return results

        return finish

    def _start_views(self, criteria: Criteria, views: Sequence[Input], slots: int) -> Started:
        images = [view.pixels for view in views]
        return self.runner.start(images, list(map(self._fit, images)), criteria, slots)

    def _with_tiles(self, whole: Detections, pixels: np.ndarray, criteria: Criteria) -> Detections:
        assert self.tile
        windows = tiling.windows(whole.size, self.tile)
        if len(windows) == 1:
            return whole

        def read(window: Rect) -> Input:
            left, top, right, bottom = window
            return Input(pixels[top:bottom, left:right], pixels)

        start = functools.partial(self._start_views, criteria)
        parts = scheduling.handled(scheduling.each_result(self.runner, start, read, windows))
        return tiling.merge(whole, windows, list(parts), criteria.nms)
