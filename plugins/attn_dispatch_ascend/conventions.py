"""Between our conventions and those that the vendor's ops share.

The vendor does not say what a fully masked row or a scale below or at 0 gives, so nothing here
relies on either.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LANES = 8


def vendor_scale(scale: float) -> float:
    """A positive scale. `signed` moves the sign, or the zero, into the queries."""
    return abs(scale) or 1.0


def signed(tensor: Tensor, scale: float) -> Tensor:
    """Queries for use with `vendor_scale`, or their gradient taken back. Both are exact."""
    if scale > 0:
        return tensor
    return -tensor if scale else torch.zeros_like(tensor)


def split_mask(visible: Tensor) -> tuple[Tensor, Tensor]:
    """The vendor's mask (True = excluded) with empty rows unmasked, and `[...,1]` those rows."""
    empty = ~visible.any(-1, keepdim=True)
    return ~(visible | empty), empty


def blanked(tensor: Tensor, empty: Tensor | None, value: float = 0.0) -> Tensor:
    """`tensor`, of shape `[...,rows,any]`, with `value` in the empty rows."""
    return tensor if empty is None else tensor.masked_fill(empty, value)


class Rows(NamedTuple):
    """A forward's results in our conventions."""

    out: Tensor
    lse: Tensor
    row_max: Tensor


def from_vendor(out: Tensor, max_lanes: Tensor, sum_lanes: Tensor, empty: Tensor | None) -> Rows:
    row_max = blanked(max_lanes[..., :1], empty, -math.inf)
    lse = blanked(row_max + sum_lanes[..., :1].log(), empty, -math.inf)
    return Rows(blanked(out, empty), lse[..., 0], row_max[..., 0])


def statistics(lse: Tensor) -> tuple[Tensor, Tensor]:
    """A max and a sum for the vendor's backward, from any forward's `[...,1]` LSE.

    It uses them only as `exp(score - max) / sum`, so the LSE and 1 serve as well as the true pair.
    """
    max_lanes = lse.expand(*lse.shape[:-1], _LANES).contiguous()
    return max_lanes, torch.ones_like(max_lanes)
