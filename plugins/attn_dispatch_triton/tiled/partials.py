"""Combines the partial results of tokens whose walk is shared among several programs."""

# mypy: allow-untyped-defs

from __future__ import annotations

import triton
import triton.language as tl

from attn_dispatch_triton.tiled.schedule import revealed
from attn_dispatch_triton.tiled.tiles import (
    channels_of,
    load_rows,
    packed_plane,
    plane_of,
    store_rows,
)

MOST_PARTS = 32


@triton.jit
def _store_sum(plane, token, parts):
    store_rows(plane, token[None], tl.full((1,), True, tl.int1), tl.sum(parts, 0)[None])


@triton.jit
def merge_outputs(
    partial_out,
    partial_lse,
    out,
    lse,
    strides,
    sizes,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGN: tl.constexpr,
):
    heads, _, queries, width, tokens, parts = revealed(sizes)
    token, matrix = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    channels = channels_of(width, PADDED, ALIGN)
    row, used = tl.arange(0, PARTS) * tokens + token, tl.arange(0, PARTS) < parts

    lses = tl.load(partial_lse + matrix.to(tl.int64) * parts * tokens + row, used, float("-inf"))
    peak = tl.max(lses)
    weights = tl.exp(lses - peak)
    total = tl.sum(weights)
    outs = load_rows(packed_plane(partial_out, matrix, parts * tokens, channels), row, used)
    plane = plane_of(out, strides[0], matrix // heads, matrix % heads, channels, ALIGN)
    _store_sum(plane, token, outs * (weights / total)[:, None])
    tl.store(lse + matrix.to(tl.int64) * queries + token, peak + tl.log(total))


@triton.jit
def sum_gradients(
    q_partials,
    kv_partials,
    grad_q,
    grad_k,
    grad_v,
    strides,
    sizes,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGN: tl.constexpr,
):
    heads, kv_heads, _, width, tokens, parts = revealed(sizes)
    token, matrix = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    batch, head = matrix // heads, matrix % heads
    channels = channels_of(width, PADDED, ALIGN)
    row, used = tl.arange(0, PARTS) * tokens + token, tl.arange(0, PARTS) < parts

    terms = load_rows(packed_plane(q_partials, matrix, parts * tokens, channels), row, used)
    _store_sum(plane_of(grad_q, strides[0], batch, head, channels, ALIGN), token, terms)
    if head < kv_heads:
        for which in tl.static_range(2):
            index = 2 * (batch * kv_heads + head) + which
            terms = load_rows(packed_plane(kv_partials, index, parts * tokens, channels), row, used)
            grad = grad_v if which else grad_k
            _store_sum(
                plane_of(grad, strides[1 + which], batch, head, channels, ALIGN), token, terms
            )
