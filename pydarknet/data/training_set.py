"""Augmented samples of a data set, for `train` and for users' own loops."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pydarknet.data.augment import Augmenter, Original, Scene
from pydarknet.data.augment_classes import ClassAugmenter
from pydarknet.data.dataset import Dataset
from pydarknet.data.formats import reader_for
from pydarknet.data.image_cache import ImageCache, Memory
from pydarknet.data.mirroring import without_harmful_mirroring
from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.model.class_matching import match_classes
from pydarknet.model.editing import with_augmentation, with_levels
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.levels import LevelsLike
from pydarknet.network import Network
from pydarknet.util import files, machine


class Scenes:
    """Draws augmented training images from a list of samples, through a cache of decoded images.

    Each depends only on the random generator that is passed in, so runs are reproducible.
    """

    def __init__(
        self, samples: Sequence[Sample], graph: Graph, cache_bytes: int = 0, shared: bool = False
    ) -> None:
        self.samples = samples
        self.graph = graph.for_augmentation()
        self._softened: dict[float, Graph] = {1: self.graph}
        channels = graph.image.channels
        self._cache = ImageCache(
            samples, channels, graph.net.levels, graph.size, cache_bytes, shared
        )

    def draw(
        self, random: np.random.Generator, size: Size, first: int | None = None, strength: float = 1
    ) -> Scene:
        """Make one augmented image of `size`, at an augmentation `strength` where 1 is the cfg's.

        Source images are drawn with replacement, as in Darknet, starting with sample `first` if
        that is given.
        """
        if strength not in self._softened:
            self._softened[strength] = with_augmentation(self.graph, strength)
        waiting = [] if first is None else [first]

        def pick() -> Original:
            number = waiting.pop() if waiting else int(random.integers(len(self.samples)))
            sample = self.samples[number]
            return Original(sample.size, sample.labels, functools.partial(self._cache.read, number))

        kind = Augmenter if self.graph.heads else ClassAugmenter
        return kind(self._softened[strength], size, pick, random).scene()


class TrainingSet(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """A torch dataset of augmented training images and labels, for your own training loop.

    An item is a uint8 RGB image shaped (channels, height, width), and its labels as rows of class,
    centre x, centre y, width and height, in fractions of the image. The augmentation is drawn anew
    each time an item is read. Give `collate` to a DataLoader as `collate_fn`, and its batches are
    what `Network` and `Loss` take. For a classifier, a row's width times its height is its
    class's share of the image.

    Args:
        data: The data set: a .data file, a data.yaml, a COCO .json or a folder.
        network: The network to train. Its cfg sets the image size and the augmentation, and its
            class names set the class ids.
        seed: The random seed of the augmentation. Results do not depend on the number of workers.
        levels: The pixel values that mean black and white in images deeper than 8 bits, or "auto".
    """

    def __init__(
        self,
        data: files.PathLike,
        network: Network,
        seed: int = 0,
        *,
        levels: LevelsLike | None = None,
    ) -> None:
        graph = with_levels(network.graph, levels)
        reader = reader_for(data, classifier=not graph.heads)
        classes = reader.classes() or graph.classes
        dataset = Dataset(reader, ["train"], classes=classes, levels=graph.net.levels)
        class_ids = _class_ids(dataset, network)
        dataset.check()
        samples = [_renumbered(sample, class_ids) for sample in dataset.require("train")]
        graph = without_harmful_mirroring(graph, dataset.names or [])
        self.seed = seed
        self._scenes = Scenes(samples, graph, machine.free_memory() // 10, shared=True)
        self._passes = Memory(8 * len(samples), shared=True)
        """How often each image has been read. It is shared, as workers end with each epoch."""

    def __len__(self) -> int:
        return len(self._scenes.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index = range(len(self))[index]
        passes = self._passes.bytes().view(np.int64)
        random = np.random.default_rng([self.seed, index, passes[index]])
        passes[index] += 1
        scene = self._scenes.draw(random, self._scenes.graph.size, first=index)
        pixels = torch.from_numpy(np.ascontiguousarray(scene.pixels))
        return pixels.permute(2, 0, 1), torch.from_numpy(scene.labels())

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Stack a list of items into a batch of images and one tensor of ground truth.

        The images are floats in 0..1, shaped (images, channels, height, width). The truth has rows
        of image index, class, centre x, centre y, width and height.
        """
        pixels = torch.stack([image.permute(1, 2, 0) for image, _ in items])
        truth = numbered_truth([labels.numpy() for _, labels in items])
        return as_images(pixels), truth


def as_images(pixels: Tensor) -> Tensor:
    """Convert uint8 NHWC pixels to the NCHW floats in 0..1 that a network takes."""
    return pixels.permute(0, 3, 1, 2) / 255


def numbered_truth(labels: Sequence[np.ndarray]) -> Tensor:
    """Join each image's labels into the loss's truth tensor, with the image index as column 0."""
    numbers = np.repeat(np.arange(len(labels), dtype=np.float32), [len(rows) for rows in labels])
    return torch.from_numpy(np.column_stack([numbers, np.concatenate(labels)]))


def _class_ids(dataset: Dataset, network: Network) -> np.ndarray:
    classes = network.graph.classes
    matches: Sequence[int | None] = range(classes)
    if dataset.names:
        matches = match_classes(network.names, classes, dataset.names)
    if None in matches or len(matches) != dataset.classes:
        raise DarknetError(
            f"{dataset.origin} has {dataset.classes} classes, which are not among the {classes} of "
            f"{network.graph.origin}. `pydarknet new --classes {dataset.classes}` adapts a cfg."
        )
    return np.array(matches, np.float32)


def _renumbered(sample: Sample, class_ids: np.ndarray) -> Sample:
    labels = sample.labels.copy()
    labels[:, 0] = class_ids[labels[:, 0].astype(int)]
    return replace(sample, labels=labels)
