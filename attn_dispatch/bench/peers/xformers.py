"""xFormers' Triton split-K decoder."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from torch import Tensor

from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner, require_plain_decoding
from attn_dispatch.plugin import SplitKArgs


def _import_fmha() -> Any:
    """It takes any `flash_attn` for version 2, and fails to import beside version 4 alone."""
    found = importlib.util.find_spec("flash_attn")
    if found is None or importlib.util.find_spec("flash_attn.flash_attn_interface"):
        return importlib.import_module("xformers.ops.fmha")
    package = sys.modules["flash_attn"]
    sys.modules["flash_attn"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("xformers.ops.fmha")
    finally:
        sys.modules["flash_attn"] = package


def _prepare(args: SplitKArgs) -> Runner:
    fmha = _import_fmha()
    # Set by its compiled library, which loads under one torch version and is not needed here.
    fmha.common._built_with_cuda = True
    require_plain_decoding(args)
    if args.page_table is not None:
        raise DeclinedError("it is run on padded caches only")
    batch, heads, queries, size = args.q.shape
    kv_heads, capacity = args.k.shape[1:3]
    q, k, v = (tensor.transpose(1, 2) for tensor in args[:3])

    bias = None
    if args.kv_lens is not None or queries > 1:
        lengths = args.key_range()[1].tolist()
        bias = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            [queries] * batch, capacity, lengths, device=q.device
        )
        # With lengths it wants the whole batch as one sequence, which takes a copy.
        q, k, v = (tensor.flatten(0, 1).unsqueeze(0).contiguous() for tensor in (q, k, v))
    q = q.unflatten(2, (kv_heads, -1))
    k, v = (tensor.unsqueeze(3).expand(-1, -1, -1, heads // kv_heads, -1) for tensor in (k, v))

    def forward() -> Tensor:
        out: Tensor = fmha.memory_efficient_attention_forward(
            q, k, v, attn_bias=bias, op=fmha.triton_splitk.FwOp
        )
        return out.reshape(batch, queries, heads, size).transpose(1, 2)

    return Runner(forward)


PEERS = (Peer("xformers", "split_k", _prepare, no_backward="it has no backward", compiles=True),)
