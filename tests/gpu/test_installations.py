"""People whose card and torch do not go together, and what reaches the operators of a Mac."""

import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SHAPES, SHAPES_PICTURE, SMALL, posix_only, random_network
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pydarknet import DarknetError, Detector, Loss, TrainingSet, train
from pydarknet.runtime import compiling, devices
from pydarknet.runtime.cuda import installation
from pydarknet.training import loss
from pydarknet.zoo.loading import load_graph

PYPI_BUILD = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives this machine a card, as its driver and as torch see it."""

    def install(listing, cuda, capability=None, built=PYPI_BUILD):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{listing}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("PYDARKNET_DEVICE")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(devices, "_warned", set())
        monkeypatch.setattr(torch, "__version__", "2.13.0")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        answers = {
            "is_available": capability is not None,
            "device_count": 1,
            "current_device": 0,
            "get_device_capability": capability,
            "get_device_name": listing.partition(",")[0],
            "get_arch_list": built,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return install


@posix_only
@pytest.mark.parametrize(
    ("card", "cause", "remedy"),
    [
        (("RTX 4070, 581.29, 8.9", None), "built without CUDA", "torch==2.13.0+cu130"),
        (("GTX 1060, 581.29, 6.1", None), "built without CUDA", "torch==2.13.0+cu126"),
        (("GTX 1080, 580.95, 6.1", "13.0", (6, 1)), "no kernels for your GTX 1080", "+cu126"),
        (("RTX 3090, 550.54.15, 8.6", "13.0"), "newer driver than 550", "+cu126"),
        (("RTX 5090, 572.16, 12.0", "13.0"), "newer driver than 572", "driver to 580"),
        (("Tesla K80, 470.82", "13.0"), "newer driver than 470", "driver to 528"),
    ],
)
def test_a_card_that_torch_cannot_use(card, cause, remedy, machine, cli):
    machine(*card)
    printed = cli("detect", SHAPES, SHAPES_PICTURE, "--no-save")
    assert "2 square" in printed.out and printed.err.count("Using the CPU") == 1
    assert cause in printed.err and remedy in printed.err and sys.executable in printed.err
    assert remedy in cli("detect", SHAPES, SHAPES_PICTURE, "--device", "cuda", status=1).err


@posix_only
@pytest.mark.parametrize(
    ("capability", "built"),
    [((8, 9), PYPI_BUILD), ((13, 0), ["compute_120"]), ((9, 0), ["gfx90a"])],
)
def test_a_card_that_torch_can_use(capability, built, machine, caplog):
    machine("card", "13.0", capability, built)
    assert devices.choose_device() == torch.device("cuda:0") and not caplog.records


@posix_only
def test_a_hidden_card_goes_unmentioned(machine, monkeypatch, caplog):
    machine("RTX 4070, 581.29, 8.9", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device().type == "cpu" and not caplog.records


def test_the_advice_is_the_readmes():
    assert f"torch=={installation._TORCH}+cu126" in (ROOT / "README.md").read_text("utf-8")


def test_compile_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(DarknetError, match="needs Triton"):
        compiling.require_compiler(torch.device("cuda:0"))


def test_a_compiler_that_fails(shapes_data, monkeypatch):
    def backend(*_):
        raise OSError("no C++ compiler")

    compile = torch.compile
    graphs = []
    compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    if not graphs:
        pytest.skip("torch.compile does nothing here")
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    monkeypatch.setattr(loss, "_compiled", loss._compiled.__wrapped__)  # No other test gets it.
    with pytest.raises(DarknetError, match="leave --compile out"):
        train(shapes_data, SMALL, compile=True)


class Layouts(TorchDispatchMode):
    """Notes the operands of the operators that MPS has misread."""

    def __init__(self):
        super().__init__()
        self.seen = set()
        self.strided = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        if any(part in name for part in ("conv2d", "convolution", "batch_norm", "pool")):
            self.seen.add(name)
            tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
            if not all(x.is_contiguous() for x in tensors):
                self.strided.add(name)
        if (
            name in ("to", "_to_copy")
            and arguments[0].is_meta
            and "cpu" in str(arguments[1:]) + str(keywords)
        ):
            return torch.zeros(arguments[0].shape)
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("count", [1, 2])
def test_detection_gives_a_mac_only_contiguous_tensors(count, monkeypatch):
    """`meta` takes the same path as `mps`: that of any device but a CPU or CUDA."""
    monkeypatch.setattr(devices, "choose_device", lambda _=None: torch.device("meta"))
    detector = Detector(random_network(load_graph("yolov4-tiny").resized(64)))
    with Layouts() as layouts:
        detector([SHAPES_PICTURE] * count)
    assert layouts.seen and not layouts.strided


def test_a_plain_network_gives_a_mac_only_contiguous_tensors(shapes_data):
    """As in pruning, and in users' own loops, whose images come channels-last."""
    Path("set/shapes.names").write_text("person\ncar\ndog")
    network = random_network(load_graph("yolov4-tiny").resized(64))
    network.names = ["person", "car", "dog", *map(str, range(77))]
    samples = TrainingSet(shapes_data, network)
    images, truth = samples.collate([samples[0], samples[1]])
    assert not images.is_contiguous()
    network.to("meta").train()
    with Layouts() as layouts:
        Loss(network)(network(images.to("meta")), truth.to("meta")).backward()
    assert "convolution_backward" in layouts.seen and not layouts.strided
