"""`scaled_dot_product_attention`: on cuDNN, unmasked as a yardstick, and masked on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner, require_plain_decoding
from attn_dispatch.bench.workloads import DENSE_CPU, DENSE_CUDNN
from attn_dispatch.ops import block_sparse, sliding_chunk_2d, sliding_tile, split_k
from attn_dispatch.plugin import SplitKArgs

MOST_MASK_BYTES = 4 << 30
# Query rows of the mask that are worked out at a time.
MASK_ROWS = 256


def _unmasked(backend: SDPBackend, args: Any) -> Runner:
    def forward() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(args.q, args.k, args.v, enable_gqa=True)

    return Runner(forward)


def _cudnn(args: SplitKArgs) -> Runner:
    require_plain_decoding(args)
    if args.kv_lens is not None or args.page_table is not None or args.q.shape[2] > 1:
        raise DeclinedError("it takes no lengths, pages or causal queries at the cache's end")
    return _unmasked(SDPBackend.CUDNN_ATTENTION, args)


def _masked(visible: Callable[[Any, Tensor], Tensor], args: Any) -> Runner:
    q, k, v = args[:3]
    if isinstance(args, SplitKArgs):
        require_plain_decoding(args)
    if any(getattr(args, name, None) is not None for name in ("rel_bias", "page_table")):
        raise DeclinedError("it is run without biases and pages only")
    if math.prod(q.shape[:3]) * k.shape[2] * q.itemsize > MOST_MASK_BYTES:
        raise DeclinedError(f"its dense mask would pass {MOST_MASK_BYTES >> 30} GiB")
    rows = torch.arange(q.shape[2]).split(MASK_ROWS)
    seen = torch.cat([visible(args, some) for some in rows], dim=2)
    # Additive already: a boolean mask would be converted on every call.
    mask = torch.where(seen, q.new_zeros(()), -math.inf)
    grouped = k.shape[1] != q.shape[1]
    return Runner(partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=grouped))


PEERS = (
    Peer("cudnn-sdpa", "split_k", _cudnn),
    Peer(DENSE_CUDNN, "sliding_tile", partial(_unmasked, SDPBackend.CUDNN_ATTENTION)),
    Peer(DENSE_CPU, "sliding_tile", partial(_unmasked, SDPBackend.FLASH_ATTENTION), ("cpu",)),
    *(
        Peer("masked-sdpa", op.SPEC.name, partial(_masked, op.visible), devices=("cpu",))
        for op in (block_sparse, sliding_tile, sliding_chunk_2d, split_k)
    ),
)
