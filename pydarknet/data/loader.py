"""Loading augmented mini-batches for `train`, optionally in worker processes.

Each image depends only on the seed, its iteration and its place in the batch, so runs are
reproducible.
"""

import pickle
import shutil
import signal
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.reduction import ForkingPickler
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
from pydarknet.util.iterables import ahead

_SHARED_MEMORY = "/dev/shm"
_MOST_AT_ONCE = 32
"""How many batches other workers may put in shared memory just after one checks the free space."""


class BatchRequest(NamedTuple):
    """A request for one mini-batch: its iteration, its images' indices in the batch, and size."""

    iteration: int
    slots: range
    size: Size
    strength: float = 1
    """The strength of the augmentation, where 1 is the cfg's."""


class Batch(NamedTuple):
    """A mini-batch of augmented images and their ground truth, in CPU memory."""

    pixels: Tensor
    """The images as uint8 RGB, shaped (images, height, width, channels)."""
    truth: Tensor
    """The ground truth, as rows of image index, class, centre x, centre y, width and height."""

    def to(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Move the batch to a device, as float NCHW images for `Network` and truth for `Loss`."""
        # On MPS, an upload that does not block can read its source after that is freed.
        non_blocking = device.type == "cuda"
        pixels = self.pixels.to(device, non_blocking=non_blocking)
        return as_images(pixels), self.truth.to(device, non_blocking=non_blocking)


class Batches(Dataset[Batch | DarknetError]):
    """A torch dataset that turns each `BatchRequest` into a mini-batch of augmented images."""

    def __init__(self, scenes: Scenes, seed: int = 0) -> None:
        self.scenes = scenes
        self.seed = seed

    def scene(self, iteration: int, slot: int, size: Size, strength: float = 1) -> Scene:
        """Make the augmented image at index `slot` of an iteration's batch, reproducibly."""
        random = np.random.default_rng([self.seed, iteration, slot])
        return self.scenes.draw(random, size, strength=strength)

    def __getitem__(self, request: BatchRequest) -> Batch | DarknetError:
        width, height = request.size
        shape = len(request.slots), height, width, self.scenes.graph.image.channels
        pixels = np.empty(shape, np.uint8)

        def fill(n: int) -> np.ndarray:
            scene = self.scene(request.iteration, request.slots[n], request.size, request.strength)
            pixels[n] = scene.pixels  # While they are still in the CPU's cache.
            return scene.labels()

        # A worker process has one thread. Without workers, the network's would be idle meanwhile.
        threads = torch.get_num_threads()
        places = range(len(pixels))
        filling = ahead(fill, places, len(places), threads) if threads > 1 else map(fill, places)
        try:
            labels = list(filling)
        except DarknetError as error:
            return error  # Raised in a worker, it would gain a traceback.
        return Batch(torch.from_numpy(pixels), numbered_truth(labels))

    @contextmanager
    def loading(
        self, requests: Iterable[BatchRequest], workers: int = 0, pin: bool = False
    ) -> Iterator[Iterator[Batch]]:
        """A context that yields an iterator of the requested batches, and stops workers on exit."""
        collate: Callable[..., object] = _Shipment if workers else _unchanged
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            pin_memory=pin,
            collate_fn=collate,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),
        )
        with _main_module_hidden():
            batches = iter(loader)
        try:
            yield map(_raised, batches)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker"):
                raise
            raise DarknetError(
                "A process that loads images has died, perhaps for lack of memory. Try fewer "
                "--workers."
            ) from error
        finally:
            if workers:  # At exit, Python would wait for ever for workers that ignore SIGTERM.
                batches._shutdown_workers()  # type: ignore[attr-defined]


class _Shipment:
    """Wraps a batch for transfer from a worker process, and unpickles as the batch itself.

    It is pickled here, since a failure in the queue's own thread would leave the run waiting for
    ever. Shared memory is quickest. Where that is short, as in a container, it goes by pipe.
    """

    def __init__(self, batch: Batch | DarknetError) -> None:
        with suppress(OSError, RuntimeError):
            if isinstance(batch, Batch) and _has_shared_room(batch.pixels.nbytes):
                self._pickled = bytes(ForkingPickler.dumps(batch))
                return
        self._pickled = pickle.dumps(batch)

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._pickled,)


def _has_shared_room(size: int) -> bool:
    """Whether a batch leaves most of Linux's shared memory free. Other processes need it too."""
    if sys.platform != "linux":
        return True
    total, _, free = shutil.disk_usage(_SHARED_MEMORY)
    return free - _MOST_AT_ONCE * size > total / 2


def _unchanged(batch: Batch | DarknetError) -> Batch | DarknetError:
    return batch


def _raised(batch: Batch | DarknetError) -> Batch:
    if isinstance(batch, DarknetError):
        raise batch
    return batch


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Hide `__main__` while workers start, so that spawned ones do not rerun the user's script."""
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
