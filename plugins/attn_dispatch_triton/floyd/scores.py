"""What happens to a [k, j] tile of scores between the products and the softmax, and dropout."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch.plugin import dropout
from attn_dispatch_triton.floyd.tiles import SPREAD, indices, inside

MIX_FIRST = tl.constexpr(dropout.MIX_FIRST)
MIX_SECOND = tl.constexpr(dropout.MIX_SECOND)
PIVOT_STEP = tl.constexpr(dropout.PIVOT_STEP)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x, UNIT: tl.constexpr):
    """e ** (x * UNIT)."""
    return tl.exp2(x * (UNIT * LOG2_E))


@triton.jit
def _tanh(x):
    # Near zero the quotient cancels, and the series is exact to fp32.
    square = x * x
    series = 62.0 / 2835.0 - square * (1382.0 / 155925.0)
    series = 2.0 / 15.0 + square * (square * series - 17.0 / 315.0)
    series = x + x * square * (square * series - 1.0 / 3.0)
    return tl.where(square < 0.16, series, 1.0 - 2.0 / (exp(x, 2.0) + 1.0))


@triton.jit
def load_broadcast(tensor, strides, head, i, k, j):
    """A tile of a mask or bias; only one row of it if the k stride is None."""
    offset = head[0].to(tl.int64) * (strides[0] // SPREAD)
    offset += head[1].to(tl.int64) * (strides[1] // SPREAD)
    offset += i.to(tl.int64) * (strides[2] // SPREAD)
    pointers = tensor + offset + indices(j).to(tl.int64)[None, :] * strides[4]
    valid = inside(j)[None, :]
    if strides[3] is not None:
        pointers = pointers + indices(k).to(tl.int64)[:, None] * (strides[3] // SPREAD)
        valid = valid & inside(k)[:, None]
    return tl.load(pointers, mask=valid, other=0)


@triton.jit
def visible(mask, strides, head, i, k, j):
    """Which pivots exist and pass the mask."""
    seen = inside(j)[None, :] if mask is None else load_broadcast(mask, strides, head, i, k, j) != 0
    return seen


@triton.jit
def hide_pivots(scores, seen):
    """`seen` is one row of up to 32. As the bits of one number it can be tested all at once."""
    place = tl.arange(0, scores.shape[1])[None, :]
    hidden = tl.sum(tl.sum(tl.where(seen, 0, 1 << place), 1), 0)
    if hidden != 0:
        scores = tl.where((hidden >> place) & 1 == 0, scores, -float("inf"))
    return scores


@triton.jit
def bias_tile(bias, strides, head, i, k, j, UNIT: tl.constexpr):
    return load_broadcast(bias, strides, head, i, k, j).to(tl.float32) * (1.0 / UNIT)


@triton.jit
def capped(scores, softcap, UNIT: tl.constexpr):
    """The scores after softcap, and their derivative by the scores before."""
    slope = 1.0
    if softcap is not None:
        ratio = _tanh(scores * (UNIT / softcap))
        scores = softcap * (1.0 / UNIT) * ratio
        slope = 1.0 - ratio * ratio
    return scores, slope


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 15)) * MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def slab_hash(seed, origin, head, i):
    """The dropout hash up to i. `origin` is the (b, h, i, j) at which this piece starts."""
    bits = tl.load(seed)
    state = _mix((bits + head[0] + origin[0] // SPREAD).to(tl.uint32))
    state = _mix(state ^ (bits >> 32).to(tl.uint32))
    state = _mix(state + (head[1] + origin[1] // SPREAD).to(tl.uint32))
    return _mix(state + (i + origin[2] // SPREAD).to(tl.uint32))


@triton.jit
def kept(state, origin, threshold, k, j):
    """Which weights survive dropout. `threshold` holds the bits of an unsigned number."""
    pivot = (indices(j) + origin[3] // SPREAD).to(tl.uint32) * PIVOT_STEP
    row = _mix(state + indices(k).to(tl.uint32))
    return _mix(row[:, None] ^ pivot[None, :]) >= threshold.to(tl.uint32)
