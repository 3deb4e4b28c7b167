"""When a GPU runs our Triton kernels. Otherwise cuDNN computes the same."""

import functools
import importlib.util
import logging

import torch

from pydarknet.runtime.options import RuntimeOptions

log = logging.getLogger(__name__)
_AMPERE = (8, 0)
"""The first cards whose tensor cores Triton uses."""
_QUICK_TF32 = ((8, 0), (9, 0), (10, 0), (10, 3))
"""A100, H100, B200 and B300. On other cards, three TF32 products are slower than one in fp32."""


def prefers_triton(device: torch.device, options: RuntimeOptions) -> bool:
    """Whether our kernels are the quickest way to run with these options."""
    if options.brief:
        return False
    if options.precision == "fp32":
        return torch.cuda.get_device_capability(device) in _QUICK_TF32 and triton_works(device)
    return not options.compile and triton_works(device)


@functools.cache
def triton_works(device: torch.device) -> bool:
    """Whether Triton suits a card, and a trial kernel runs there. It warns if only that fails."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < _AMPERE:
        return False
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        _run_trial(device)
    except Exception as error:  # It needs a C compiler, Python's headers and a writable cache.
        reason = str(error).strip().partition("\n")[0]
        log.warning(f"Detection on {device} is slower than it could be. Triton failed: {reason}")
        return False
    return True


def _run_trial(device: torch.device) -> None:
    from pydarknet.runtime.cuda import kernels

    with torch.cuda.device(device):
        flag = torch.zeros(1, dtype=torch.int32, device=device)
        kernels.set_to_one[(1,)](flag, **kernels.OPTIONS)
    if flag.item() != 1:
        raise RuntimeError("a trial kernel did not run.")
