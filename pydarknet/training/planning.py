"""Planning a training run: its samples, class names and recipe, from the cfg, options and data."""

import logging
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from pydarknet.data.dataset import Dataset, lack_of
from pydarknet.data.design import advice
from pydarknet.data.formats.reader import Reader
from pydarknet.data.mirroring import without_harmful_mirroring
from pydarknet.data.samples import Sample, all_labels
from pydarknet.errors import DarknetError, first_few
from pydarknet.model.class_matching import is_same_class, match_classes
from pydarknet.model.graph import Graph
from pydarknet.model.weights import Weights, numbered_names
from pydarknet.runtime.devices import why_unavailable
from pydarknet.training.fast import FastRecipe
from pydarknet.training.overrides import Overrides
from pydarknet.training.recipe import Recipe

log = logging.getLogger(__name__)
RecipeName = Literal["darknet", "fast"]
_RECIPES = {kind.name: kind for kind in (Recipe, FastRecipe)}


class Plan(NamedTuple):
    """A training run's recipe, class names, and training and validation samples."""

    recipe: Recipe
    names: list[str]
    samples: list[Sample]
    """The training images."""
    validation: list[Sample]
    """The validation images. The list is empty if they have no ground truth."""


def make_plan(
    reader: Reader,
    given: Graph,
    overrides: Overrides,
    epochs: float | None,
    is_pretrained: bool,
    only: list[str] | None = None,
) -> Plan:
    """Read and check the data, and have the chosen recipe plan its run on it.

    `only` names the data's classes to train on, if not all.
    """
    kind = _recipe_kind(overrides)
    if overrides.always_validates is None:
        overrides = replace(overrides, always_validates=kind.always_validates)
    if overrides.keeps_groups is None:
        overrides = replace(overrides, keeps_groups=True)
    classes = reader.classes() or given.classes
    dataset = Dataset(
        reader,
        ["train", "valid"],
        classes=classes,
        levels=overrides.levels or given.net.levels,
        holds_out=reader.holds_out or overrides.always_validates,
        keeps_groups=bool(overrides.keeps_groups),
    )
    dataset.check()
    names = dataset.names or numbered_names(classes)
    samples = dataset.require("train")
    validation = dataset.splits.get("valid", [])
    if only:
        kept = [number for number, name in enumerate(names) if name in only]
        samples = [_with_only(sample, kept) for sample in samples]
        validation = [_with_only(sample, kept) for sample in validation]
        names, classes = only, len(only)
    if not len(all_labels(samples)):
        which = " of the new classes" if only else ""
        raise DarknetError(f"{dataset.origin} has no boxes{which} to learn from.")

    given = without_harmful_mirroring(given, names)
    recipe = kind.plan(
        given, classes, overrides, samples, epochs=epochs, is_pretrained=is_pretrained
    )
    if remedy := advice(recipe.graph, samples, dataset.origin):
        log.warning(remedy)
    return Plan(recipe, names, samples, _validation(dataset, validation))


def choose_precision(asked: str | None, overrides: Overrides, device: torch.device) -> str:
    """The precision that was asked for, or else the resumed run's, or else the recipe's."""
    usual = _recipe_kind(overrides).usual_precision(device)
    precision = overrides.precision or usual
    if not asked and why_unavailable(precision, device):
        log.warning(f"The run was in {precision}, which {device} lacks, so it goes on in {usual}.")
        return usual
    return precision


def warn_of_forgetting(source: Weights, plan: Plan) -> None:
    """Warn of the data's classes that the pretrained weights know, but no training image has."""
    known = source.names or []
    present = set(all_labels(plan.samples)[:, 0].astype(int).tolist())
    matches = match_classes(known, len(known), plan.names)
    forgotten = [
        name
        for number, (name, match) in enumerate(zip(plan.names, matches, strict=True))
        if number not in present and match is not None and is_same_class(name, known[match])
    ]
    if forgotten and source.is_whole:
        log.warning(
            "The weights know these classes, but no training image has them, so they will be "
            "forgotten. To keep them, add labelled images of them, or use --add-classes."
            + first_few(forgotten)
        )


def _recipe_kind(overrides: Overrides) -> type[Recipe]:
    kind = _RECIPES.get(overrides.recipe or Recipe.name)
    if kind is None:
        raise DarknetError(f"A recipe is {' or '.join(_RECIPES)}, not {overrides.recipe}.")
    return kind


def _with_only(sample: Sample, classes: list[int]) -> Sample:
    """The sample with the labels of some classes, given in rising order, and numbered from 0."""
    changes = {}
    for field in ("labels", "difficult", "crowds"):
        if (labels := getattr(sample, field)) is not None:
            kept = labels[np.isin(labels[:, 0], classes)]
            kept[:, 0] = np.searchsorted(classes, kept[:, 0])
            changes[field] = kept
    return replace(sample, **changes)


def _validation(dataset: Dataset, samples: list[Sample]) -> list[Sample]:
    if len(all_labels(samples)):
        return samples
    cause = f"{dataset.origin} has no validation boxes."
    if "valid" not in dataset.splits:
        cause = lack_of(dataset.reader, "valid")
    log.warning(
        f"{cause} So accuracy is not measured, no _best weights are chosen, and the run goes to "
        "its end."
    )
    return []
