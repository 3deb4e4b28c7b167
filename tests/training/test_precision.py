"""Which precision a run trains in."""

import pytest
import torch
from conftest import SMALL

from pydarknet.runtime import devices
from pydarknet.runtime.cpu import onednn
from pydarknet.training.resuming import RunState
from pydarknet.training.step import TrainStep


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "bf16"),
        ("NVIDIA GeForce RTX 3060", (8, 6), "bf16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16"),
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), "fp32"),
        ("Quadro T1000", (7, 5), "fp32"),
        ("NVIDIA GeForce GTX 1080", (6, 1), "fp32"),
    ],
)
def test_the_fastest_float_of_a_card(name, capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert devices.fastest_float(torch.device("cuda", 0)) == precision


def test_the_recipe_chooses_and_a_resumed_run_keeps_it(shapes_data, cli, monkeypatch):
    used = []
    # The choice is what is tested, so the passes are left out and any CPU will do.
    monkeypatch.setattr(
        TrainStep, "_mini_batch", lambda step, *_: used.append(step.dtype) or torch.ones(4)
    )
    monkeypatch.setattr("pydarknet.training.loop.Loop._measures_now", lambda _: False)

    def run(options, has_bf16=True):
        monkeypatch.setattr(onednn, "has_bf16", lambda: has_bf16)
        said = cli("train", shapes_data, SMALL, "--batch", 2, *options.split()).err
        precision = {torch.float32: "fp32", torch.bfloat16: "bf16"}[used[-1]]
        assert f"in {precision} on cpu" in said
        return precision, "which cpu lacks" in said

    assert run("--iterations 1") == ("fp32", False)
    assert run("--iterations 1 --clear --recipe fast", has_bf16=False) == ("fp32", False)
    assert run("--iterations 2 --resume") == ("fp32", False)
    assert run("--iterations 1 --clear --recipe fast --precision fp32") == ("fp32", False)
    assert run("--iterations 1 --clear --recipe fast") == ("bf16", False)
    assert run("--iterations 2 --resume") == ("bf16", False)
    assert run("--iterations 3 --resume", has_bf16=False) == ("fp32", True)


def test_a_checkpoint_without_a_precision_goes_on_in_fp32():
    stored = {"overrides": {"recipe": "fast"}, "iteration": 1, "history": torch.ones(1, 13)}
    state = RunState.unpack(stored | {"update": {}, "scaler": {}})
    assert state.overrides.precision == "fp32"
