"""The attention functions of `fastvideo_kernel` on the `block_sparse` and `sliding_tile` ops."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch.compat._block_maps import (
    block_sparse_attn,
    block_sparse_attn_128,
    block_sparse_attn_128_bshd,
    block_sparse_attn_256,
    block_sparse_attn_256_bshd,
    block_sparse_attn_from_indices,
    heads_first,
    mismatch,
)
from attn_dispatch.compat._block_means import attend_between_means, spread_like
from attn_dispatch.compat._video_tiles import MOST_TOKENS, VideoTiles, build_tables

__all__ = [
    "VideoTiles",
    "block_sparse_attn",
    "block_sparse_attn_128",
    "block_sparse_attn_128_bshd",
    "block_sparse_attn_256",
    "block_sparse_attn_256_bshd",
    "block_sparse_attn_from_indices",
    "sliding_tile_attention",
    "video_sparse_attn",
    "video_sparse_attn_bshd",
]

_SLIDING_TILE = (6, 8, 8)


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Sequence[Sequence[int]],
    text_length: int,
    has_text: bool = True,
    seq_shape: str = "30x48x80",
    *,
    allow_8bit: bool = False,
) -> Tensor:
    """Sliding tile attention over `[B,H,S,D]`: the video in (6, 8, 8) tiles, then any text.

    Args:
        window_size: One `(t, h, w)` for each head, in tiles. An even size acts as the next odd one.
        text_length: How many of the tokens after the video are valid.
        seq_shape: Any canvas, as "TxHxW". Where the tile does not divide it, the edge tiles are
            short and unpadded, as in `VideoTiles.order`.
        allow_8bit: Lets a forward without gradients multiply in 8 bits, if its kernel can.
    """
    canvas = _canvas(seq_shape)
    video = math.prod(canvas)
    if q.ndim != 4 or q.shape[2] < video or (not has_text and (q.shape[2] > video or text_length)):
        raise ad.InvalidInputError(
            f"`q` has shape {list(q.shape)} and `text_length` is {text_length}; expected [B,H,S,D] "
            f"with the {video} tokens of `seq_shape` = {seq_shape!r}, and text only if `has_text`."
        )
    text = q.shape[2] - video
    if isinstance(text_length, int) and not 0 <= text_length <= text:
        raise ad.InvalidInputError(
            f"`text_length` is {text_length}; expected 0 to {text}, the tokens after the video."
        )
    options: dict[str, Any] = {
        "canvas": canvas,
        "tile": _SLIDING_TILE,
        "window": _odd_windows(window_size),
        "text_len": text_length if has_text else None,
        "allow_8bit": allow_8bit,
    }
    out: Tensor
    if all(size % step == 0 for size, step in zip(canvas, _SLIDING_TILE, strict=True)):
        out = ad.sliding_tile(q, k, v, order="tile", **options)
        return out
    if k.shape[2:] != q.shape[2:] or v.shape[2:] != q.shape[2:]:
        raise mismatch(q, k, v, "equal lengths and head sizes")
    tiles = build_tables(canvas, _SLIDING_TILE, q.device)
    text_places = torch.arange(video, q.shape[2], device=q.device)
    to_raster = torch.cat([tiles.inverse, text_places])
    q, k, v = (tensor.index_select(2, to_raster) for tensor in (q, k, v))
    out = ad.sliding_tile(q, k, v, order="raster", **options)
    return out.index_select(2, torch.cat([tiles.order, text_places]))


def _canvas(seq_shape: str) -> list[int]:
    sizes = seq_shape.split("x") if isinstance(seq_shape, str) else []
    if len(sizes) != 3 or not all(_is_size(size) for size in sizes):
        raise ad.InvalidInputError(f'`seq_shape` is {seq_shape!r}; expected one like "18x48x80".')
    return [int(size) for size in sizes]


def _is_size(text: str) -> bool:
    return text.isdecimal() and len(text) <= len(str(MOST_TOKENS)) and int(text) > 0


def _odd_windows(window_size: Sequence[Sequence[int]]) -> list[list[int]]:
    """FastVideo reaches `size // 2` tiles to either side of the centre."""
    try:
        return [[min(size, MOST_TOKENS) // 2 * 2 + 1 for size in window] for window in window_size]
    except TypeError:
        raise ad.InvalidInputError(
            f"`window_size` is {window_size!r}; expected one (t, h, w) for each head."
        ) from None


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
    *,
    allow_8bit: bool = False,
) -> Tensor:
    """Attention between block means, plus token attention to each block's `topk` best blocks.

    Args:
        q, k, v: `[B,H,S,D]` in blocks padded with zeros, as `VideoTiles.pad` gives them.
        variable_block_sizes, q_variable_block_sizes: The real tokens in each key and query block.
        block_size: A tile's `(t, h, w)`. An int is the edge of a cubic tile, or else the tokens
            in a block; the number of blocks tells which.
        compress_attn_weight: Multiplies the attention between means; broadcasts to `q`.
        allow_8bit: Lets the token attention multiply in 8 bits where it needs no gradients. The
            choice of blocks stays the same.
    """
    ranks_fit = q.ndim == k.ndim == 4 and v.shape == k.shape
    if not ranks_fit or (q.shape[:2], q.shape[3]) != (k.shape[:2], k.shape[3]):
        raise mismatch(q, k, v, "[B,H,Sq,D], and [B,H,Skv,D] twice")
    if not (_is_integer(topk) or topk == math.inf) or topk < 0:
        raise ad.InvalidInputError(f"`topk` is {topk}; expected a number of blocks, at least 0.")
    tokens = _block_tokens(block_size, variable_block_sizes.numel(), k.shape[2])
    q_sizes = _block_sizes("q_variable_block_sizes", q_variable_block_sizes, q, tokens)
    kv_sizes = _block_sizes("variable_block_sizes", variable_block_sizes, k, tokens)

    q, k, v = (tensor.unflatten(2, (-1, tokens)) for tensor in (q, k, v))
    coarse, scores = attend_between_means(q, k, v, q_sizes, kv_sizes)
    best = scores.topk(min(topk, scores.shape[-1]), sorted=False).indices
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)

    # Both branches start from the blocked views, where the means' gradients need no expanding.
    q, k, v = (tensor.flatten(2, 3) for tensor in (q, k, v))
    fine = ad.block_sparse(
        q, k, v, chosen, kv_block_sizes=kv_sizes, block_size=tokens, allow_8bit=allow_8bit
    )
    fine = fine.unflatten(2, (-1, tokens))
    # Spread last, so that its gradient shrinks to a row a block before `fine`'s backward allocates.
    coarse = spread_like(coarse, fine)
    if compress_attn_weight is None:
        return torch.add(fine, coarse).flatten(2, 3)
    gate = _gate(compress_attn_weight, q).unflatten(2, (-1, tokens))
    return torch.addcmul(fine, coarse, gate).flatten(2, 3)


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
    *,
    allow_8bit: bool = False,
) -> Tensor:
    """`video_sparse_attn` on `[B,S,H,D]`, as the output and `compress_attn_weight` are."""
    tensors = heads_first(q, k, v)
    gate = None if compress_attn_weight is None else _gate(compress_attn_weight, q).transpose(1, 2)
    sizes = variable_block_sizes, q_variable_block_sizes
    out = video_sparse_attn(*tensors, *sizes, topk, block_size, gate, allow_8bit=allow_8bit)
    return out.transpose(1, 2).contiguous()


def _gate(weight: Tensor, q: Tensor) -> Tensor:
    pairs = zip(reversed(weight.shape), reversed(q.shape), strict=False)
    if weight.ndim > q.ndim or any(size != 1 and size != full for size, full in pairs):
        raise ad.InvalidInputError(
            f"`compress_attn_weight` has shape {list(weight.shape)}; expected one that broadcasts "
            f"to `q`, {list(q.shape)}."
        )
    return weight.expand_as(q)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or hasattr(value, "__index__")


def _block_tokens(block_size: Any, blocks: int, length: int) -> int:
    if isinstance(block_size, Iterable):
        edges = list(block_size)
    else:
        counts_tokens = _is_integer(block_size) and block_size * blocks == length
        edges = [block_size] if counts_tokens else [block_size] * 3
    if not all(_is_integer(edge) and edge > 0 for edge in edges) or math.prod(edges) > MOST_TOKENS:
        raise ad.InvalidInputError(
            f"`block_size` is {block_size}; expected positive integers, for a block of at most "
            f"{MOST_TOKENS} tokens."
        )
    tokens: int = math.prod(edges)
    return tokens


def _block_sizes(name: str, sizes: Tensor, tensor: Tensor, tokens: int) -> Tensor:
    if sizes.ndim != 1 or sizes.shape[0] * tokens != tensor.shape[2]:
        raise ad.InvalidInputError(
            f"`{name}` has shape {list(sizes.shape)} for {tensor.shape[2]} tokens; expected one "
            f"entry for each whole block of {tokens} tokens. Check `block_size` and the padding."
        )
    return sizes.to(tensor.device)
