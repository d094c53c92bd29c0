"""FastVideo's block-sparse kernels (SM90 and Triton) and its sliding-tile kernel."""

from __future__ import annotations

import importlib
import os
from functools import partial

import torch
from torch import Tensor

from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner
from attn_dispatch.plugin import BlockSparseArgs, SlidingTileArgs

BLOCK_SIZE = 64
TILE = (6, 8, 8)
# Its canvases, and whether each is followed by text.
CANVASES: dict[tuple[int, ...], bool] = {
    (30, 48, 80): True,
    (36, 48, 48): False,
    (18, 48, 80): False,
}


def _require_extension(*functions: str) -> None:
    """Fails where the package itself would run Triton without a word."""
    extension = importlib.import_module("fastvideo_kernel._C.fastvideo_kernel_ops")
    for function in functions:
        if not hasattr(extension, function):
            raise DeclinedError(f"its extension was built without {function}")
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        raise DeclinedError("it needs a Hopper GPU")
    if os.environ.get("FASTVIDEO_KERNEL_VSA_FORCE_TRITON") == "1":
        raise DeclinedError("FASTVIDEO_KERNEL_VSA_FORCE_TRITON is set")


def _block_sparse(args: BlockSparseArgs, *, triton: bool) -> Runner:
    from fastvideo_kernel import block_sparse_attn

    if not triton:
        _require_extension("block_sparse_fwd", "block_sparse_bwd")
    q, k, v, mask = args[:4]
    if args.block_size != BLOCK_SIZE or q.dtype != torch.bfloat16:
        raise DeclinedError(f"it takes only bf16 and blocks of {BLOCK_SIZE}")
    full = torch.full(mask.shape[-1:], BLOCK_SIZE, dtype=torch.int32, device=q.device)
    sizes = full if args.kv_block_sizes is None else args.kv_block_sizes[0]

    def forward() -> Tensor:
        # It reads this on every call, and the two peers may take turns in one process.
        os.environ["FASTVIDEO_VSA_TRITON"] = "1" if triton else "0"
        out: Tensor = block_sparse_attn(q, k, v, mask, sizes)[0]
        return out

    return Runner(forward)


def _retune_triton() -> None:
    from fastvideo_kernel.triton_kernels.block_sparse_attn_triton import _attn_fwd_sparse

    _attn_fwd_sparse.cache.clear()


def _sliding_tile(args: SlidingTileArgs) -> Runner:
    from fastvideo_kernel import sliding_tile_attention

    _require_extension("sta_fwd")
    q, text = args.q, args.text_tokens
    if CANVASES.get(args.canvas) != (text > 0) or args.video_start:
        raise DeclinedError("it has three fixed canvases, and text after one of them")
    if (args.tile, args.order, q.dtype, q.shape[3]) != (TILE, "tile", torch.bfloat16, 128):
        raise DeclinedError(f"it takes only bf16, head size 128 and tiles of {TILE} in tile order")
    canvas = "x".join(map(str, args.canvas))
    return Runner(partial(sliding_tile_attention, *args[:3], args.window, text, text > 0, canvas))


PEERS = (
    Peer("fastvideo-sm90", "block_sparse", partial(_block_sparse, triton=False)),
    Peer(
        "fastvideo-triton",
        "block_sparse",
        partial(_block_sparse, triton=True),
        compiles=True,
        retune=_retune_triton,
    ),
    Peer("fastvideo-sm90", "sliding_tile", _sliding_tile, no_backward="it has no backward"),
)
