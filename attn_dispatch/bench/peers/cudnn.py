"""The block-sparse kernels of cuDNN's frontend. Their lists are built beforehand, and not timed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner
from attn_dispatch.bench.peers.blocks import Blocks, as_blocks, listed


def _api() -> Any:
    return importlib.import_module("cudnn.block_sparse_attention.api")


def _pattern(blocks: Blocks) -> dict[str, Any]:
    """The keywords that say which blocks are seen. Rows of one length take its faster kernels."""
    counts, columns = listed(blocks.chosen.expand(*blocks.qkv[0].shape[:2], -1, -1))
    longest = int(counts.max())
    # On sm_100 to sm_110 it refuses an odd common length for blocks of 128.
    in_pairs = blocks.size == 128 and torch.cuda.get_device_capability()[0] in (10, 11)
    common = int(counts.min()) == longest and not (in_pairs and longest % 2)
    return {
        "q2k_block_index": columns[..., :longest].contiguous(),
        "q2k_block_nums": None if common else counts,
        "block_sizes": blocks.valid_keys,
        "sparse_block_size": blocks.size,
    }


def _out(function: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> Tensor:
    try:
        out: Tensor = function(*tensors, **keywords)["o_tensor"]
    except NotImplementedError as refusal:
        raise DeclinedError(str(refusal)) from None
    return out


class _Trainable(torch.autograd.Function):
    """The library has a function for each direction, and no autograd."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *qkv: Tensor) -> Tensor:
        out: Tensor
        out, lse = forward(*qkv)
        ctx.backward = backward
        ctx.save_for_backward(*qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (t.detach() for t in ctx.saved_tensors)
        return None, None, *ctx.backward(upstream[0].contiguous(), *tensors)


def _runner(
    blocks: Blocks, for_forward: dict[str, Any], for_backward: dict[str, Any] | None = None
) -> Runner:
    """The 16-bit kernels with these keywords. Without `for_backward`, only the forward."""
    api = _api()
    forward = partial(api.block_sparse_attention_forward, **for_forward)
    if for_backward is None:
        return blocks.runner(partial(_out, forward, *blocks.qkv))
    backward = partial(api.block_sparse_attention_backward, **for_backward)
    return blocks.runner(partial(_Trainable.apply, forward, backward, *blocks.qkv))


def _sixteen_bits(args: Any) -> Runner:
    api, blocks = _api(), as_blocks(args)
    (q, k, _), pattern = blocks.qkv, _pattern(blocks)
    on_hopper = torch.cuda.get_device_capability()[0] == 9
    for_forward = pattern | ({"kv_splits": "auto"} if on_hopper else {})
    if not blocks.trains:
        return _runner(blocks, for_forward)
    if on_hopper and (q.dtype, q.shape[3]) != (torch.bfloat16, 128):
        raise DeclinedError("its backward takes only bf16 and head size 128")
    if on_hopper and blocks.size == 64:
        lengths = {"seqlen_q": q.shape[2], "seqlen_k": k.shape[2]}
        pattern["metadata"] = api.block_sparse_attention_backward_metadata(**pattern, **lengths)
    return _runner(blocks, for_forward, pattern)


def _paged(args: Any) -> Runner:
    """Its KPage kernel, which skips padding and lets neighbouring rows share their keys."""
    api, blocks = _api(), as_blocks(args, (128,))
    (q, k, _), pattern = blocks.qkv, _pattern(blocks)
    if (q.dtype, q.shape[3]) != (torch.bfloat16, 128):
        raise DeclinedError("it takes only bf16 and head size 128")
    if blocks.trains and blocks.size == 64:
        raise DeclinedError("it has no backward for blocks of 64")
    options: dict[str, Any] = {"seqlen_q": q.shape[2], "seqlen_k": k.shape[2]}
    options["with_backward"] = blocks.trains
    if blocks.order is not None:  # In padded tiles it skips the queries' padding too.
        options["q_block_sizes"] = blocks.valid_keys
    pattern["kpage"] = api.kpage_prepare_layout(**pattern, **options)
    return _runner(blocks, pattern, pattern if blocks.trains else None)


def _eight_bits(args: Any) -> Runner:
    """Its function takes bf16 tensors, so every call quantises them."""
    if not args.allow_8bit:
        raise DeclinedError("it is run only on workloads that allow 8 bits")
    api, blocks = _api(), as_blocks(args)
    if (args.q.dtype, args.q.shape[3]) != (torch.bfloat16, 128):
        raise DeclinedError("it takes only bf16 and head size 128")
    forward = api.block_sparse_attention_fp8_forward
    runner = blocks.runner(partial(_out, forward, *blocks.qkv, **_pattern(blocks)))
    return replace(runner, approximate=True)


_OPS = ("block_sparse", "sliding_tile")
PEERS = (
    *(Peer("cudnn-sparse", op, _sixteen_bits, compiles=True) for op in (*_OPS, "sliding_chunk_2d")),
    *(
        Peer("cudnn-fp8", op, _eight_bits, no_backward="it has no backward", compiles=True)
        for op in _OPS
    ),
    *(Peer("cudnn-kpage", op, _paged, compiles=True) for op in _OPS),
)
