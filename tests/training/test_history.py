"""The chart of a run, for histories of every shape."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pydarknet.training.history import History

DETECTOR = {"map": 0.5, "ap": 0.3, "precision": 0.6, "recall": 0.4}
RUNS = {
    "one iteration": ([[1, 2, 3]], DETECTOR),
    "no validation": ([[1, 2, 3], [1, 1, 1]], {}),
    "no boxes at first": ([[0, 2, 0], [1, 1, 1]], dict.fromkeys(DETECTOR, 0)),
    "an extra loss that turns negative": ([[1, 2, 3, 1], [1, 1, 1, -5]], DETECTOR),
    "a classifier": ([[0, 0, 2], [0, 0, 0]], {"top1": 1, "top5": 1}),
}


@pytest.mark.charts
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("losses", "scores"), RUNS.values(), ids=RUNS)
def test_chart(losses, scores):
    history = History()
    for iteration, parts in enumerate(losses, 1):
        history.add(iteration, parts, rate=0.001)
    history.set_scores(scores)
    history.write_chart([Path("chart.png")], "run", len(losses))
    pixels = np.asarray(Image.open("chart.png").convert("L"))
    assert pixels.shape == (960 if scores else 600, 1080) and pixels.min() == 0
