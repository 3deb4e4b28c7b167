"""Containers, odd runtimes and long-lived programs."""

import functools
import gc
import glob
import os
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SHAPES, SHAPES_PICTURE, SMALL, run_python, same

from pydarknet import Detector, convert, dnn, train
from pydarknet.data import loader
from pydarknet.data.image_cache import Memory
from pydarknet.util import machine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def large_garbage():
    """The modules and parameters that only the collector would free."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    held = [*gc.garbage, *gc.get_referents(*gc.garbage)]
    gc.garbage.clear()
    return {type(x).__name__ for x in held if isinstance(x, torch.nn.Module | torch.nn.Parameter)}


@pytest.mark.parametrize("brief", [False, True])
def test_a_dropped_detector_is_freed_at_once(brief, device, without_collector):
    detector = Detector(SHAPES, device=device, brief=brief)
    detector([SHAPES_PICTURE] * 2)
    list(detector.stream(SHAPES_PICTURE))
    engine = detector.runner.engine
    parts = [detector, detector.runner, engine, *engine.modules.modules()]
    references = list(map(weakref.ref, parts))
    del detector, engine, parts
    assert not [each() for each in references if each() is not None]


def test_no_other_interface_leaves_a_model_to_the_collector(shapes, shapes_data, without_collector):
    convert(SHAPES, "a.onnx")
    train(shapes_data, SMALL, backup="first")  # torch imports more on the first run.
    gc.collect()
    train(shapes_data, SMALL)
    dnn.DetectionModel(*shapes).detect(np.zeros((64, 64, 3), np.uint8))
    detector = Detector("a.onnx")
    detector(SHAPES_PICTURE)
    sessions = weakref.ref(detector.runner._sessions)
    del detector
    assert sessions() is None and not large_garbage()


NO_HOME = """
import pwd, sys
def unknown(_): raise KeyError("no such user")
pwd.getpwuid = unknown
from pydarknet import Detector
from pydarknet.cli import main
assert Detector(sys.argv[1]).runner.engine.backend.has_kernels
main(sys.argv[2:])
"""


@linux_only
def test_a_user_without_a_home(shapes_data, kernels):
    dropped = ("HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "PYDARKNET_CACHE")
    environment = {key: value for key, value in os.environ.items() if key not in dropped}
    printed = run_python("-c", NO_HOME, SHAPES, "check", shapes_data, env=environment).stdout
    assert "No problems" in printed and os.listdir() == ["set"]


@linux_only
def test_a_preloaded_openmp_is_the_only_one(kernels):
    places = [f"{sys.prefix}/lib/libiomp5.so", "/usr/lib/*/libomp.so*", "/usr/lib/*/lib/libomp.so*"]
    found = [path for place in places for path in glob.glob(place)]
    if not found:
        pytest.skip("needs Intel's or LLVM's OpenMP")
    script = (
        "import sys, torch, pydarknet; from pydarknet.runtime.cpu import openmp\n"
        "torch.set_num_threads(2); print(pydarknet.Detector(sys.argv[1])(sys.argv[2]).summary())\n"
        "assert not openmp.runtime().is_gnu"
    )
    environment = os.environ | {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {found[0]}"}
    assert "2 square" in run_python("-c", script, SHAPES, SHAPES_PICTURE, env=environment).stdout


@linux_only
def test_the_image_cache_keeps_out_of_dev_shm():
    memory = Memory(1 << 20, shared=True)
    address = f"{memory.bytes().ctypes.data:x}"
    (mapping,) = (
        x for x in Path("/proc/self/maps").read_text().splitlines() if x.startswith(address)
    )
    assert memory.is_shared and "memfd:" in mapping


@pytest.fixture
def forked_workers(monkeypatch):
    """Only a forked worker has a test's patches."""
    forking = functools.partial(loader.DataLoader, multiprocessing_context="fork")
    monkeypatch.setattr(loader, "DataLoader", forking)


@linux_only
@pytest.mark.parametrize("fault", ["full", "refused"])
def test_batches_go_by_pipe_when_they_cannot_be_shared(fault, shapes_data, monkeypatch, request):
    alone = train(shapes_data, SMALL, backup="alone", workers=0).weights
    request.getfixturevalue("forked_workers")

    def refuse(_):
        if fault == "full":  # Not even tried: the first write would be a bus error.
            os._exit(1)
        raise RuntimeError("unable to allocate shared memory")

    if fault == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: (64 << 20, 60 << 20, 4 << 20))
    monkeypatch.setattr(loader, "ForkingPickler", SimpleNamespace(dumps=refuse))
    assert same(train(shapes_data, SMALL, workers=2).weights, alone)


@linux_only
def test_a_worker_that_dies(shapes_data, cli, monkeypatch, forked_workers):
    monkeypatch.setattr(loader.Batches, "__getitem__", lambda *_: os._exit(1))
    assert "fewer --workers" in cli("train", shapes_data, SMALL, "--workers", 1, status=1).err


def test_running_out_of_memory_is_a_message(cli, monkeypatch):
    monkeypatch.setattr(
        Detector, "stream", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8)
    )
    assert "not enough memory" in cli("detect", SHAPES, SHAPES_PICTURE, status=1).err


def test_a_size_that_cannot_fit_is_refused_before_it_is_tried(cli, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 10**9)
    output = cli("detect", SHAPES, SHAPES_PICTURE, "--size", 8192, status=1)
    assert "at 8192x8192 needs at least" in output.err
