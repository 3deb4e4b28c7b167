"""The fast path against the plain network."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import SHAPES, SHAPES_PICTURE, assert_same, graph_of, random_network, run_python

from pydarknet import DarknetError, Detector, Network, evaluate
from pydarknet.runtime import devices
from pydarknet.runtime.cpu import cpu_backend, onednn, selection
from pydarknet.runtime.cpu.bottlenecks import InvertedResidual
from pydarknet.runtime.cpu.int8 import Int8Conv
from pydarknet.runtime.cpu.kernels import LOGISTIC, MISH, SWISH, load_kernels
from pydarknet.runtime.cpu.memory import dense
from pydarknet.runtime.engine import Engine
from pydarknet.runtime.portable import FoldedConv, fold
from pydarknet.util import files

CPU = torch.device("cpu")
needs_kernels = pytest.mark.usefixtures("kernels")


def require(precision):
    if reason := devices.why_unavailable(precision, CPU):
        pytest.skip(reason)


@needs_kernels
@pytest.mark.parametrize("way", selection.ALGORITHMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("seed", "threads"), list(enumerate([1, 2, 3, 7, 2] * 2)), indirect=["threads"]
)
@torch.no_grad()
def test_each_way_to_convolve(way, dtype, seed, threads):
    require("bf16" if dtype == torch.bfloat16 else "fp32")
    random = np.random.default_rng(seed)
    height, width, channels, filters = random.integers(1, [20, 20, 70, 70]).tolist()
    kind, options = selection.ALGORITHMS[way]
    keys = "size=3 stride=2" if "polyphase" in way else "size=3"
    if way == "pointwise":
        keys = "size=1"
    elif way in ("depthwise", "windowed"):
        keys = f"size={seed % 4 * 2 + 1} stride={seed % 3 + 1}"
        channels = channels // 4 + 1 if way == "windowed" else filters
        keys += f" groups={filters}" if way == "depthwise" else ""
    elif way != "torch":
        channels, filters = (16 * random.integers(1, 7, 2)).tolist()
    activation = ["leaky", "mish", "swish", "linear", "relu", "logistic"][seed % 6]
    layer = f"[conv] filters={filters} {keys} pad=1 batch_normalize=1 activation={activation}"
    network = random_network(graph_of(layer, f"width={width} height={height} channels={channels}"))
    block = network.blocks[0]
    if not kind.accepts(block.layer, dtype, **options):
        assert way == "bf16 2" and dtype == torch.float32
        pytest.skip("this algorithm is for bf16")
    weight, bias = fold(block.layer, network.weights().tensors)
    conv = kind(block.layer, weight, bias, dtype, load_kernels(), **options)
    x = (3 * torch.randn(seed % 3 + 1, channels, height, width)).to(dtype)
    expected = block(x.float())
    residual = torch.randn_like(expected).to(dtype) if seed % 2 else None
    expected += 0 if residual is None else residual
    rounding = 2e-5 if dtype == torch.float32 else 0.02
    assert (conv(x, residual) - expected).abs().max() <= rounding * expected.abs().max()

    if getattr(conv, "only_kernels", False):  # Between parts of wider maps, and nowhere else.
        wide_in, wide_out = (
            dense(F.pad(y, (0, 0, 0, 0, 5, 3), value=7)) for y in (x, 0 * expected)
        )
        conv(wide_in[:, 5:-3], residual, out=wide_out[:, 5:-3])
        assert (wide_out[:, 5:-3] - expected).abs().max() <= rounding * expected.abs().max()
        assert (wide_out[:, :5] == 7).all() and (wide_out[:, -3:] == 7).all()


@needs_kernels
def test_kernels_for_avx2():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    check = "from pydarknet.runtime.cpu.kernels import library; print(library.BLOCK)"
    assert run_python("-c", check, env=os.environ | older).stdout == "6\n"
    ways = f"{__file__}::test_each_way_to_convolve"
    run_python("-m", "pytest", ways, "-k", "fp32", env=os.environ | older)


@needs_kernels
def test_activations_hold_at_extremes():
    x = torch.tensor([-1e20, -200, -30, -5, -1e-8, 0, 1e-8, 1, 5, 19, 21, 50, 200, 1e6, 1e12, 1e30])
    for code, function in {MISH: F.mish, SWISH: F.silu, LOGISTIC: F.sigmoid}.items():
        out = x.clone()
        load_kernels().activate(x=out, size=16, activation=code, residual=0)
        torch.testing.assert_close(out, function(x), rtol=1e-6, atol=1e-9)


@needs_kernels
@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@torch.no_grad()
def test_one_launch_replays_for_any_batch_size_and_caller(threads):
    unit = (
        "[conv] filters=24 activation=leaky [conv] filters=24 groups=24 size=3 pad=1 "
        "activation=mish [maxpool] size=3 [conv] filters=8 activation=linear [shortcut] from=-5 "
        "[route] layers=-1,-4 [upsample] [maxpool] stride=2 [route] layers=-1 groups=4 group_id=1 "
    )
    layers = "[conv] filters=8 size=3 pad=1 " + unit * 3
    network = random_network(graph_of(layers, "width=13 height=9 channels=8"))
    engine = Engine(network.weights(), "cpu")
    assert len(engine._network.parts) == 1
    batches = [torch.randn(count, 8, height, 13) for count in (2, 1, 3) * 4 for height in (9, 12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(engine, batches))
    for images, result in zip(batches, results, strict=True):
        torch.testing.assert_close(result, network(images), rtol=1e-4, atol=1e-4)


@needs_kernels
@pytest.mark.parametrize(("seed", "threads"), list(enumerate([1, 2, 3] * 4)), indirect=["threads"])
@torch.no_grad()
def test_inverted_residuals_are_one_kernel(seed, threads):
    random = np.random.default_rng(seed)
    width, height, narrow, extra = random.integers(1, [30, 30, 20, 60]).tolist()
    wide = narrow + extra
    stride = seed % 2 + 1
    layers = (
        f"[conv] filters={wide} activation=mish [conv] filters={wide} groups={wide} pad=1 "
        f"size={seed % 3 * 2 + 1} stride={stride} activation=leaky [conv] filters={narrow} "
        + ("[shortcut] from=0" if stride == 1 else "")
    )
    net = f"width={width} height={height} channels={narrow}"
    network = random_network(graph_of(f"[maxpool] {layers}", net))
    engine = Engine(network.weights(), "cpu")
    assert isinstance(engine.modules.blocks[3], InvertedResidual)
    images = torch.randn(2, narrow, height, width)
    torch.testing.assert_close(engine(images), network(images), rtol=1e-5, atol=1e-5)


def test_portable_path(monkeypatch, detector):
    monkeypatch.setattr(onednn, "available", lambda: False)
    monkeypatch.setattr(cpu_backend, "load_kernels", lambda: None)
    portable = Detector.load(SHAPES, device="cpu")
    assert portable.engine.modules.blocks[0].conv.func is F.conv2d
    assert_same(portable(SHAPES_PICTURE), detector(SHAPES_PICTURE))


@needs_kernels
def test_other_cpus_get_the_kernels_by_timing_once(monkeypatch, detector):
    monkeypatch.setattr(onednn, "available", lambda: False)
    monkeypatch.setattr(onednn, "is_x86", lambda: False)
    timed = []
    monkeypatch.setattr(selection, "_fastest", lambda _, usual, x: timed.append(usual) or usual)
    for _ in range(2):
        ours = Detector.load(SHAPES, device="cpu")
        assert_same(ours(SHAPES_PICTURE), detector(SHAPES_PICTURE))
        assert 0 < len(timed) <= 7 and ours.engine.modules.blocks[0].only_kernels


@needs_kernels
def test_transformed_weights_stay_within_a_quarter_of_free_memory(monkeypatch, tiny):
    def megabytes(free):
        monkeypatch.setattr(selection.machine, "free_memory", lambda: free)
        blocks = Detector.load(*tiny, device="cpu").engine.modules.blocks
        return sum(x.weights.nbytes for x in blocks if hasattr(x, "weights")) / 1e6

    plain = 24.3
    assert megabytes(120e6) < plain + 30 < megabytes(8e9)


def test_callers_autocast_does_not_reach_the_weights():
    with torch.autocast("cpu", torch.bfloat16):
        built_inside = Detector.load(SHAPES, device="cpu", size="384x256")
    assert_same(built_inside(SHAPES_PICTURE), Detector.load(SHAPES, size="384x256")(SHAPES_PICTURE))


def test_the_original_is_untouched_and_independent():
    network = Network.load(SHAPES).train()
    images = torch.rand(1, 3, 128, 192)
    before = {key: value.clone() for key, value in network.state_dict().items()}
    engine = Engine(network.weights(), "cpu")
    (first,) = engine(images)
    assert network.training and all(
        torch.equal(before[k], v) for k, v in network.state_dict().items()
    )
    for parameter in network.parameters():
        parameter.data.zero_()
    kept = first.clone()
    engine(1 - images)
    assert torch.equal(first, kept) and torch.equal(engine(images)[0], kept)


@needs_kernels
def test_compile_measures_once(monkeypatch, detector):
    assert_same(
        Detector.load(SHAPES, compile=True, device="cpu")(SHAPES_PICTURE), detector(SHAPES_PICTURE)
    )
    (cache,) = files.cache_folder().iterdir()
    assert json.loads(cache.read_text())
    monkeypatch.setattr(selection, "_fastest", None)
    assert_same(
        Detector.load(SHAPES, compile=True, device="cpu")(SHAPES_PICTURE), detector(SHAPES_PICTURE)
    )


@pytest.mark.parametrize(("precision", "allowed"), [("bf16", 0.003), ("int8", 0.01)])
def test_lower_precisions_keep_accuracy(precision, allowed, shared, tiny, cli):
    require(precision)
    cli("convert", *tiny, "a.pt", "--calibration", shared / "data/coco/calibration")
    detector = Detector.load("a.pt", precision=precision, device="cpu")
    assert evaluate(shared / "data/coco/coco.data", detector).map > 0.4424 - allowed

    def is_lowered(module):
        if precision == "int8":
            return isinstance(module, Int8Conv)
        return isinstance(module, FoldedConv) and module.dtype == torch.bfloat16

    lowered = filter(is_lowered, detector.engine.modules.modules())
    assert sum(module.layer.flops() for module in lowered) > 0.75 * detector.graph.flops
    images = torch.rand(1, 3, 416, 416)
    ours = detector.engine(images)[0]
    exact = Network.load("a.pt")(images)[0]
    assert 1e-3 < (ours - exact).norm() / exact.norm() < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16", "device": "cpu"}, "for GPUs"),
        ({"precision": "fp8"}, "one of fp32"),
        ({"precision": "int8", "device": "cpu"}, "int8"),
        ({"calibration": SHAPES_PICTURE}, "int8"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": "tpu"}, "cpu, mps, cuda"),
    ],
)
def test_nothing_falls_back_silently(options, message):
    with pytest.raises(DarknetError, match=message):
        Detector.load(SHAPES, **options)


def test_benchmark_command(cli):
    output = cli("benchmark", SHAPES, "--runs", 1, "--device", "cpu")
    *stages, total, _ = map(float, output.out.split("fp32")[1].split()[:5])
    assert sum(stages) == pytest.approx(total, abs=0.02) and "No fp16" in output.err
