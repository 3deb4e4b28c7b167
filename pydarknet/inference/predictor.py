"""What detectors and classifiers share: loading a model, reading images for it, and pickling."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Unpack

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.inference.calibration import calibrated
from pydarknet.inference.inputs import Input
from pydarknet.inference.runners import Runner, runner_for
from pydarknet.media import images, sources
from pydarknet.media.images import Picture, size_of
from pydarknet.model.formats.onnx_metadata import is_onnx
from pydarknet.model.graph import SizeLike
from pydarknet.model.levels import Levels, LevelsLike, parse_levels
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.ops.resize import Fit, fit_for
from pydarknet.runtime import devices
from pydarknet.runtime.onnx_runtime import OnnxModel
from pydarknet.runtime.options import RuntimeKeywords, RuntimeOptions
from pydarknet.util import files
from pydarknet.zoo.loading import Names, checked_names, load_weights

Loaded = Weights | OnnxModel
"""A model that has been read into memory, and is treated as immutable."""
Model = files.PathLike | Network | Loaded
"""A cfg, a .pt or .onnx file, a run's backup folder, a catalogue name, or a `Network`."""
_OTHER_KIND = {
    True: "detector. Use `pydarknet detect`, or Detector",
    False: "classifier. Use `pydarknet classify`, or Classifier",
}


class PredictorKeywords(RuntimeKeywords, total=False):
    """The keywords that detectors and classifiers share."""

    names: Names | None
    size: SizeLike | None
    levels: LevelsLike | None
    calibration: sources.Sources | None


class Predictor:
    """The base of `Detector` and `Classifier`: a model ready to run, with its preprocessing.

    A pickle or a deep copy holds the weights and the options, and sets itself up anew.
    """

    _is_detector: ClassVar[bool]

    def __init__(
        self,
        model: Model,
        weights: files.PathLike | None = None,
        *,
        names: Names | None = None,
        size: SizeLike | None = None,
        letterbox: bool | None = None,
        levels: LevelsLike | None = None,
        calibration: sources.Sources | None = None,
        **runtime: Unpack[RuntimeKeywords],
    ) -> None:
        self._options = RuntimeOptions(**runtime)
        # To save memory, a brief job keeps no plain copy of weights that it can read again.
        may_reread = self._options.brief and isinstance(model, str | os.PathLike)
        stamps = _Files.of(model, weights) if may_reread else None
        loaded = load_model(model, weights, names, size)
        info = loaded.info
        if info.is_detector != self._is_detector:
            raise DarknetError(f"{info.origin} is a {_OTHER_KIND[info.is_detector]} in Python.")
        self.info = replace(
            info,
            letterbox=info.letterbox if letterbox is None else letterbox,
            levels=info.levels if levels is None else parse_levels(levels),
        )
        """The model's input size, channels, preprocessing and class names."""
        if calibration is not None:
            loaded = self._calibrated(loaded, calibration)
        self._model = loaded
        self._files = stamps if isinstance(loaded, Weights) else None
        self.runner: Runner = runner_for(loaded, self.info, self._options, self._files is not None)

    @classmethod
    def load[**P, Made](cls: Callable[P, Made], *arguments: P.args, **options: P.kwargs) -> Made:
        """Load a model. This is an alias of the constructor, and takes the same arguments."""
        return cls(*arguments, **options)

    @property
    def names(self) -> list[str]:
        """The class names. It can be set to a list of names, or to a file of them."""
        return self.info.names

    @names.setter
    def names(self, names: Names) -> None:
        listed = checked_names(names, self.info.classes, self.info.origin)
        self.info = replace(self.info, names=listed)

    @property
    def levels(self) -> Levels | None:
        """The black and white levels with which images deeper than 8 bits are converted."""
        return self.info.levels

    def read(self, image: Picture, rgb: bool = False) -> np.ndarray:
        """Decode `image` to the uint8 array that the model is given: grey, BGR or BGRA.

        It is not resized. `rgb` says that an input array is RGB rather than BGR.
        """
        return images.to_pixels(image, self.info.channels, rgb=rgb, levels=self.levels)

    def _read_file(self, path: files.PathLike) -> Input | DarknetError:
        """Decode an image file. An error is returned, so that the rest of its batch still runs."""
        try:
            return Input.of(path, self.read(path))
        except DarknetError as error:
            return error

    def _fit(self, pixels: np.ndarray) -> Fit:
        return fit_for(self.info, size_of(pixels))

    def _calibrated(self, loaded: Loaded, source: sources.Sources) -> Weights:
        if self._options.precision != "int8" or isinstance(loaded, OnnxModel):
            raise DarknetError("--calibration is for the precision int8, and not for ONNX files.")
        devices.float_type("int8", devices.choose_device(self._options.device))  # Before the wait.
        return calibrated(loaded, source, self.info)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "runner"}
        if self._files and isinstance(self._model, Weights):
            state |= {"_model": replace(self._model, tensors=self._files.tensors()), "_files": None}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.runner = runner_for(self._model, self.info, self._options)


def load_model(
    model: Model,
    weights: files.PathLike | None = None,
    names: Names | None = None,
    size: SizeLike | None = None,
) -> Loaded:
    """Read a MODEL, with other names or another input size if they are given."""
    if isinstance(model, str | os.PathLike):
        if is_onnx(model) and weights is None:
            return OnnxModel.read(model, names, size)
        return load_weights(model, weights, names=names, size=size)
    if weights is not None or not isinstance(model, Network | Weights | OnnxModel):
        raise DarknetError(
            "Expected a Network, or a path: a cfg with its weights, a .pt or .onnx file, a run's "
            f"folder or a catalogue name. Got {type(model).__name__}."
        )
    if isinstance(model, OnnxModel):
        return model
    loaded = model.weights().copy() if isinstance(model, Network) else model  # It may train on.
    graph = loaded.graph.resized(size)
    listed = loaded.names if names is None else checked_names(names, graph.classes, graph.origin)
    return replace(loaded, graph=graph, names=listed)


@dataclass(frozen=True)
class _Files:
    """A model's file paths, with fingerprints that show whether the files have since changed."""

    paths: list[Any]
    stamps: list[object]

    @classmethod
    def of(cls, *model: Any) -> "_Files":
        paths = [os.path.abspath(x) if x and os.path.exists(x) else x for x in model]
        return cls(paths, [x and files.stamp(x) for x in paths])

    def tensors(self) -> dict[str, np.ndarray]:
        """Read the weights from disk again. It is an error if the files have changed."""
        if self != self.of(*self.paths):
            raise DarknetError(
                f"{self.paths[1] or self.paths[0]} has changed, and a model that was loaded with "
                "brief=True keeps no copy of its weights to pickle."
            )
        return load_weights(*self.paths).tensors
