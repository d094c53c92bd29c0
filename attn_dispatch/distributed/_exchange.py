"""One all-to-all for uneven and overlapping pieces. Its gradient is the same with roles swapped."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from attn_dispatch._contract.tensors import accumulation_dtype
from attn_dispatch.distributed._ranges import resized, take


class Pieces(NamedTuple):
    """For each rank of a group, a range of one axis. Together they cover it, from 0."""

    axis: int
    ranges: Sequence[range]

    @property
    def extent(self) -> int:
        return max(part.stop for part in self.ranges)


def exchange(tensor: Tensor, group: dist.ProcessGroup, cut: Pieces, join: Pieces) -> Tensor:
    """Send each rank its piece of `cut`, and put what arrives in the sender's place in `join`.

    Where the pieces of `join` overlap, they are summed.
    """
    exchanged: Tensor = _Exchange.apply(tensor, group, cut, join)
    return exchanged


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: dist.ProcessGroup, cut: Pieces, join: Pieces
    ) -> Tensor:
        ctx.way_back = group, join, cut
        shape = resized(tensor.shape, cut.axis, len(cut.ranges[group.rank()]))
        outgoing = [take(tensor, cut.axis, part) for part in cut.ranges]
        shapes = [resized(shape, join.axis, len(part)) for part in join.ranges]
        incoming = _all_to_all(outgoing, shapes, group)
        shape[join.axis] = join.extent
        if sum(map(len, join.ranges)) == join.extent:
            joined = tensor.new_empty(shape)
            for part, piece in zip(join.ranges, incoming, strict=True):
                take(joined, join.axis, part).copy_(piece)
            return joined
        total = tensor.new_zeros(shape, dtype=accumulation_dtype(tensor.dtype))
        for part, piece in zip(join.ranges, incoming, strict=True):
            take(total, join.axis, part).add_(piece)
        return total.to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(grad, *ctx.way_back), None, None, None


def _all_to_all(
    outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: dist.ProcessGroup
) -> list[Tensor]:
    """Gloo has only the form with flat buffers."""
    sent_sizes = [piece.numel() for piece in outgoing]
    received_sizes = [math.prod(shape) for shape in shapes]
    sent, received = (outgoing[0].new_empty(sum(n)) for n in (sent_sizes, received_sizes))
    for slot, piece in zip(sent.split(sent_sizes), outgoing, strict=True):
        slot.view(piece.shape).copy_(piece)
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group)
    slots = received.split(received_sizes)
    return [slot.view(*shape) for slot, shape in zip(slots, shapes, strict=True)]
