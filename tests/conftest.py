import filecmp
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import noise
import numpy as np
import pytest
import torch

from pydarknet.model.cfg import Cfg
from pydarknet.model.graph import Graph
from pydarknet.training.history import History

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PYDARKNET_DEVICE"] = "cpu"  # Only tests that name a GPU use one.
ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
REFERENCE = SHARED / "reference"
RECORDS = ROOT / "tests/records"
SHAPES = ROOT / "examples/shapes.pt"
SHAPES_PICTURE = ROOT / "examples/shapes.jpg"
SMALL = ROOT / "tests/fixtures/small.cfg"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
RESAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "no final newline": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "tabs and spaces": lambda text: text.replace("\n", " \t\n\t"),
}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    os.environ["OMP_NUM_THREADS"] = "1"  # The workers already fill the cores.


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not need what only the other tests import."""
    is_other = collection_path.name.startswith("test_") and collection_path.parent.name != "gpu"
    return True if is_other and config.option.markexpr == "gpu" else None


CUDA = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")],
)


@pytest.fixture(params=["cpu", CUDA])
def real_device(request):
    return request.param


@pytest.fixture(params=["cpu", "simulated", CUDA])
def device(request, monkeypatch):
    """As `real_device`, and once more on the CPU through the code that is for CUDA."""
    if request.param != "simulated":
        return request.param
    import simulated_cuda

    simulated_cuda.install(monkeypatch)
    return "cpu"


@pytest.fixture
def threads(request):
    earlier = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(earlier)


def lacking(reason):
    """Skip a test, except in CI, which must have everything."""
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop(reason)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        lacking("needs the reference material in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def kernels():
    from pydarknet.runtime.cpu import onednn
    from pydarknet.runtime.cpu.kernels import launch, target

    if not launch.available() or (target.IS_X86 and not onednn.available()):
        lacking("needs our kernels, and oneDNN's operators on x86")


@pytest.fixture
def estimated(kernels, monkeypatch):
    """Where methods are timed, the estimate's choice wins, so that a test can count on it."""
    from pydarknet.runtime.cpu import tuning

    monkeypatch.setattr(tuning, "_fastest", lambda modules, usual, x: usual)


def slow(*values):
    """A case that runs only with `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def references(pattern, long=()):
    """Parametrise over reference files. Without them, one case is left to skip or fail."""
    paths = sorted(REFERENCE.glob(pattern)) or [REFERENCE / "absent"]
    return [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in long))
        for path in paths
    ]


def records(pattern):
    """Parametrise over the records that every clone has."""
    paths = sorted(RECORDS.glob(pattern))
    assert paths, f"{RECORDS} has no {pattern}"
    return [pytest.param(path, id=path.stem) for path in paths]


@pytest.fixture
def recorded(tmp_path):
    """For a reference cfg, its record and its weights, which are deleted afterwards."""
    weights = tmp_path / "recorded.weights"

    def make(cfg):
        record = json.loads(cfg.with_suffix(".json").read_text())
        noise.save_weights(weights, record["blocks"])
        return record, weights

    yield make
    weights.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def tiny(shared):
    return shared / "models/yolov4-tiny.cfg", shared / "models/yolov4-tiny.weights"


@pytest.fixture(scope="session")
def dog(shared):
    return shared / "data/photos/dog.jpg"


@pytest.fixture(scope="session")
def host(shared):
    """The cameras' address. They send 10 frames a second; `drop` and `stall` do so after 20."""
    return f"127.0.0.1:{runpy.run_path(str(shared / 'cases/cameras.py'))['serve']()}"


@pytest.fixture
def dead_host():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="session")
def detector():
    from pydarknet import Detector

    return Detector.load(SHAPES)


@pytest.fixture
def shapes(tmp_path):
    """The bundled model as a cfg and weights, with its names beside them."""
    from pydarknet.export.convert import convert

    weights = tmp_path / "model/shapes.weights"
    convert(SHAPES, None, weights)
    return weights.with_suffix(".cfg"), weights


@pytest.fixture
def shapes_data(tmp_path):
    """A small data set of pictures that the bundled model has not seen."""
    return write_shapes(tmp_path / "set")


def write_shapes(folder, train=24, valid=8):
    example = runpy.run_path(str(ROOT / "examples/train_shapes.py"))
    return example["write_data_set"](folder, train, valid, seed=1)


@pytest.fixture
def case(shared, tmp_path):
    """Copies one of the small failing inputs here, and returns its command's arguments."""

    def copy(name):
        source = shared / "cases" / name
        for path in filter(Path.is_file, source.rglob("*")):
            target = tmp_path / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        return Path("cmd.txt").read_text().split()[1:]

    return copy


def copy_folder(source, target, *ignored):
    """Without the files' metadata, which Wine cannot copy."""
    ignore = shutil.ignore_patterns(*ignored)
    shutil.copytree(
        source, target, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True
    )


def dataset_of(data, classifier=False, **options):
    from pydarknet.data.dataset import Dataset
    from pydarknet.data.formats import reader_for

    dataset = Dataset(reader_for(data, classifier), **options)
    dataset.check()
    return dataset


def samples_of(data, split="all", classifier=False):
    """One split's images, or every image, after the checks that commands make."""
    options = {"holds_out": False} if split == "all" else {"splits": [split]}
    dataset = dataset_of(data, classifier, **options)
    return dataset.samples if split == "all" else dataset.require(split)


def engine_of(weights, device, precision="fp32", results=None):
    from pydarknet.runtime.engine import Engine
    from pydarknet.runtime.options import RuntimeOptions

    return Engine(weights, RuntimeOptions(device, precision), results=results)


def same(a, b):
    return filecmp.cmp(a, b, shallow=False)


def variant(*replacements, name="small.cfg"):
    """The small cfg, with some text replaced."""
    text = SMALL.read_bytes().decode()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    Path(name).write_bytes(text.encode())
    return name


def every(data, **periods):
    data.write_text(data.read_text() + "".join(f"{key} = {n}\n" for key, n in periods.items()))


def assert_same(a, b):
    assert a.names == b.names
    np.testing.assert_allclose(a.scores, b.scores, atol=1e-4)
    np.testing.assert_allclose(a.boxes, b.boxes, atol=0.01)


def run_python(*arguments, status=0, **settings):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr and "nanobind: leaked" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="session", autouse=True)
def own_compiler_cache(tmp_path_factory):
    """torch would reuse code for another instruction set, and compute nonsense."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYDARKNET_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PYDARKNET_MIRROR", (tmp_path / "no-mirror").as_uri())


@pytest.fixture(autouse=True)
def no_training_charts(request, monkeypatch):
    """A chart takes longer than a short run, so only tests marked `charts` draw them."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr(History, "write_chart", lambda *_: None)


@pytest.fixture
def brief_pruning(monkeypatch):
    """For tests that do not judge which channels go."""
    monkeypatch.setattr("pydarknet.training.pruning.IMAGES_PER_ROUND", 2)


@pytest.fixture
def cli(capfd):
    """Run a command line in this process. Returns its output, after checking its exit status."""
    from pydarknet.cli import main

    def run(*arguments, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        output = capfd.readouterr()
        assert (stop.value.code or 0) == status, output.err
        assert "Traceback" not in output.err
        return output

    return run


def cfg_text(layers, net="width=32 height=32 channels=3"):
    """A cfg from words: each becomes a line."""
    return "\n".join(f"[net] {net} {layers}".split()) + "\n"


def graph_of(layers, net="width=32 height=32 channels=3"):
    return Graph(Cfg(cfg_text(layers, net), "test.cfg"))


def random_network(graph, seed=0):
    """A network in which no tensor has a value that could hide a mistake."""
    from pydarknet.model.weights import Weights
    from pydarknet.network import Network

    random = np.random.default_rng(seed)
    tensors = {}
    for key, stored in graph.stored().items():
        spread = 0.3 if stored.fill is not None else (3 / np.prod(stored.shape[1:])) ** 0.5
        values = (stored.fill or 0) + random.uniform(-spread, spread, stored.shape)
        tensors[key] = values.astype(np.float32)
    return Network(Weights(graph, tensors)).eval()


def write_video(name, frames, rate=25):
    """The bundled picture, sliding to the right."""
    picture = cv2.imread(str(SHAPES_PICTURE))
    codec = "MJPG" if name.endswith(".avi") else "mp4v"
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), rate, picture.shape[1::-1])
    for number in range(frames):
        writer.write(np.roll(picture, number, 1))
    writer.release()
    return name
