"""The user's own term of the loss."""

import csv
import logging

import numpy as np
import pytest
import torch
from conftest import SMALL, random_network, same

from pydarknet import DarknetError, train
from pydarknet.model.cfg import NET
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.training.step import TrainStep
from pydarknet.zoo.loading import load_graph

SHORT = {"iterations": 3, "batch": 4}


def quiet(heads, truth):
    return sum(head.square().mean() for head in heads)


@pytest.mark.parametrize("subdivisions", [1, 2])
def test_the_term_has_a_weight_of_one(subdivisions):
    graph = load_graph(SMALL).edited({NET: {"batch": 4, "subdivisions": subdivisions}})
    images = torch.rand(4, 3, *graph.size[::-1])
    batches = [(part, torch.zeros(0, 6)) for part in images.chunk(subdivisions)]

    def bias_gradient(extra_loss):
        group = ProcessGroup(torch.device("cpu"))
        step = TrainStep(random_network(graph), group, extra_loss=extra_loss)
        step.backward(1, batches)
        return step.optimizer.parameters[f"{graph.heads[0].index - 1}.conv.bias"].grad

    added = bias_gradient(lambda heads, _: 3 * heads[0][:, 0].mean()) - bias_gradient(None)
    np.testing.assert_allclose(added, [3] + [0] * (len(added) - 1), atol=1e-3)


def test_the_term_is_shown_and_must_be_given_again_to_resume(shapes_data, caplog):
    caplog.set_level(logging.INFO)
    seen = []
    whole = train(shapes_data, SMALL, extra_loss=quiet, callback=seen.append, backup="a", **SHORT)
    assert whole.best_scores and ", extra " in caplog.text
    assert seen[0].losses["extra"] > 0
    assert seen[0].loss == pytest.approx(sum(seen[0].losses.values()))
    with open("a/small_metrics.csv") as file:
        logged = [float(row["extra"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx([x.losses["extra"] for x in seen], rel=1e-4)

    train(shapes_data, SMALL, extra_loss=quiet, callback=lambda _: True, **SHORT)
    with pytest.raises(DarknetError, match="trained with an extra_loss"):
        train(shapes_data, SMALL, resume=True)
    assert same(train(shapes_data, SMALL, resume=True, extra_loss=quiet).weights, whole.weights)


@pytest.mark.parametrize(
    ("extra_loss", "message"),
    [
        (0.5, "must be a function"),
        (lambda heads, _: heads[0].mean().item(), "not float"),
        (lambda heads, _: heads[0].mean((1, 2, 3)), "not a tensor of shape"),
        (lambda heads, _: heads[0].detach().mean(), "no gradient"),
    ],
)
def test_a_term_that_cannot_train_is_refused(extra_loss, message, shapes_data):
    with pytest.raises(DarknetError, match=message):
        train(shapes_data, SMALL, extra_loss=extra_loss, subdivisions=1, **SHORT)
