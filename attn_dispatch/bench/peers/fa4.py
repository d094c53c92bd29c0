"""FlashAttention 4. Its lists of blocks are built beforehand, and not timed."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner, require_plain_decoding
from attn_dispatch.bench.peers.blocks import Blocks, as_blocks, listed
from attn_dispatch.plugin import SplitKArgs

BACKWARD_BLOCK = 128


def _library(module: str = "interface") -> Any:
    return importlib.import_module(f"flash_attn.cute.{module}")


@functools.cache
def _short_block_mask(size: int) -> Any:
    """A `mask_mod` whose one auxiliary tensor holds the valid keys of each block."""
    cutlass, cute = map(importlib.import_module, ("cutlass", "cutlass.cute"))
    as_vector = _library("utils").scalar_to_ssa

    def is_valid(batch: Any, head: Any, query: Any, key: Any, lengths: Any, tensors: Any) -> Any:
        block = key[0] // size
        return key < as_vector(block * size + tensors[0][block], cutlass.Int32)

    return cute.jit(is_valid)


def _lists(blocks: Blocks, *, by_key: bool) -> Any:
    """The short blocks, to which it applies a mask, and the full ones."""
    short = torch.zeros_like(blocks.chosen)
    if blocks.valid_keys is not None:
        short = blocks.chosen & (blocks.valid_keys < blocks.size)
    kinds = (short, blocks.chosen & ~short)
    lists = (t.contiguous() for kind in kinds for t in listed(kind.mT if by_key else kind))
    record = _library("block_sparsity").BlockSparseTensorsTorch
    return record(*lists, block_size=(blocks.size, blocks.size))


def _tiled(args: Any) -> Runner:
    # On blocks of 64 it is a third slower, which costs more than the padding.
    attend, blocks = _library().flash_attn_func, as_blocks(args, (BACKWARD_BLOCK,))
    options = {"block_sparse_tensors": _lists(blocks, by_key=False)}
    if blocks.trains:
        if blocks.size != BACKWARD_BLOCK:
            raise DeclinedError(f"its backward takes only blocks of {BACKWARD_BLOCK}")
        options["block_sparse_tensors_bwd"] = _lists(blocks, by_key=True)
    if blocks.valid_keys is not None:
        options |= {"mask_mod": _short_block_mask(blocks.size), "aux_tensors": [blocks.valid_keys]}

    def forward() -> Tensor:
        out: Tensor = attend(*(t.transpose(1, 2) for t in blocks.qkv), **options)[0]
        return out.transpose(1, 2)

    return blocks.runner(forward)


def _decoding(args: SplitKArgs) -> Runner:
    attend = _library().flash_attn_varlen_func
    require_plain_decoding(args)
    # The cache is put in the layout that it is written for.
    q, k, v = (t.transpose(1, 2).contiguous() for t in args[:3])
    options = {
        "seqused_k": None if args.kv_lens is None else args.kv_lens.int(),
        "page_table": args.page_table,
        "causal": q.shape[1] > 1,
        # 0 lets it choose. It cannot split the keys on Hopper.
        "num_splits": 1 if torch.cuda.get_device_capability()[0] == 9 else 0,
    }
    return Runner(lambda: attend(q, k, v, **options)[0].transpose(1, 2))


PEERS = (
    *(
        Peer("fa4", op, _tiled, compiles=True)
        for op in ("block_sparse", "sliding_tile", "sliding_chunk_2d")
    ),
    Peer("fa4", "split_k", _decoding, compiles=True),
)
