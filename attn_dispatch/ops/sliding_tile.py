"""Video attention in which a tile of queries sees a window of tiles, and the text."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch.ops._formula import masked_attention, qkv_bytes, query_rows


class SlidingTileArgs(NamedTuple):
    """The arguments of `sliding_tile` as a kernel gets them."""

    q: Tensor
    k: Tensor
    v: Tensor
    text_len: Tensor | None
    """`[B or 1]`; None when all text is valid."""
    canvas: tuple[int, ...]
    tile: tuple[int, ...]
    window: tuple[tuple[int, ...], ...]
    """One triple per query head, cut to the number of tiles on each axis."""
    order: str
    scale: float
    text_first: bool = False
    allow_8bit: bool = False

    @property
    def tile_counts(self) -> tuple[int, ...]:
        """The tiles on each axis, short ones included."""
        return _tile_counts(self.canvas, self.tile)

    @property
    def video_tokens(self) -> int:
        return math.prod(self.canvas)

    @property
    def text_tokens(self) -> int:
        """Padding included."""
        return self.q.shape[2] - self.video_tokens

    @property
    def video_start(self) -> int:
        """The number of the video's first token."""
        return self.text_tokens if self.text_first else 0

    @property
    def text_start(self) -> int:
        """The number of the text's first token."""
        return 0 if self.text_first else self.video_tokens


def _tile_counts(canvas: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(canvas, tile, strict=True))


def _windows(window: Any, heads: int, counts: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    per_head = isinstance(window, tuple | list) and all(isinstance(w, tuple | list) for w in window)
    if per_head and len(window) != heads:
        raise checks.wrong(
            "window", f"has {len(window)} triples", f"one, or one for each of the {heads} heads"
        )
    triples = [
        checks.sizes("window", w, 3, saturates=True) for w in (window if per_head else [window])
    ]
    for triple in triples:
        for size, count in zip(triple, counts, strict=True):
            if size < count and size % 2 == 0:
                raise checks.wrong(
                    "window",
                    f"has {triple}, whose {size} is even and so has no centre",
                    f"odd sizes, or ones that cover the {tuple(counts)} tiles",
                    "Windows count tiles, not tokens.",
                )
    cut = tuple(tuple(map(min, triple, counts)) for triple in triples)
    return cut if per_head else cut * heads


def normalize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    canvas: Sequence[int],
    tile: Sequence[int],
    window: Sequence[int] | Sequence[Sequence[int]],
    order: str,
    text_len: Tensor | None = None,
    text_first: bool = False,
    allow_8bit: bool = False,
    scale: float | None = None,
) -> SlidingTileArgs:
    checks.check_self_attention(q, k, v)
    canvas, tile = checks.sizes("canvas", canvas, 3), checks.sizes("tile", tile, 3, saturates=True)
    order = checks.one_of("order", order, ("tile", "raster"))
    if q.shape[2] < math.prod(canvas):
        expected = f"at least the {math.prod(canvas)} of `canvas` = {canvas}"
        raise checks.wrong("q", f"has {q.shape[2]} tokens", expected)
    if order == "tile" and any(size % step for size, step in zip(canvas, tile, strict=True)):
        fix = 'order="raster" takes any canvas.'
        raise checks.wrong("tile", f"is {tile}", f"one that divides `canvas` = {canvas}", fix)
    if text_len is not None and not checks.broadcasts(text_len.shape, q.shape[:1]):
        raise checks.wrong_shape("text_len", text_len, f"an int or [B] = [{q.shape[0]}]")
    windows = _windows(window, q.shape[1], _tile_counts(canvas, tile))
    scale = checks.resolve_scale(scale, q)
    text_first = checks.flag("text_first", text_first)
    allow_8bit = checks.flag("allow_8bit", allow_8bit)
    return SlidingTileArgs(
        q, k, v, text_len, canvas, tile, windows, order, scale, text_first, allow_8bit
    )


def check_values(args: SlidingTileArgs, names: Collection[str]) -> None:
    if args.text_len is not None:
        meaning = f"the tokens {'before' if args.text_first else 'after'} the video"
        checks.check_range("text_len", args.text_len, args.text_tokens, meaning)


def window_start(position: Tensor, size: Tensor | int, count: Tensor | int) -> Tensor:
    """The first tile that the tile at `position` sees; at a border the window shifts inward."""
    return (position - size // 2).clamp(min=0).minimum(position * 0 + count - size)


def valid_text(args: SlidingTileArgs) -> Tensor:
    """How many text tokens count: `[B]`."""
    if args.text_len is None:
        return torch.full(args.q.shape[:1], args.text_tokens, device=args.q.device)
    return args.text_len.clamp(0, args.text_tokens).expand(args.q.shape[0])


def _is_text(args: SlidingTileArgs, tokens: Tensor) -> Tensor:
    return tokens < args.text_tokens if args.text_first else tokens >= args.video_tokens


def _tile_positions(args: SlidingTileArgs, tokens: Tensor) -> list[Tensor]:
    tokens = (tokens - args.video_start).clamp(0, args.video_tokens - 1)
    if args.order == "tile":
        return list(torch.unravel_index(tokens // math.prod(args.tile), args.tile_counts))
    places = torch.unravel_index(tokens, args.canvas)
    return [place // step for place, step in zip(places, args.tile, strict=True)]


def visible(args: SlidingTileArgs, rows: Tensor) -> Tensor:
    keys = torch.arange(args.k.shape[2], device=rows.device)
    windows = torch.tensor(args.window, dtype=torch.long, device=rows.device).view(-1, 3, 1, 1)
    query_tiles, key_tiles = _tile_positions(args, rows[:, None]), _tile_positions(args, keys)
    in_window = torch.ones((), dtype=torch.bool, device=rows.device)
    for axis, count in enumerate(args.tile_counts):
        first = window_start(query_tiles[axis], windows[:, axis], count)
        in_window = in_window & (first <= key_tiles[axis])
        in_window = in_window & (key_tiles[axis] < first + windows[:, axis])
    valid = keys < args.text_start + valid_text(args).view(-1, 1, 1, 1)
    return torch.where(_is_text(args, keys), valid, in_window | _is_text(args, rows[:, None]))


def dense(args: SlidingTileArgs, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows = query_rows(args.q, rows)
    return masked_attention(args.q[:, :, rows], args.k, args.v, visible(args, rows), args.scale)


def _axis_pairs(length: int, step: int, window: int) -> int:
    count = -(-length // step)
    missing = count * step - length
    # Only the last tile is short, and only the queries whose window ends at the border see it.
    beside_border = length if window == count else (window // 2 + 1) * step - missing
    return length * window * step - beside_border * missing


def flops(args: SlidingTileArgs) -> int:
    batch, heads, length, head_size = args.q.shape
    within_video = sum(math.prod(map(_axis_pairs, args.canvas, args.tile, w)) for w in args.window)
    text_to_video = args.text_tokens * args.video_tokens
    text = batch * args.text_tokens if args.text_len is None else int(valid_text(args).sum())
    return 4 * head_size * (batch * (within_video + heads * text_to_video) + heads * length * text)


def describe(args: SlidingTileArgs) -> str:
    """A canvas that is too small turns video into text, which no check can tell."""
    canvas, text = "x".join(map(str, args.canvas)), f"{args.text_tokens:,} text"
    video = f"{args.video_tokens:,} video"
    if not args.text_tokens:
        return f"{video} tokens ({canvas}), no text"
    if args.text_first:
        return f"{text} tokens, then {video} ({canvas})"
    return f"{video} tokens ({canvas}), then {text}"


SPEC = OpSpec(
    name="sliding_tile",
    tensors=(*map(TensorArg, "qkv"), TensorArg("text_len", "index", 1)),
    normalize=normalize,
    check_values=check_values,
    dense=dense,
    visible=visible,
    flops=flops,
    bytes=qkv_bytes,
    describe=describe,
    permissions=("allow_8bit",),
)
