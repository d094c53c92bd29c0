"""Kernels read tensors by address, so a tensor must be what its memory says."""

import torch
from torch import Tensor

from attn_dispatch._contract.errors import InvalidInputError, describe

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def holds_its_values(tensor: Tensor) -> bool:
    """False for a subclass, and for a sparse, batched, lazily negated or lazily zero tensor."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
        return False
    try:
        return bool(tensor.data_ptr()) or not (tensor.numel() and (tensor.is_cuda or tensor.is_cpu))
    except RuntimeError:
        return False


def in_memory(tensor: Tensor, what: str) -> Tensor:
    """`tensor`, or else a plain copy, which makes it produce its values."""
    if holds_its_values(tensor):
        return tensor
    try:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(tensor if tensor.layout == torch.strided else tensor.to_dense())
    except (RuntimeError, TypeError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InvalidInputError(
            f"{what} is a {type(tensor).__name__} that holds no plain data and cannot be copied "
            f"into an ordinary tensor, as a batched gradient or a DTensor cannot. {describe(error)}"
        ) from error
