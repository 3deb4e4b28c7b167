"""A user's own section types in loader workers, resumed runs and the inference engine."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    SHAPES,
    engine_of,
    graph_of,
    posix_only,
    random_network,
    run_python,
    same,
    slow,
)

from pydarknet import Network, train
from pydarknet.model.layers import SECTIONS
from pydarknet.model.layers.convolution import Convolutional

OWN = ROOT / "tests/fixtures/own_layers.py"
BRIEFLY = {"iterations": 3, "batch": 2, "size": 64}


@pytest.fixture(autouse=True)
def own_sections():
    builtin = set(SECTIONS)
    runpy.run_path(str(OWN))  # No other process could import these classes.
    yield
    for name in set(SECTIONS) - builtin:
        del SECTIONS[name]


def cfg_with(sections, before="# 5"):
    Path("own.cfg").write_text((ROOT / "examples/shapes.cfg").read_text().replace(before, sections))
    return "own.cfg"


@pytest.mark.parametrize("recipe", ["darknet", slow("fast")])
def test_a_resumed_run_ends_as_an_unbroken_one(shapes_data, recipe):
    options = {"recipe": recipe, "lr": 0.01, **BRIEFLY}
    cfg = cfg_with("[mixer]")
    whole = train(shapes_data, cfg, SHAPES, backup="a", **options)
    paused = train(shapes_data, cfg, SHAPES, backup="b", callback=lambda _: True, **options)
    resumed = train(shapes_data, cfg, backup="b", resume=True)
    assert same(whole.weights, resumed.weights)
    early, late = (run.network.blocks[5] for run in (paused, resumed))
    assert early.gain != late.gain and torch.equal(early.fixed, late.fixed)
    assert (early.body[1].running_mean != late.body[1].running_mean).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", [pytest.param("fork", marks=posix_only), "spawn"])
def test_workers_need_no_code_of_the_users(shapes_data, method):
    cfg = cfg_with("[mixer]")
    start = f"import multiprocessing, pydarknet; multiprocessing.set_start_method({method!r})"
    call = f"pydarknet.train('set', 'own.cfg', recipe='fast', workers=1, threads=1, **{BRIEFLY})"
    Path("script.py").write_text(f"{OWN.read_text()}\n{start}\n{call}\n")
    run_python("script.py")
    alone = train(shapes_data, cfg, recipe="fast", backup="a", workers=0, threads=1, **BRIEFLY)
    (written,) = {*Path().glob("**/own_final.weights")} - {alone.weights}
    assert same(written, alone.weights)


def test_a_layer_before_a_head_keeps_its_own_start(shapes_data):
    cfg = cfg_with("[mixer]", before="# 7")
    first = train(shapes_data, cfg, SHAPES, backup="a", lr=1e-9, seed=1, **BRIEFLY)
    second = train(shapes_data, cfg, "a", backup="b", lr=1e-9, seed=2, **BRIEFLY)
    assert torch.equal(first.network.blocks[7].order, second.network.blocks[7].order)
    assert Network.load("b").blocks[7].gain.item() == pytest.approx(0.1)


def test_the_engine_runs_a_subclass_of_a_built_in_section():
    class Doubled(Convolutional, names="doubled"):
        def forward(self, block, x):
            return 2 * super().forward(block, x)

    layers = "[conv] filters=16 [doubled] filters=16 [shortcut] from=0 [conv] filters=4"
    network = random_network(graph_of(layers))
    images = torch.rand(1, 3, 32, 32)
    (output,) = engine_of(network.weights(), "cpu")(images)
    np.testing.assert_allclose(output, network(images)[0].detach(), atol=1e-5)
