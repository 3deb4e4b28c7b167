"""The user's own term of the training loss: its type, and checking what it returns."""

from collections.abc import Callable, Sequence

from torch import Tensor

from pydarknet.errors import DarknetError

ExtraLoss = Callable[[list[Tensor], Tensor], Tensor]
"""A function of a mini-batch's raw heads and ground truth, as `Loss` takes them, to a scalar."""


def extra_term(extra_loss: ExtraLoss, heads: Sequence[Tensor], truth: Tensor) -> Tensor:
    """Call `extra_loss` with the heads in fp32, and refuse a result that cannot train them."""
    term = extra_loss([head.float() for head in heads], truth)
    if not isinstance(term, Tensor):
        raise DarknetError(f"extra_loss must return a torch scalar, not {type(term).__name__}.")
    if term.numel() != 1:
        raise DarknetError(
            f"extra_loss must return a scalar, not a tensor of shape {tuple(term.shape)}. Take "
            "its mean over the images."
        )
    if not term.requires_grad and any(head.requires_grad for head in heads):
        raise DarknetError(
            "extra_loss returned a scalar with no gradient, which would train nothing. Compute it "
            "from `heads` in torch, without `detach`, `item` or numpy. For a batch with nothing to "
            "add, return `0 * heads[0].sum()`."
        )
    return term.reshape(()).to(heads[0].device).float()
