"""Each op as a pattern of whole blocks, made on the device with no wait for it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch.plugin import BlockSparseArgs, SlidingTileArgs, device_constant, schedules
from attn_dispatch_cudnn.layout import Layout, video_blocks


class Pattern(NamedTuple):
    chosen: Tensor
    """Boolean, `[B or 1, H or 1, rows, columns]`."""
    span: int
    """How many blocks share a row of `chosen`, or a column."""
    sizes: Tensor | None
    """Contiguous int32 `[B or 1, key blocks]`: how many of a block's first slots are valid."""
    tokens: Tensor | None = None
    """The token in each slot, or -1, where they are reordered."""


def _valid_keys(args: BlockSparseArgs, block: int) -> Tensor:
    """From each block's start on, and not yet cut to the block."""
    keys, given = args.k.shape[2], args.kv_block_sizes
    if given is not None and args.block_size == block and keys % block == 0:
        return given
    first = torch.arange(0, keys, block, device=args.k.device)
    present = (keys - first)[None]
    if given is None:
        return present
    return present.minimum(
        given[:, first // args.block_size].clamp(min=0) - first % args.block_size
    )


def _masked(args: BlockSparseArgs, layout: Layout) -> Pattern:
    block, sizes = layout.block, None
    if layout.short_blocks:
        sizes = _valid_keys(args, block).clamp(0, block).int().contiguous()
    return Pattern(args.block_mask, args.block_size // block, sizes)


class _VideoBlocks(NamedTuple):
    """Each field has one entry for each block, or one such tensor for each axis."""

    position: list[Tensor]
    """Of its tile, in tiles."""
    extent: list[Tensor]
    """Of its tile, in tokens."""
    first: Tensor
    """The number of its first token within the tile."""
    left: Tensor
    """The tile's tokens from that one on."""


def _video_blocks(args: SlidingTileArgs, block: int) -> _VideoBlocks:
    device, (frames, rows, columns) = args.q.device, args.tile_counts
    tiles = torch.arange(frames * rows * columns, device=device)
    position = [tiles // (rows * columns), tiles // columns % rows, tiles % columns]
    axes = zip(position, args.canvas, args.tile, strict=True)
    extent = [(side - at * step).clamp(max=step) for at, side, step in axes]
    volume = extent[0] * extent[1] * extent[2]
    count = (volume + (block - 1)) // block
    ends = count.cumsum(0)
    blocks = torch.arange(video_blocks(args, block), device=device)
    owner = torch.searchsorted(ends, blocks, right=True)
    *own, volume, start = torch.stack([*position, *extent, volume, ends - count])[:, owner]
    first = (blocks - start) * block
    return _VideoBlocks(own[:3], own[3:], first, volume - first)


def _in_window(args: SlidingTileArgs, position: list[Tensor]) -> Tensor:
    """`[H or 1, video blocks, video blocks]`."""
    windows = args.window if len(set(args.window)) > 1 else args.window[:1]
    by_axis = device_constant([size for window in windows for size in window], args.q.device)
    sees = []
    for at, size, count in zip(position, by_axis.view(-1, 3).T, args.tile_counts, strict=True):
        first = schedules.window_start(at[:, None], size[:, None, None], count)
        sees.append((first <= at) & (at < first + size[:, None, None]))
    return sees[0] & sees[1] & sees[2]


def _video_tokens(args: SlidingTileArgs, video: _VideoBlocks, block: int) -> Tensor:
    slots = torch.arange(block, device=args.q.device)[:, None]
    if args.order == "tile":
        tokens = torch.arange(args.video_tokens, device=args.q.device).view(-1, block).T
    else:
        inside, (_, rows, columns) = video.first + slots, video.extent
        offset = (inside // (rows * columns), inside // columns % rows, inside % columns)
        axes = zip(video.position, args.tile, offset, strict=True)
        frame, row, column = (at * step + further for at, step, further in axes)
        tokens = (frame * args.canvas[1] + row) * args.canvas[2] + column
    return torch.where(slots < video.left, tokens + args.video_start, -1).T.flatten()


def _tiled(args: SlidingTileArgs, layout: Layout) -> Pattern:
    block, video = layout.block, _video_blocks(args, layout.block)
    text_blocks = layout.key_blocks - len(video.first)
    text_slots = torch.arange(text_blocks * block, device=args.q.device)

    def joined(of_video: Tensor, of_text: Tensor) -> Tensor:
        return torch.cat((of_text, of_video) if args.text_first else (of_video, of_text), -1)

    chosen, sizes, tokens = _in_window(args, video.position), None, None
    if text_blocks:
        chosen = pad(
            chosen, ((text_blocks, 0) if args.text_first else (0, text_blocks)) * 2, value=1
        )
    if layout.short_blocks:
        valid = args.text_tokens
        lengths = valid if args.text_len is None else args.text_len.clamp(0, valid)[:, None]
        left = lengths - text_slots[None, ::block]
        sizes = joined(video.left.expand(len(left), -1), left).clamp(0, block).int()
    if layout.reordered:
        text = torch.where(text_slots < args.text_tokens, text_slots + args.text_start, -1)
        tokens = joined(_video_tokens(args, video, block), text)
    return Pattern(chosen[None], 1, sizes, tokens)


def describe(args: BlockSparseArgs | SlidingTileArgs, layout: Layout) -> Pattern:
    return _masked(args, layout) if isinstance(args, BlockSparseArgs) else _tiled(args, layout)
