"""Both directions of both ops, as calls of the library."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.plugin import Direction, Problem, Result, Upstream
from attn_dispatch_cudnn import layout, library, lists, patterns
from attn_dispatch_cudnn.limits import lengths_name
from attn_dispatch_cudnn.slots import Slots


class _Call:
    """One call's pattern and slots.

    The library's backward has no grouped heads. So the query heads of a group are laid end to end,
    as one longer head, which needs no copy unless the heads lie inside the tokens.
    """

    def __init__(self, problem: Problem, args: Any, direction: Direction) -> None:
        if (key := (__name__, direction)) not in problem.memo:
            problem.memo[key] = layout.best(problem, direction)
        blocks: layout.Layout = problem.memo[key]
        (batch, heads), self.kv_heads = args.q.shape[:2], args.k.shape[1]
        self.heads_inside = heads == self.kv_heads > 1 and 0 < args.q.stride(1) < args.q.stride(2)

        pattern = patterns.describe(args, blocks)
        form = (blocks.block, self.heads_inside, pattern.tokens)
        padding = None if getattr(args, lengths_name(problem)) is None else pattern.sizes
        self.queries = Slots(blocks.query_blocks * blocks.block, *form)
        self.keys = Slots(blocks.key_blocks * blocks.block, *form, padding)
        self.statistics = dataclasses.replace(self.queries, heads_inside=False)

        chosen, counts = lists.build(pattern, blocks, batch, heads)
        self.keywords = {
            "q2k_block_index": self.grouped(chosen),
            "q2k_block_nums": self.grouped(counts),
            "block_sizes": None if pattern.sizes is None else pattern.sizes.squeeze(0),
            "sparse_block_size": blocks.block,
            "softmax_scale": args.scale,
            "layout": "bshd" if self.heads_inside else "bhsd",
        }

    def grouped(self, tensor: Tensor) -> Tensor:
        return tensor.view(len(tensor), self.kv_heads, -1, *tensor.shape[3:])

    def for_library(self, packed: Tensor) -> Tensor:
        return packed.transpose(1, 2) if self.heads_inside else self.grouped(packed)


def forward(problem: Problem, args: Any, result: Result) -> None:
    call = _Call(problem, args, "forward")
    qkv = (call.queries.pack(args.q), call.keys.pack(args.k), call.keys.pack(args.v))
    out, lse = library.api().block_sparse_attention_forward(
        *map(call.for_library, qkv), **call.keywords, allow_empty_block_nums=True
    )
    shape = qkv[0].shape
    call.queries.unpack(out.transpose(1, 2) if call.heads_inside else out.view(shape), result.out)
    call.statistics.unpack(lse.view(*shape[:3], 1), result.lse[..., None])


def backward(
    problem: Problem, args: Any, result: Result, upstream: Upstream, grads: Mapping[str, Tensor]
) -> None:
    # The library reads the lists' version counters, which inference tensors lack.
    with torch.inference_mode(False):
        call = _Call(problem, args, "backward")
    slots = {"q": call.queries, "k": call.keys, "v": call.keys}
    qkv = (slots[name].pack(getattr(args, name)) for name in slots)
    tensors = (call.queries.pack(upstream.out), *qkv, call.queries.pack(result.out))
    buffers = {name: slots[name].buffer_for(grads[name]) for name in slots}
    library.api().block_sparse_attention_backward(
        *map(call.for_library, tensors),
        call.grouped(call.statistics.pack(result.lse[..., None])[..., 0]),
        **call.keywords,
        **{f"d{name}_tensor": call.for_library(buffer) for name, buffer in buffers.items()},
    )
    for name, buffer in buffers.items():
        slots[name].unpack(buffer, grads[name])
