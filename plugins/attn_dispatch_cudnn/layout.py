"""How a problem's tokens fill whole blocks, from its shapes alone."""

import itertools
import math
from typing import NamedTuple

from attn_dispatch.plugin import BlockSparseArgs, Direction, Problem, SlidingTileArgs
from attn_dispatch_cudnn.architectures import ARCHITECTURES

# Blocks of 128 run about a tenth faster, and the work grows with the square of the slots.
MOST_SLOTS_FOR_LARGER_BLOCKS = 1.05


class Layout(NamedTuple):
    """The library sees slots: the tokens, with gaps that fill each short block."""

    block: int
    query_blocks: int
    key_blocks: int
    capacity: int
    """The places in each query block's list of key blocks."""
    short_blocks: bool
    """Whether a block may have fewer valid keys than slots."""
    reordered: bool = False
    """Whether some token lies in a slot of another number."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _capacity(longest_list: int) -> int:
    """One of four sizes in each octave, since the backward compiles anew for each."""
    step = max(32, 1 << longest_list.bit_length() >> 3)
    return ceil_div(longest_list, step) * step


def _masked(args: BlockSparseArgs, block: int) -> Layout:
    queries, keys = args.q.shape[2], args.k.shape[2]
    key_blocks = ceil_div(keys, block)
    short = args.kv_block_sizes is not None or keys % block != 0
    return Layout(block, ceil_div(queries, block), key_blocks, _capacity(key_blocks), short)


def video_blocks(args: SlidingTileArgs, block: int) -> int:
    """Each tile starts a block. On each axis only the last tile can be short."""
    sides = zip(args.canvas, args.tile, strict=True)
    kinds = itertools.product(*(((step, side // step), (side % step, 1)) for side, step in sides))
    return sum(
        ceil_div(math.prod(edge for edge, _ in kind), block) * math.prod(n for _, n in kind)
        for kind in kinds
    )


def _tiled(args: SlidingTileArgs, block: int) -> Layout:
    blocks = video_blocks(args, block) + ceil_div(args.text_tokens, block)
    tiles = max(map(math.prod, args.window), default=0)
    in_window = tiles * tokens_that_choose_alike(args) // block
    capacity = _capacity(blocks if args.text_tokens else min(blocks, in_window))
    short = args.text_len is not None or blocks * block != args.q.shape[2]
    reordered = args.order == "raster" or args.video_start % block != 0
    return Layout(block, blocks, blocks, capacity, short, reordered)


def tokens_that_choose_alike(args: BlockSparseArgs | SlidingTileArgs) -> int:
    """Those of a block of the mask, or of a whole tile. The library's block must divide them."""
    if isinstance(args, BlockSparseArgs):
        return args.block_size
    return math.prod(map(min, args.tile, args.canvas))


def in_blocks(args: BlockSparseArgs | SlidingTileArgs, block: int) -> Layout:
    return _masked(args, block) if isinstance(args, BlockSparseArgs) else _tiled(args, block)


def best(problem: Problem, direction: Direction) -> Layout | None:
    """None if no kernel for the device takes the problem."""
    layouts = [
        layout
        for kernel in ARCHITECTURES[problem.device.architecture].formats[direction]
        if problem.dtype in kernel.dtypes
        and problem.head_size in kernel.head_sizes
        and tokens_that_choose_alike(problem.args) % kernel.block == 0
        for layout in [in_blocks(problem.args, kernel.block)]
        if kernel.short_blocks or not layout.short_blocks
    ]
    fewest = min((layout.block * layout.key_blocks for layout in layouts), default=0)
    most = MOST_SLOTS_FOR_LARGER_BLOCKS * fewest
    return next((layout for layout in layouts if layout.block * layout.key_blocks <= most), None)
