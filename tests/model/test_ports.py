"""The state dicts of other PyTorch ports, built here with those ports' module names."""

import sys
import types
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, SHAPES, SHAPES_PICTURE, assert_same
from torch import nn

from pydarknet import DarknetError, Detector, Network
from pydarknet.model.formats import old_torch

CFG = ROOT / "examples/shapes.cfg"
PORTS = {
    "eriklindernoren": ("conv_{}", "batch_norm_{}", 1e-5),
    "ultralytics": ("Conv2d", "BatchNorm2d", 1e-4),
}


def ported(port):
    """The bundled model, which is a plain row of convolutions, as the port would hold it."""
    conv_name, norm_name, epsilon = PORTS[port]
    model = nn.Module()
    model.module_list = nn.ModuleList()
    for number, block in enumerate(Network.load(SHAPES).blocks[:-1]):
        parts = OrderedDict({conv_name.format(number): block.conv})
        if block.layer.normalized:
            block.norm.eps = epsilon
            parts[norm_name.format(number)] = block.norm
            parts["activation"] = nn.LeakyReLU(0.1)
        model.module_list.append(nn.Sequential(parts))
    return model.eval()


WRAPPINGS = {
    "bare": lambda state: state,
    "DataParallel": lambda state: {f"module.{key}": x for key, x in state.items()},
    "checkpoint": lambda state: {"epoch": 3, "best_fitness": np.array([0.5]), "model": state},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("port", PORTS)
@torch.no_grad()
def test_gives_the_ports_own_outputs(port, wrapping, cli):
    model = ported(port)
    torch.save(
        WRAPPINGS[wrapping](model.state_dict()), "port.pth", _use_new_zipfile_serialization=False
    )
    assert port in cli("convert", CFG, "port.pth", "a.weights").err
    images = torch.rand(1, 3, 128, 192)
    expected = nn.Sequential(*model.module_list)(images)
    torch.testing.assert_close(
        Network.load(CFG, "a.weights")(images)[0], expected, atol=1e-4, rtol=1e-5
    )


def test_our_own_state_dict(detector):
    torch.save(Network.load(SHAPES).state_dict(), "state.pt")
    ours = Detector.load(CFG, "state.pt", names=detector.names)
    assert_same(ours(SHAPES_PICTURE), detector(SHAPES_PICTURE))


def test_a_port_starts_a_fine_tune(cli, shapes_data):
    torch.save(ported("ultralytics").state_dict(), "port.pt")
    cli("new", CFG, "five.cfg", "--classes", 5)
    log = cli("train", shapes_data, "five.cfg", "port.pt", "--iterations", 1, "--batch", 2).err
    assert "Carried over 7 of 7" in log


def test_needs_its_own_cfg():
    torch.save(ported("ultralytics").state_dict(), "port.pt")
    with pytest.raises(DarknetError, match="give its cfg before it"):
        Detector.load("port.pt")
    with pytest.raises(DarknetError, match=r"for 0\.conv\.weight it has .* and the cfg needs"):
        Detector.load(ROOT / "cfg/yolov4-tiny.cfg", "port.pt")


def test_others_are_told_what_they_are(monkeypatch):
    module = types.ModuleType("models.yolo")
    module.Model = type("Model", (), {"__module__": "models.yolo"})
    monkeypatch.setitem(sys.modules, "models", types.ModuleType("models"))
    monkeypatch.setitem(sys.modules, "models.yolo", module)
    others = {
        "YOLOv5.*not Darknet models": {"model": module.Model()},
        "YOLOv5, or a later": {"model.0.conv.weight": torch.zeros(1)},
        "another network's state dict, with fc.weight": {"fc.weight": torch.zeros(1)},
    }
    for message, contents in others.items():
        torch.save(contents, "other.pt")
        with pytest.raises(DarknetError, match=message):
            Detector.load(CFG, "other.pt")


def save_as_before_1_6(contents):
    torch.save(contents, "old.pt", _use_new_zipfile_serialization=False)


def test_an_old_file_gives_the_tensors_that_were_saved():
    whole = torch.randn(4, 6)
    state = {
        "turned": whole.T,
        "part": whole[1:, 2::2],
        "half": whole.half(),
        "parameter": nn.Parameter(whole + 1),
        "count": torch.tensor(7),
        "empty": torch.zeros(0),
    }
    save_as_before_1_6({"score": np.float64(0.5), "optimizer": {"state": state}, "model": state})
    torch.testing.assert_close(old_torch.load("old.pt")["model"], state, atol=0, rtol=0)


def test_an_old_file_runs_no_code():
    class Maker:
        def __reduce__(self):
            return Path.mkdir, (Path("made"),)

    save_as_before_1_6({"model": Maker()})
    with pytest.raises(DarknetError, match="pickled objects"):
        Detector.load(CFG, "old.pt")
    assert not Path("made").exists()


def test_an_old_file_that_is_cut_short():
    save_as_before_1_6(ported("ultralytics").state_dict())
    whole = Path("old.pt").read_bytes()
    for length in (5, 200, 3000, len(whole) - 1):
        Path("old.pt").write_bytes(whole[:length])
        with pytest.raises(DarknetError, match="damaged"):
            Detector.load(CFG, "old.pt")
