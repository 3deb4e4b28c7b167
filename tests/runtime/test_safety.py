"""Kernels check no bounds, and lean on other libraries' private calls. These are the guards."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SHAPES, SHAPES_PICTURE, copy_folder, engine_of, run_python, slow

from pydarknet import DarknetError
from pydarknet.zoo.loading import load_weights

pytestmark = pytest.mark.usefixtures("kernels")
KERNEL_SCRIPT = """
import platformdirs, pathlib, torch
from pydarknet.runtime.cpu.kernels import arguments, maps
platformdirs.user_cache_path = pathlib.Path("cache").absolute().joinpath
x = arguments.as_map(-torch.ones(1, 16, 1, 1))
maps.activate(x=x, activation="leaky", epilogue=arguments.Epilogue(x))
print(f"{x.buffer.max():.2f}")
"""


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("runtime/cpu/kernels/activations.py", "x * SLOPES", "x * 2 * SLOPES"),
        ("model/layers/activations.py", '"leaky": 0.1', '"leaky": 0.20'),
    ],
    ids=["kernel", "constant"],
)
def test_another_version_compiles_anew(path, old, new):
    copy_folder(ROOT / "pydarknet", "pydarknet", "__pycache__")
    assert run_python("-c", KERNEL_SCRIPT).stdout == "-0.10\n"
    source = Path("pydarknet", path)
    source.write_text(source.read_text().replace(old, new))
    assert run_python("-c", KERNEL_SCRIPT).stdout == "-0.20\n"


def test_a_damaged_or_unwritable_cache_costs_only_time():
    run_python("-c", KERNEL_SCRIPT)
    first, second = Path("cache").rglob("*.gz")
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[:-12] + bytes(12))
    assert run_python("-c", KERNEL_SCRIPT).stdout == "-0.10\n"
    shutil.rmtree("cache")
    Path("cache").touch()
    assert run_python("-c", KERNEL_SCRIPT).stdout == "-0.10\n"


@pytest.mark.parametrize(
    "images",
    [torch.zeros(1, 1, 128, 192), torch.zeros(3, 128, 192), torch.zeros(1, 3, 128, 192).byte()],
    ids=["channels", "rank", "bytes"],
)
def test_shapes_are_checked_at_the_door(images):
    with pytest.raises(DarknetError, match=r"\(images, 3, height, width\)"):
        engine_of(load_weights(SHAPES), "cpu")(images)


def test_size_that_the_strides_cannot_take(tiny):
    with pytest.raises(DarknetError, match="cannot take 400x400"):
        engine_of(load_weights(*tiny), "cpu")(torch.zeros(1, 3, 400, 400))


@pytest.mark.parametrize(
    ("breakage", "culprit"),
    [
        ("import llvmlite.binding as llvm; del llvm.create_mcjit_compiler", "llvmlite"),
        ("import torch; torch.ops.mkldnn._reorder_convolution_weight = None", "torch"),
    ],
    ids=["llvmlite", "oneDNN"],
)
def test_a_broken_private_call_is_said_once(breakage, culprit, detector):
    script = (
        f"{breakage}\nimport sys, pydarknet\n"
        "for brief in (False, True, False, True):\n"
        "    print(pydarknet.Detector.load(sys.argv[1], device='cpu', brief=brief)(sys.argv[2]))"
    )
    done = run_python("-c", script, SHAPES, SHAPES_PICTURE)
    assert done.stdout.splitlines() == [repr(detector(SHAPES_PICTURE))] * 4
    (warning,) = done.stderr.splitlines()
    assert culprit in warning and "slower" in warning


@pytest.mark.parametrize(("ci", "status"), [slow("", 0), ("1", 1)])
def test_ci_fails_without_the_kernels(ci, status):
    Path("broken.py").write_text("import llvmlite.binding as llvm\ndel llvm.create_mcjit_compiler")
    test = f"{__file__}::test_size_that_the_strides_cannot_take"
    environment = os.environ | {"CI": ci}
    flags = "-rs", "-p", "broken", "--basetemp", "own"  # Or it would clear up after earlier runs.
    done = run_python("-m", "pytest", *flags, test, env=environment, status=status)
    assert "needs our kernels" in done.stdout
