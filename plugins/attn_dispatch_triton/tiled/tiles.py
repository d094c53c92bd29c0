"""Device functions that move tiles of tokens and turn their products into scores."""

# mypy: allow-untyped-defs

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch_triton.tiled.schedule import revealed

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class Channels(NamedTuple):
    """The last axis, padded to a power of two."""

    index: Any
    size: Any


class Plane(NamedTuple):
    """The `[tokens, channels]` matrix of one batch entry and head."""

    base: Any
    offset: Any  # from the start of the tensor, in the units that its strides came in
    stride: Any
    channels: Any


@triton.jit
def channels_of(width, PADDED: tl.constexpr, ALIGN: tl.constexpr):
    return Channels(tl.arange(0, PADDED), width * ALIGN)


@triton.jit
def plane_of(tensor, strides, batch, head, channels, ALIGN: tl.constexpr):
    """Strides come in units of ALIGN elements, which shows the compiler that rows are aligned."""
    batch_stride, head_stride, token_stride = revealed(strides)
    offset = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    return Plane(tensor + offset * ALIGN, offset, token_stride.to(tl.int64) * ALIGN, channels)


@triton.jit
def packed_plane(tensor, index, tokens, channels):
    """Matrix number `index` of a contiguous `[..., tokens, channels]` tensor."""
    stride = channels.size.to(tl.int64)
    offset = index.to(tl.int64) * tokens * stride
    return Plane(tensor + offset, offset, stride, channels)


@triton.jit
def _addresses(plane, token, wanted):
    pointers = plane.base + token.to(tl.int64)[:, None] * plane.stride + plane.channels.index[None]
    return pointers, wanted[:, None] & (plane.channels.index < plane.channels.size)[None]


@triton.jit
def load_rows(plane, token, wanted):
    pointers, mask = _addresses(plane, token, wanted)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_rows(plane, token, wanted, values):
    pointers, mask = _addresses(plane, token, wanted)
    tl.store(pointers, values.to(plane.base.dtype.element_ty), mask)


@triton.jit
def store_result(S: tl.constexpr, plane, partials, rows, values):
    """Write a program's rows, to the partial results if other programs share them."""
    if S.shares_rows:
        if rows.partial >= 0:
            store_rows(partials, rows.partial + rows.token, rows.exists, values)
        else:
            store_rows(plane, rows.token, rows.exists, values)
    else:
        store_rows(plane, rows.token, rows.exists, values)


@triton.jit
def fetch(plane, descriptor, visit):
    """The tile of one step. Padding, which may hold NaN, arrives as zeros."""
    if descriptor is not None:
        tile = descriptor.load((plane.offset.to(tl.int32),) + visit.corner + (0,))  # noqa: RUF005
        return tile.reshape(visit.token.shape[0], plane.channels.index.shape[0])
    else:
        return load_rows(plane, visit.token, visit.valid)


@triton.jit
def masked(S: tl.constexpr, scores, walk, step, visit, EDGES: tl.constexpr):
    """Applies the schedule's own mask, or failing that, with EDGES, hides what is not valid."""
    if S.mask is not None:
        scores = S.mask(S, walk, step, scores)
    elif EDGES:  # noqa: SIM102
        # A real branch, the same for all threads: interior tiles skip the comparisons.
        if visit.edge:
            scores = tl.where(visit.valid[None, :], scores, float("-inf"))
    return scores
