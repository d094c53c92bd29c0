"""How a kernel that needs a permission states its error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

QUANTIZABLE_OPS = ("block_sparse", "sliding_tile")


class ErrorBounds(NamedTuple):
    """What a forward may err by, on top of an exact kernel's roundings. Each may broadcast."""

    out: Tensor
    """For each element of the output."""
    lse: Tensor
    """For each element of the LSE."""
    typical_out: Tensor | None = None
    """For each element of the output: the root mean square of its error over many roundings."""


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The formats in which an attention kernel multiplies. Its error bounds follow from them.

    Each query has a scale of its own, keys have one per KV head or finer, and values one per
    channel. A scale takes the largest magnitude among valid tokens to the top of the format.
    """

    queries_and_keys: torch.dtype
    """`torch.int8` or a float dtype, as are `weights` and `values`."""
    weights: torch.dtype
    values: torch.dtype
    centers_keys: bool = False
    """The mean of the valid keys, or of 64 or more sampled, is subtracted before rounding. The
    output and the LSE must restore it. A channel whose mean is tiny beside its range may be left
    alone."""
    centers_values: bool = False
    """The same for the values. In bf16 such a channel should be left alone: the shift leaves a
    bias that shows in long rows."""
    largest_weight: float = 1.0
    """The least that a row's largest weight is stored as. Small ones vanish below the format."""

    def __post_init__(self) -> None:
        for name in ("queries_and_keys", "weights", "values"):
            dtype = getattr(self, name)
            if not isinstance(dtype, torch.dtype) or not (
                dtype.is_floating_point or dtype == torch.int8
            ):
                raise TypeError(f"{name} is {dtype!r}; expected torch.int8 or a float dtype")
        for name in ("centers_keys", "centers_values"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is {getattr(self, name)!r}; expected True or False")
        top = (torch.finfo if self.weights.is_floating_point else torch.iinfo)(self.weights).max
        if not isinstance(self.largest_weight, int | float) or not 1 <= self.largest_weight <= top:
            raise ValueError(f"largest_weight is {self.largest_weight!r}; expected 1 to {top:g}")


ErrorRule = Quantization | Callable[[Any], ErrorBounds]
"""A function gets the op's Args, with its values in fp64."""
