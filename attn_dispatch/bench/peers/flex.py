"""Compiled FlexAttention. Its BlockMask is built beforehand, and is not timed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner, compiled
from attn_dispatch.bench.peers.blocks import listed, sorted_into_chunks, tile_blocks
from attn_dispatch.plugin import BlockSparseArgs, SlidingChunk2dArgs, SlidingTileArgs

FLEX_BLOCK = 128
# Past this the eager mask builder, which holds every (query, key) pair, needs too much memory.
MOST_EAGER_TOKENS = 1 << 15


def _attend(tensors: tuple[Any, ...], mask: BlockMask, **options: Any) -> Callable[[], Tensor]:
    return partial(compiled(flex_attention), *tensors[:3], block_mask=mask, **options)


def _block_sparse(args: BlockSparseArgs) -> Runner:
    chosen, size = args.block_mask, args.block_size
    if args.kv_block_sizes is None:
        mask = BlockMask.from_kv_blocks(*listed(chosen), BLOCK_SIZE=size)
    else:
        valid = args.kv_block_sizes[0]
        mask = BlockMask.from_kv_blocks(
            *listed(chosen & (valid < size)),
            *listed(chosen & (valid == size)),
            BLOCK_SIZE=size,
            mask_mod=lambda batch, head, query, key: key % size < valid[key // size],
        )
    # Its default tiles are larger than a small block.
    tiles = {"BLOCK_M": size, "BLOCK_N": size, "num_warps": 4} if size < FLEX_BLOCK else None
    return Runner(_attend(args, mask, kernel_options=tiles))


def _sliding_tile(args: SlidingTileArgs) -> Runner:
    chosen = tile_blocks(args, (FLEX_BLOCK,)).chosen
    return Runner(_attend(args, BlockMask.from_kv_blocks(*listed(chosen))))


def _chunk_mask(
    args: SlidingChunk2dArgs, chunk_of: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> BlockMask:
    """The cheapest mask_mod, given the chunk coordinates of a grid token."""
    if args.rel_bias is not None:
        raise DeclinedError("it is run without biases only")
    if args.mode == "cyclic":
        raise DeclinedError('it is not run in mode "cyclic"')
    first, tokens = args.num_global, args.q.shape[2]
    reach = args.window if args.mode == "exact" else 1
    offset = None if args.neighbor is None else args.neighbor.tolist()

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        (x, y), (key_x, key_y) = chunk_of(query - first), chunk_of(key - first)
        if offset is None:
            near = (key_x >= x - reach) & (key_x <= x + reach)
            near = near & (key_y >= y - reach) & (key_y <= y + reach)
        else:
            own = (key_x == x) & (key_y == y)
            near = own | ((key_x == x + offset[0]) & (key_y == y + offset[1]))
        return near | (query < first) | (key < first) if first else near

    build: Any = create_block_mask if tokens <= MOST_EAGER_TOKENS else compiled(create_block_mask)
    mask: BlockMask = build(sees, None, None, tokens, tokens, device=args.q.device)
    return mask


def _chunks_in_raster_order(args: SlidingChunk2dArgs) -> Runner:
    # Mode "exact" is a matter of single tokens.
    width, window = args.grid[1], 1 if args.mode == "exact" else args.window
    mask = _chunk_mask(args, lambda token: (token // width // window, token % width // window))
    return Runner(_attend(args, mask))


def _chunks_in_chunk_order(args: SlidingChunk2dArgs) -> Runner:
    """Its best case: the tokens of each chunk are put together beforehand, free of charge."""
    if args.mode == "exact":
        raise DeclinedError('mode "exact" has no chunks')
    copies, order = sorted_into_chunks(args)
    across, area = args.grid[1] // args.window, args.window**2
    mask = _chunk_mask(args, lambda token: (token // area // across, token // area % across))
    return Runner(_attend(copies, mask), copies, order)


PEERS = (
    Peer(
        "flex",
        "block_sparse",
        _block_sparse,
        no_backward="its backward does not compile for blocks of 64",
        compiles=True,
    ),
    Peer("flex", "sliding_tile", _sliding_tile, compiles=True),
    Peer("flex", "sliding_chunk_2d", _chunks_in_raster_order, compiles=True),
    Peer("flex-chunked", "sliding_chunk_2d", _chunks_in_chunk_order, compiles=True),
)
