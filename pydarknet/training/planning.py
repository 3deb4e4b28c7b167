"""From the options, the data and the device to a run's recipe."""

import math
from dataclasses import replace

from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.model.cfg import NET
from pydarknet.model.graph import Graph
from pydarknet.runtime.devices import float_type
from pydarknet.training import fast
from pydarknet.training.distributed import ProcessGroup
from pydarknet.training.memory import Footprint
from pydarknet.training.overrides import Overrides, effective_graph
from pydarknet.training.recipe import Recipe


def completed(
    overrides: Overrides,
    given: Graph,
    samples: list[Sample],
    epochs: float | None,
    is_pretrained: bool,
) -> Overrides:
    """With what depends on the size of the data."""
    is_fast = overrides.recipe == "fast"
    if is_fast:
        overrides = overrides.over(Overrides(batch=fast.BATCH, recipe="fast"))
    brief = replace(overrides, iterations=1)
    batch = effective_graph(given, given.classes, brief, quiet=True).net.batch
    if epochs:
        overrides = replace(overrides, iterations=math.ceil(epochs * len(samples) / batch))
    if is_fast:
        length = overrides.iterations or fast.usual_length(len(samples), batch, is_pretrained)
        lr = overrides.lr or fast.usual_rate(samples, batch, length, is_pretrained)
        overrides = replace(overrides, iterations=length, lr=lr)
    return overrides


def recipe_for(given: Graph, classes: int, overrides: Overrides, images: int) -> Recipe:
    """The recipe that the options ask for, on the cfg as it will be trained."""
    last = max((layer.index for layer in given.layers if layer.stored()), default=0)
    if (overrides.freeze or 0) > last:
        raise DarknetError(f"--freeze leaves nothing to train: for {given.origin}, {last} at most.")
    kind = fast.FastRecipe if overrides.recipe == "fast" else Recipe
    return kind(effective_graph(given, classes, overrides), overrides, images)


def fitted(recipe: Recipe, group: ProcessGroup, precision: str) -> tuple[Recipe, Footprint]:
    """With as many subdivisions as the device's memory calls for."""
    dtype = float_type(precision, group.device)
    fitting = group.most(Footprint(recipe, group, dtype).subdivisions_that_fit())
    if fitting != recipe.graph.net.subdivisions:
        graph = recipe.graph.edited({NET: {"subdivisions": fitting}})
        recipe = type(recipe)(graph, replace(recipe.overrides, subdivisions=fitting), recipe.images)
    return recipe, Footprint(recipe, group, dtype)
