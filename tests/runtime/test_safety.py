"""Kernels check no bounds, and lean on other libraries' private calls. These are the guards."""

import os
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SHAPES, SHAPES_PICTURE, copy_folder, run_python

from pydarknet import DarknetError
from pydarknet.runtime.engine import Engine
from pydarknet.zoo.loading import load_weights

pytestmark = pytest.mark.usefixtures("kernels")
KERNEL_SCRIPT = """
import torch
from pydarknet.runtime.cpu.kernels import ACTIVATION_CODES, load_kernels
x = -torch.ones(16)
load_kernels().activate(x=x, size=16, activation=100, residual=0)
print(f"{x[0]:.2f}")
"""


def test_an_edit_to_an_inlined_file_compiles_anew():
    copy_folder(ROOT / "pydarknet", "pydarknet", "__pycache__")
    assert run_python("-c", KERNEL_SCRIPT).stdout == "-0.10\n"
    constants = Path("pydarknet/runtime/cpu/kernels/__init__.py")
    constants.write_text(constants.read_text().replace("UNIT = 0.001", "UNIT = 0.0020"))
    assert run_python("-c", KERNEL_SCRIPT).stdout == "-0.20\n"


@pytest.mark.parametrize(
    "images",
    [torch.zeros(1, 1, 128, 192), torch.zeros(3, 128, 192), torch.zeros(1, 3, 128, 192).byte()],
    ids=["channels", "rank", "bytes"],
)
def test_shapes_are_checked_at_the_door(images):
    with pytest.raises(DarknetError, match=r"\(images, 3, height, width\)"):
        Engine(load_weights(SHAPES), "cpu")(images)


def test_size_that_the_strides_cannot_take(tiny):
    with pytest.raises(DarknetError, match="cannot take 400x400"):
        Engine(load_weights(*tiny), "cpu")(torch.zeros(1, 3, 400, 400))


@pytest.mark.parametrize(
    ("breakage", "culprit"),
    [
        ("import numba.extending; del numba.extending.intrinsic", "Numba"),
        ("import numba; numba.cfunc = None", "Numba"),
        ("import torch; torch.ops.mkldnn._reorder_convolution_weight = None", "torch"),
    ],
    ids=["import", "compile", "oneDNN"],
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


def test_every_kernel_compiles(kernels):
    from pydarknet.runtime.cpu.kernels.launch import Kernel

    each = [value for value in vars(kernels).values() if isinstance(value, Kernel)]
    assert len(each) == 13 and all(kernel.compiles() for kernel in each)


def test_ci_fails_without_the_kernels():
    Path("broken.py").write_text("import numba.extending\ndel numba.extending.intrinsic")
    test = f"{__file__}::test_every_kernel_compiles"
    for ci, status in (("", 0), ("1", 1)):
        environment = os.environ | {"CI": ci}
        run_python("-m", "pytest", "-p", "broken", test, env=environment, status=status)
