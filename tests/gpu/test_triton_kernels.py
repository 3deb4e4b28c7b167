"""Our Triton kernels beside torch in float64: on a GPU, and in Triton's interpreter on the CPU."""

import os
import random
from types import SimpleNamespace

import pytest
import torch
from conftest import CUDA, ROOT, graph_of, random_network, run_python

from pydarknet.model.layers.activations import SLOPES
from pydarknet.runtime.cuda import triton_choice
from pydarknet.runtime.options import RuntimeOptions
from pydarknet.runtime.portable import fold

triton_backend = pytest.importorskip("pydarknet.runtime.cuda.triton_backend")
ACTIVATIONS = [*SLOPES, "mish", "swish", "logistic", "relu6"]
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def random_map(draw, images, shape):
    """A map in either layout, or a slice of one, as a route with groups gives."""
    channels, height, width = shape
    layout = draw.choice([torch.channels_last, torch.channels_last, torch.contiguous_format])
    spare = draw.choice([0, 0, 16])
    x = 3 * torch.randn(images, channels + spare, height, width)
    return x.contiguous(memory_format=layout), slice(spare, None)


def random_case(seed, section):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    channels = draw.choice([1, 3, 24, 32, 80])
    net = f"width={draw.randint(7, 20)} height={draw.randint(7, 20)} channels=3"
    strides = f"stride_x={draw.randint(1, 3)} stride_y={draw.randint(1, 2)}"
    graph = graph_of(f"[conv] filters={channels} {section(draw)} {strides}", net)
    return draw, random_network(graph, seed), graph.layers[1]


def check_convolution(seed, device, dtype):
    def section(draw):
        window = draw.choice(["1", "3 pad=1", "3 pad=1 dilation=2", "2", "5 padding=1"])
        activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
        filters = draw.choice([5, 32, 64, 150])
        return f"[conv] filters={filters} size={window} batch_normalize=1 activation={activation}"

    draw, network, layer = random_case(seed, section)
    x, kept = random_map(draw, 2, layer.inputs[0])
    residual, added = random_map(draw, 2, layer.shape)
    module = triton_backend.FusedConv(layer, *fold(layer, network.weights().tensors), dtype, dtype)
    inputs = [x.to(device, dtype)[:, kept], residual.to(device, dtype)[:, added]][: 1 + seed % 2]
    ours = module.to(device)(*inputs).cpu()
    with torch.no_grad():
        expected = network.blocks[1].double()(x[:, kept].double())
    if len(inputs) == 2:
        expected += residual[:, added]
    assert (ours - expected).norm() <= TOLERANCES[dtype] * expected.norm(), seed


def check_max_pool(seed, device, dtype):
    def section(draw):
        return f"[maxpool] size={draw.choice(['2', '3', '5', '3 padding=0', '4 padding=1'])}"

    draw, network, layer = random_case(seed, section)
    x, kept = random_map(draw, 2, layer.inputs[0])
    x = (x - 5).to(dtype)  # So that padding with zeros would show.
    ours = triton_backend.PaddedMaxPool(layer)(x.to(device)[:, kept])
    assert torch.equal(ours.cpu(), network.blocks[1](x[:, kept])), seed


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("check", [check_convolution, check_max_pool])
def test_random_layers_on_a_gpu(check, dtype, device):
    if not triton_choice.triton_works(torch.device(device, 0)):
        pytest.skip("needs a card that Triton runs on")
    for seed in range(len(ACTIVATIONS)):
        check(seed, device, dtype)


def test_random_layers_in_the_interpreter():
    """Triton chooses its interpreter when it is imported, so this needs a process of its own."""
    settings = {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    assert run_python(__file__, env=os.environ | settings).stdout == "checked\n"


@pytest.mark.parametrize(
    ("capability", "options", "expected"),
    [
        ((9, 0), {}, True),
        ((9, 0), {"compile": True}, True),
        ((9, 0), {"brief": True}, False),
        ((8, 9), {}, False),
        ((8, 9), {"precision": "fp16"}, True),
        ((8, 9), {"precision": "fp16", "compile": True}, False),
        ((7, 5), {"precision": "fp16"}, False),
    ],
)
def test_which_cards_and_options_get_the_kernels(capability, options, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(triton_choice, "_run_trial", lambda _: None)
    monkeypatch.setattr(triton_choice, "triton_works", triton_choice.triton_works.__wrapped__)
    device = torch.device("cuda:0")
    assert triton_choice.prefers_triton(device, RuntimeOptions(**options)) == expected


def test_a_failed_trial_is_explained_and_leaves_the_work_to_cudnn(monkeypatch, caplog):
    def without_compiler(_device):
        raise RuntimeError("Failed to find C compiler.\nMore about that.")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(triton_choice, "_run_trial", without_compiler)
    assert not triton_choice.triton_works.__wrapped__(torch.device("cuda:0"))
    assert caplog.messages[0].endswith("Triton failed: Failed to find C compiler.")


if __name__ == "__main__":
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=3)
    for seed in range(2 * len(ACTIVATIONS)):
        check_convolution(seed, "cpu", torch.float32)
    for seed in range(6):
        check_max_pool(seed, "cpu", torch.float32)
    print("checked")
