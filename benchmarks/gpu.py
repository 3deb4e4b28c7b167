"""Detection and training on a GPU, beside plain eager torch. It makes its own weights and data."""

import argparse
import itertools
import runpy
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from common import ROOT, dataset, interleaved, markdown, speedup, timed

sys.path.insert(0, str(ROOT))  # It runs without an installation.

from pydarknet import Detector, Loss, Network, TrainingSet
from pydarknet.data.loader import Batches, BatchRequest
from pydarknet.data.training_set import Scenes
from pydarknet.ops.decode import Decoder
from pydarknet.ops.resize import Fit, network_input
from pydarknet.runtime import devices, engine
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.training.step import TrainStep
from pydarknet.util import machine

PICTURE = cv2.resize(cv2.imread(str(ROOT / "examples/shapes.jpg")), (640, 480))
BOXES = 30


def made_up(name, size):
    """Random weights, with statistics that suit the picture, which find a few dozen boxes in it."""
    torch.manual_seed(0)
    network = Network.load(ROOT / f"cfg/{name}.cfg", size=size)
    images = network_input([PICTURE], [Fit.stretch((640, 480), network.graph.size)])
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.data.fill_(0.2)  # A deep random network is otherwise chaotic.
    with torch.no_grad():
        network.train()(images)
        for head, x in zip(network.graph.heads, network.eval()(images), strict=True):
            objectness = head.rows(x)[..., 4].flatten()
            bias = network.blocks[head.index - 1].conv.bias.view(len(head.slots), -1)
            bias[:, 4] -= objectness.topk(min(BOXES, len(objectness))).values[-1] + 1.1
            bias[:, 5] += 10
            bias[:, 6:] -= 10
    return network.copy(), images


def finished(device, function, *arguments):
    function(*arguments)
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def detectors(network, options, may_compile):
    def detector(precision, compile=False):
        return Detector(network, device=options.device, precision=precision, compile=compile)

    modes = {}
    for precision in ("fp32", options.half):
        modes[precision] = detector(precision)
        with mock.patch.object(engine, "prefers_triton", return_value=False):
            modes[f"{precision} by cuDNN"] = detector(precision)
    if options.compile and may_compile:
        modes[f"{options.half} compiled"] = detector(options.half, compile=True)
    return modes


def detection(name, options):
    device = options.device
    network, images = made_up(name, options.size)
    with torch.no_grad():
        scores = Decoder(network.graph)(network(images), network.graph.size).scores
    plain = torch.inference_mode()(network.copy().to(device))
    contenders = {"plain forward": timed(finished, device, plain, images.contiguous().to(device))}
    errors = {}
    for mode, detector in detectors(network, options, may_compile=name == "yolov4").items():
        errors[mode] = f"{abs(detector(PICTURE, thresh=0.2).scores[0] - scores.max().item()):.1e}"
        contenders[mode] = timed(detector, PICTURE)
        if not mode.endswith("compiled"):
            count = 4 * detector.runner.batch
            batch = timed(detector, [PICTURE] * count)
            contenders[f"{mode} in batches"] = lambda batch=batch, count=count: batch() / count
    laps = interleaved(contenders, options.rounds, seconds=0)
    rows = []
    for mode, times in laps.items():
        seconds = statistics.median(times)
        ratio = f"{speedup(laps, mode, 'plain forward'):.2f}"
        rows.append(
            [mode, f"{1000 * seconds:.2f}", f"{1 / seconds:.0f}", ratio, errors.get(mode, "")]
        )
    markdown([name, "ms per image", "Images/s", "To plain", "Best score, off the CPU's by"], rows)


def busy_share(iteration):
    """How much of a few iterations' time the GPU spends in kernels and copies."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds = sum(iteration() for _ in range(3))
    return sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / seconds


def training(options, folder):
    device = options.device
    example = runpy.run_path(str(ROOT / "examples/train_shapes.py"))
    data = example["write_data_set"](folder, train=256, valid=1)
    data.write_text("train = train")
    network, _ = made_up("yolov4", options.size)
    recipe = {"batch": options.batch, "subdivisions": 1, "burn_in": 0, "learning_rate": 1e-6}
    graph = network.graph.edited({-1: recipe})
    workers = machine.cores() // 2

    plain_network = network.copy().to(device).train()
    samples = TrainingSet(data, plain_network)
    loader = torch.utils.data.DataLoader(
        samples,
        batch_sampler=np.random.default_rng(0).integers(256, size=(9999, options.batch)).tolist(),
        collate_fn=samples.collate,
        num_workers=workers,
    )
    plain_batches = iter(loader)
    criterion = Loss(plain_network)
    optimizer = torch.optim.SGD(plain_network.parameters(), 1e-6, momentum=0.9, weight_decay=5e-4)

    def plain():
        images, truth = next(plain_batches)
        optimizer.zero_grad()
        loss = criterion(plain_network(images.contiguous().to(device)), truth)
        loss.backward()
        optimizer.step()
        loss.item()

    scenes = Scenes(dataset(data, "train").samples, graph, cache_bytes=1 << 30, shared=True)
    requests = (BatchRequest(n, range(options.batch), graph.size) for n in itertools.count())
    with Batches(scenes).loading(requests, workers, pin=device.type == "cuda") as batches:
        contenders = {"plain": timed(finished, device, plain)}
        for precision in dict.fromkeys(["fp32", options.half]):
            copy = Network(replace(network.weights().copy(), graph=graph))
            step = TrainStep(copy, ProcessGroup(device), precision)
            contenders[precision] = timed(
                finished, device, lambda step=step: step(1, [next(batches).to(device)])
            )
        runs = {mode: repeated(once, options.rounds) for mode, once in contenders.items()}
        laps = interleaved(runs, rounds=3, seconds=0)
        rows = []
        for mode, times in laps.items():
            rate = f"{options.batch / statistics.median(times):.1f}"
            busy = f"{busy_share(contenders[mode]):.0%}" if device.type == "cuda" else ""
            rows.append([mode, rate, f"{speedup(laps, mode, 'plain'):.2f}", busy])
    markdown(["Training yolov4", "Images/s", "To plain", "GPU busy"], rows)


def repeated(once, count):
    """Enough iterations in a row that batches loaded ahead do not flatter them."""
    return lambda: statistics.mean(once() for _ in range(count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=devices.choose_device, default="cuda")
    parser.add_argument("--half", default="fp16", help="the lower precision")
    parser.add_argument("--size", help="in place of each cfg's")
    parser.add_argument("--batch", type=int, default=16, help="for training")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    start = time.perf_counter()
    is_cuda = options.device.type == "cuda"
    hardware = torch.cuda.get_device_name(options.device) if is_cuda else options.device
    print(f"On {hardware}, with torch {torch.__version__}.\n")
    for name in ("yolov4-tiny", "yolov4", "yolov3"):
        detection(name, options)
    with tempfile.TemporaryDirectory() as folder:
        training(options, Path(folder))
    print(f"All of this took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
