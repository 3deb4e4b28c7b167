"""Augmented mini-batches. Each depends only on the seed and its own number, so runs repeat."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pydarknet.data.augment import Augmenter, Scene
from pydarknet.data.dataset import Sample
from pydarknet.errors import DarknetError
from pydarknet.media.images import to_pixels
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size

_TO_RGB = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}


class BatchRequest(NamedTuple):
    """Some of the images of one iteration."""

    iteration: int
    slots: range
    size: Size


class Batch(NamedTuple):
    pixels: Tensor
    """RGB bytes, as image, row, column, channel."""
    truth: Tensor
    """Image, class, centre x, centre y, width and height."""

    def to(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """What `Network` and `Loss` take."""
        pixels, truth = (part.to(device, non_blocking=True) for part in self)
        return pixels.permute(0, 3, 1, 2) / 255, truth


class Batches(Dataset[Batch | DarknetError]):
    """Images are drawn with replacement, as in Darknet, and stay decoded while memory allows."""

    def __init__(
        self, samples: Sequence[Sample], graph: Graph, seed: int = 0, cache_bytes: int = 0
    ) -> None:
        self.samples, self.graph, self.seed = samples, graph, seed
        self._room, self._decoded = cache_bytes, dict[int, np.ndarray]()

    def scene(self, iteration: int, slot: int, size: Size) -> Scene:
        random = np.random.default_rng([self.seed, iteration, slot])

        def pick() -> Scene:
            number = int(random.integers(len(self.samples)))
            return Scene.labelled(self._pixels(number), self.samples[number].labels)

        return Augmenter(self.graph, size, pick, random).scene()

    def __getitem__(self, order: BatchRequest) -> Batch | DarknetError:
        try:
            scenes = [self.scene(order.iteration, slot, order.size) for slot in order.slots]
        except DarknetError as error:
            return error  # Raised in a worker, it would gain a traceback.
        pixels = np.stack([scene.pixels for scene in scenes])
        if (conversion := _TO_RGB.get(pixels.shape[3])) is not None:
            for image in pixels:
                cv2.cvtColor(image, conversion, image)
        truth = [np.insert(scene.labels(), 0, number, 1) for number, scene in enumerate(scenes)]
        return Batch(torch.from_numpy(pixels), torch.from_numpy(np.vstack(truth)))

    def load(
        self, orders: Iterable[BatchRequest], workers: int = 0, pin: bool = False
    ) -> Iterator[Batch]:
        for batch in DataLoader(
            self,
            batch_size=None,
            sampler=orders,
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),
        ):
            if isinstance(batch, DarknetError):
                raise batch
            yield batch

    def _pixels(self, number: int) -> np.ndarray:
        if number in self._decoded:
            return self._decoded[number]
        pixels = to_pixels(self.samples[number].path, self.graph.image.channels)
        if pixels.nbytes <= self._room:
            self._room, self._decoded[number] = self._room - pixels.nbytes, pixels
        return pixels


def _start_worker(_: int) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # The main process saves first, then ends us.
        signal.signal(stop, signal.SIG_IGN)
