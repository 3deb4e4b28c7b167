"""What keeps a GPU busy, shown without one. Reading a `meta` tensor's value raises."""

import re
import threading
from collections import Counter

import cv2
import numpy as np
import pytest
import simulated_cuda
import torch
from conftest import (
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    SMALL,
    assert_same,
    graph_of,
    random_network,
    run_python,
)
from test_detection_on_devices import DETECTOR
from torch.utils._python_dispatch import TorchDispatchMode

from pydarknet import Detector, Loss, Network, train
from pydarknet.data.loader import Batch
from pydarknet.model import formats
from pydarknet.runtime import devices, distributed
from pydarknet.runtime.backend import Backend
from pydarknet.runtime.cuda import graphs
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.runtime.options import RuntimeOptions
from pydarknet.training.step import TrainStep
from pydarknet.zoo.loading import load_graph

META = torch.device("meta")
PICTURE = cv2.imread(str(SHAPES_PICTURE))


class Traffic(TorchDispatchMode):
    """Counts what crosses between the host and the device. A download gives zeros."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        self.counts["operators"] += not operator.is_view
        if operator.overloadpacket.__name__ in ("to", "_to_copy"):
            source = arguments[0]
            targets = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.device)]
            if targets and source.is_meta and targets[0] != META:
                self.counts["downloads"] += 1
                return torch.zeros(source.shape, dtype=source.dtype)
            self.counts["uploads"] += targets == [META] and not source.is_meta
        return operator(*arguments, **keywords)


@pytest.fixture
def on_meta(monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda _=None: META)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["yolov4", "yolov7-tiny", "every layer"])
def test_a_batch_goes_up_once_and_comes_down_once(name, precision, on_meta):
    graph = graph_of(DETECTOR) if name == "every layer" else load_graph(name).resized(64)
    detector = Detector(random_network(graph), precision=precision, letterbox=True)
    with Traffic() as traffic:
        results = detector([PICTURE, PICTURE[:99], PICTURE[:, :50]])
    assert len(results) == 3
    assert (traffic.counts["uploads"], traffic.counts["downloads"]) == (1, 1)


@pytest.mark.parametrize("name", ["yolov3", "yolov4", "yolov7-tiny", SMALL], ids=str)
def test_a_training_step_reads_nothing_until_its_end(name):
    graph = load_graph(name).edited(
        {-1: {"batch": 4, "subdivisions": 2, "width": 64, "height": 64}}
    )
    step = TrainStep(random_network(graph), ProcessGroup(META))
    batch = Batch(torch.zeros(2, 64, 64, 3, dtype=torch.uint8), torch.full((5, 6), 0.5))
    for n in (1, 2):
        with Traffic() as traffic:
            readings = step.backward(n, [batch.to(META), batch.to(META)])
            step.optimizer.step(n)
    assert readings.is_meta and readings.shape == (6,)
    assert (traffic.counts["uploads"], traffic.counts["downloads"]) == (4, 0)


def test_operators_in_the_loss_of_yolov4():
    graph = load_graph("yolov4")
    criterion = Loss(graph)
    heads = [torch.zeros(8, *head.shape, device=META, requires_grad=True) for head in graph.heads]
    for _ in range(2):
        with Traffic() as traffic:
            criterion(heads, torch.zeros(100, 6, device=META)).backward()
    assert traffic.counts["operators"] < 500


def test_the_next_batch_starts_before_this_one_is_awaited(monkeypatch):
    simulated_cuda.install(monkeypatch)
    detector = Detector.load(SHAPES, device="cpu")
    detector.runner.batch = 4
    events = []
    start = detector.runner.start

    def logged(images, fits, criteria, slots):
        wait = start(images, fits, criteria, slots)
        events.append(f"start {len(images)} of {slots}")
        return lambda: events.append("wait") or wait()

    monkeypatch.setattr(detector.runner, "start", logged)
    detector([PICTURE] * 9)
    assert events == ["start 4 of 4", "start 4 of 4", "wait", "start 1 of 4", "wait", "wait"]


@pytest.mark.parametrize(("gigabytes", "batch"), [(80, 16), (16, 4), (1, 1)])
def test_batches_follow_free_memory(gigabytes, batch, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda _: gigabytes * 10**9)
    assert Backend(load_graph("yolov4"), META, RuntimeOptions()).batch_size() == batch


@pytest.mark.parametrize(("brief", "captures"), [(True, 0), (False, 1)])
def test_a_few_photos_skip_the_capture(brief, captures, monkeypatch):
    simulated_cuda.install(monkeypatch)
    made = []
    monkeypatch.setattr(
        torch.cuda, "CUDAGraph", lambda: made.append(simulated_cuda.Graph()) or made[-1]
    )
    detector = Detector.load(SHAPES, device="cpu", brief=brief)
    for image in (PICTURE, PICTURE[:, :400], PICTURE[::-1]):
        detector(image)
    assert len(made) == captures


def test_an_empty_capture_cannot_give_stale_boxes(monkeypatch, detector, caplog):
    simulated_cuda.install(monkeypatch)
    monkeypatch.setattr(simulated_cuda.Graph, "replay", lambda _: None)
    simulated = Detector.load(SHAPES, device="cpu")
    for image in (PICTURE, PICTURE[::-1]):
        assert_same(simulated(image), detector(image))
    assert "the first replay differs" in caplog.text


def test_a_function_that_reads_a_value_is_not_captured(monkeypatch, caplog):
    simulated_cuda.install(monkeypatch)
    replay = graphs.ReplayByShape(lambda x: [x * x.sum().item()], stream=None)
    assert [replay(torch.full((1, 1), x))[0].item() for x in (2.0, 3.0)] == [4, 9]
    assert "cannot capture" in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "backends.fp32_precision = 'ieee'",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high')",
    ],
)
def test_tf32_is_off_inside_and_as_it_was_outside(setting):
    script = f"""
import torch
from torch import backends
from pydarknet.runtime.cuda.flags import without_tf32

def read():
    return [x.fp32_precision for x in (backends.cudnn.conv, backends.cuda.matmul, backends.cudnn)]

{setting}
before = read()
with without_tf32():
    assert "tf32" not in read(), read()
assert read() == before, (read(), before)
"""
    run_python("-c", script)


def test_without_nccl_there_is_gloo(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False, raising=False)
    assert distributed.backend_for(torch.device("cuda")) == "gloo"


def test_the_loop_goes_on_while_checkpoints_are_written_in_order(shapes_data, monkeypatch):
    shapes_data.write_text(shapes_data.read_text() + "saveweights = 2\n")
    save = formats.save
    call = TrainStep.__call__
    has_gone_on = threading.Event()
    written = []

    def slow_save(weights, *target):
        assert has_gone_on.wait(30)
        written.append(weights.seen)
        save(weights, *target)

    def step(self, n, *arguments):
        if n == 4:
            has_gone_on.set()
        return call(self, n, *arguments)

    monkeypatch.setattr(formats, "save", slow_save)
    monkeypatch.setattr(TrainStep, "__call__", step)
    train(shapes_data, SMALL, device="cpu")
    assert written == sorted(written) and set(written) == {8, 16, 24}
    monkeypatch.setattr(formats, "save", save)
    short = train(shapes_data, SMALL, device="cpu", iterations=2, backup="short").network
    early = Network.load(SMALL, "backup/small_2.weights")
    assert np.array_equal(
        early.weights().tensors["0.conv.weight"], short.weights().tensors["0.conv.weight"]
    )


@pytest.mark.slow
def test_the_benchmark_runs():
    small = "--device cpu --half fp32 --size 64 --batch 2 --rounds 1 --no-compile".split()
    printed = run_python(ROOT / "benchmarks/gpu.py", *small).stdout
    errors = re.findall(r"^\| fp32 \|.* (\S+e\S+) \|$", printed, re.MULTILINE)
    assert len(errors) == 3 and max(map(float, errors)) < 1e-4 and "Training yolov4" in printed
