"""`info --plot`."""

import itertools
from pathlib import Path

import pytest
from conftest import SMALL

from pydarknet.media import diagram
from pydarknet.zoo.loading import load_graph


@pytest.mark.parametrize("name", ["yolov4", "yolov7-tiny"])
def test_every_link_is_drawn_clear_of_the_boxes(name):
    graph = load_graph(name)
    layout = diagram._Layout(graph)
    links = {(source, x.index) for x in graph.layers[1:] for source in x.sources}
    assert {*layout.steps, *layout.jumps} == links
    boxes = [layout.place(x.index) for x in graph.layers]
    for link in layout.jumps:
        for corners in itertools.pairwise(layout.path(link)):
            xs, ys = zip(*corners, strict=True)
            for x, y in boxes:
                is_beside = max(xs) <= x or min(xs) >= x + diagram._BOX_WIDTH
                assert is_beside or max(ys) < y - 0.5 or min(ys) > y + 0.5


def test_the_picture_has_each_shape_and_spares_other_files(cli):
    cli("info", SMALL, "--plot", "a.svg")
    text = Path("a.svg").read_text()
    assert all(f"<!-- {layer.shape} -->" in text for layer in load_graph(SMALL).layers)
    Path("mine.svg").write_text("<svg/>")
    assert "not one of our" in cli("info", SMALL, "--plot", "mine.svg", status=1).err
