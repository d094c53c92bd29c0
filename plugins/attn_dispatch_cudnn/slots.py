"""Brings tensors into the form that all of the library's kernels take, and back.

That form is dense, aligned and in whole blocks. It has zeros for padding, because the kernels
multiply hidden values by 0, which leaves a NaN.
"""

# mypy: allow-untyped-defs

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 128
SLOTS_AT_ONCE = 64


@triton.jit(do_not_specialize=["heads", "length", "count", "block", "sizes_stride"])
def _move(
    tensor,
    packed,
    tokens,
    sizes,
    tensor_strides,
    packed_strides,
    heads,
    length,
    count,
    block,
    sizes_stride,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PACKS: tl.constexpr,
):
    number, steps = tl.program_id(0), count // STEP
    entry, head = (number // steps // heads).to(tl.int64), (number // steps % heads).to(tl.int64)
    slot = number % steps * STEP + tl.arange(0, STEP)
    token = (slot if tokens is None else tl.load(tokens + slot)).to(tl.int64)
    exists = (token >= 0) & (token < length)
    valid = exists
    if sizes is not None:
        valid &= slot % block < tl.load(sizes + entry * sizes_stride + slot // block)

    channel = tl.arange(0, PADDED_WIDTH).to(tl.int64)[None, :]
    tensor += entry * tensor_strides[0] + head * tensor_strides[1]
    tensor += token[:, None] * tensor_strides[2] + channel * tensor_strides[3]
    packed += entry * packed_strides[0] + head * packed_strides[1]
    packed += slot.to(tl.int64)[:, None] * packed_strides[2] + channel
    in_row = channel < WIDTH
    if PACKS:
        tl.store(packed, tl.load(tensor, valid[:, None] & in_row, other=0), in_row)
    else:
        values = tl.load(packed, valid[:, None] & in_row, other=0)
        tl.store(tensor, values, exists[:, None] & in_row)


@dataclass(frozen=True)
class Slots:
    """Where the queries, or the keys, lie. Tensors are `[B,H,S,D]` in either order of memory."""

    count: int
    block: int
    heads_inside: bool
    tokens: Tensor | None
    """As in `Pattern`."""
    sizes: Tensor | None = None
    """As in `Pattern`, where tokens that exist may be padding."""

    def _strides(self, like: Tensor) -> tuple[int, ...]:
        _, heads, _, width = like.shape
        inner = (width, heads * width) if self.heads_inside else (self.count * width, width)
        return heads * self.count * width, *inner, 1

    def _is_in_order(self, tensor: Tensor) -> bool:
        return self.tokens is None and self.sizes is None and tensor.shape[2] == self.count

    def in_place(self, tensor: Tensor) -> Tensor | None:
        """A view of `tensor`, if it has the form already."""
        strides = self._strides(tensor)
        axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
        dense = all(size == 1 or given == wanted for size, given, wanted in axes)
        if dense and self._is_in_order(tensor) and tensor.data_ptr() % ALIGNMENT == 0:
            return tensor.detach().as_strided(tensor.shape, strides)
        return None

    def empty(self, like: Tensor) -> Tensor:
        shape = (*like.shape[:2], self.count, like.shape[3])
        return like.new_empty_strided(shape, self._strides(like))

    def pack(self, tensor: Tensor) -> Tensor:
        packed = self.in_place(tensor)
        if packed is None:
            self._launch(tensor, packed := self.empty(tensor), packs=True)
        return packed

    def buffer_for(self, tensor: Tensor) -> Tensor:
        view = self.in_place(tensor)
        return self.empty(tensor) if view is None else view

    def unpack(self, packed: Tensor, tensor: Tensor) -> None:
        if packed.data_ptr() == tensor.data_ptr():
            return
        if self._is_in_order(tensor):
            tensor.copy_(packed)
        else:
            self._launch(tensor, packed, packs=False)

    def _launch(self, tensor: Tensor, packed: Tensor, *, packs: bool) -> None:
        (batch, heads, length, width), sizes = tensor.shape, self.sizes
        _move[(batch * heads * self.count // SLOTS_AT_ONCE,)](
            tensor,
            packed,
            self.tokens,
            sizes,
            tensor.stride(),
            packed.stride()[:3],
            heads,
            length,
            self.count,
            self.block,
            0 if sizes is None or len(sizes) == 1 else sizes.stride(0),
            WIDTH=width,
            PADDED_WIDTH=triton.next_power_of_2(width),
            STEP=SLOTS_AT_ONCE,
            PACKS=packs,
        )
