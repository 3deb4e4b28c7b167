"""`train`'s mini-batches. Each depends only on the seed and its own number, so runs repeat."""

import shutil
import signal
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pydarknet.data.augment import Scene
from pydarknet.data.training_set import Scenes, as_images, numbered_truth
from pydarknet.errors import DarknetError
from pydarknet.model.layers import Size
from pydarknet.util import interrupts

_BATCHES_PER_WORKER = 3
"""Two wait, and one is being made."""


class BatchRequest(NamedTuple):
    """Some of the images of one iteration."""

    iteration: int
    slots: range
    size: Size
    strength: float = 1
    """Of the augmentation, where 1 is the cfg's."""


class Batch(NamedTuple):
    """A mini-batch on the host."""

    pixels: Tensor
    """RGB bytes, as image, row, column, channel."""
    truth: Tensor
    """Image, class, centre x, centre y, width and height."""

    def to(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """What `Network` and `Loss` take."""
        # On MPS, an upload that does not block can read its source after that is freed.
        non_blocking = device.type == "cuda"
        pixels = self.pixels.to(device, non_blocking=non_blocking)
        return as_images(pixels), self.truth.to(device, non_blocking=non_blocking)


class Batches(Dataset[Batch | DarknetError]):
    """Answers requests with augmented images."""

    def __init__(self, scenes: Scenes, seed: int = 0) -> None:
        self.scenes = scenes
        self.seed = seed

    def scene(self, iteration: int, slot: int, size: Size, strength: float = 1) -> Scene:
        """One image of one iteration."""
        random = np.random.default_rng([self.seed, iteration, slot])
        return self.scenes.draw(random, size, strength=strength)

    def __getitem__(self, request: BatchRequest) -> Batch | DarknetError:
        width, height = request.size
        shape = len(request.slots), height, width, self.scenes.graph.image.channels
        pixels = np.empty(shape, np.uint8)
        labels = []
        try:
            for place, slot in zip(pixels, request.slots, strict=True):
                scene = self.scene(request.iteration, slot, request.size, request.strength)
                place[:] = scene.pixels  # While they are still in the CPU's cache.
                labels.append(scene.labels())
        except DarknetError as error:
            return error  # Raised in a worker, it would gain a traceback.
        return Batch(torch.from_numpy(pixels), numbered_truth(labels))

    @contextmanager
    def loading(
        self, requests: Iterable[BatchRequest], workers: int = 0, pin: bool = False
    ) -> Iterator[Iterator[Batch]]:
        """The batches in order. However the block ends, its workers end with it."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),
        )
        with _main_module_hidden():
            batches = iter(loader)
        try:
            yield map(_raised, batches)
        finally:
            if workers:  # At exit, Python would wait for ever for workers that ignore SIGTERM.
                batches._shutdown_workers()  # type: ignore[attr-defined]


def workers_that_fit(workers: int, batch_bytes: int) -> int:
    """On Linux, batches travel through /dev/shm, of which a container may have only 64 MB."""
    with suppress(OSError):
        return min(
            workers, shutil.disk_usage("/dev/shm").free // (_BATCHES_PER_WORKER * batch_bytes)
        )
    return workers


def _raised(batch: Batch | DarknetError) -> Batch:
    if isinstance(batch, DarknetError):
        raise batch
    return batch


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """A spawned worker would run the caller's script again. Ours need nothing from it."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # The workers already fill the cores.
    for number in interrupts.SIGNALS:  # The main process saves first, then ends us.
        signal.signal(number, signal.SIG_IGN)
