"""The gradient of a bias, from the terms that `ij_gradients` leaves for each piece.

The kernel sums over k if the bias is the same for all k. Every other sum is torch's, which takes
any broadcast shape and adds in a fixed order.
"""

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs
from attn_dispatch_triton.floyd.pieces import AXES, RUN, SECTOR, Piece, offset_type


def _summed_over_k(bias: Tensor) -> bool:
    return bias.shape[3] == 1


def score_bytes(grad: Tensor | None, dtype: torch.dtype) -> int:
    return 0 if grad is None or _summed_over_k(grad) else dtype.itemsize


def new_terms(args: FloydArgs) -> Tensor:
    """A place for the terms of the piece that `args` are cut to: `[B,H,I,K or 1,J or more]`."""
    assert args.bias is not None
    *slabs, nk, nj = args.score_shape
    # The kernel skips padding.
    new = args.q.new_empty if args.lengths is None else args.q.new_zeros
    if _summed_over_k(args.bias):
        return new(*slabs, 1, nj, dtype=torch.float32)
    return new(*slabs, nk, -(-nj // SECTOR) * SECTOR)


def layout(terms: Tensor | None) -> tuple[int, ...] | None:
    """The terms as a workspace, or None if they are sums."""
    if terms is None or _summed_over_k(terms):
        return None
    slab = terms.shape[3] * terms.shape[4]
    return slab, RUN, terms.shape[4], offset_type(slab)


def total(terms: Tensor, pivots: int, shape: torch.Size) -> Tensor:
    """The terms of one piece, summed to the `shape` of its bias."""
    if terms.shape[4] > pivots:
        terms = terms.narrow(4, 0, pivots)
    axes = [axis for axis, size in enumerate(shape) if size == 1 < terms.shape[axis]]
    return terms.sum(axes, keepdim=True, dtype=torch.float32) if axes else terms


def pieces_overlap(grad: Tensor, last: Piece) -> bool:
    """Whether the call is cut along an axis that the bias lacks."""
    starts = {axis: span.start for axis, span in last._asdict().items()}
    sizes = zip(AXES["bias"], grad.shape, strict=True)
    return any(size == 1 and starts.get(axis, 0) > 0 for axis, size in sizes)
