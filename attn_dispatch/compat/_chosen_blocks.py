"""Attention over a video in raster order, between blocks that are chosen in each call."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch import patterns
from attn_dispatch.compat._gather import has_kernel, permuted, permuted_with_means
from attn_dispatch.compat._video_tiles import MOST_TOKENS, check_video, holds_data
from attn_dispatch.plugin import device_constant


def block_tokens(tile: Sequence[int]) -> int:
    """The tokens in a block: a tile's, or for a larger one the best size that GPU kernels take."""
    tokens = math.prod(tile)
    return tokens if tokens < 64 else 256 if tokens % 256 == 0 else 128 if tokens % 128 == 0 else 64


def chosen_block_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    canvas: Sequence[int],
    tile: Sequence[int],
    text_first: bool = False,
    text_len: Tensor | Sequence[int] | int | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    scale: float | None = None,
    allow_8bit: bool = False,
    backend: Any = None,
) -> tuple[Tensor, Tensor]:
    """`sliding_tile` in raster order, with the blocks of `top_blocks` in place of a window.

    Tokens are put tile by tile, without padding, and cut into blocks of `block_tokens(tile)`; so a
    tile of 64, 128 or 256 tokens is one block. Text follows, and sees and is seen by everything,
    as are the few video tokens that share its first block. `top_k` and `top_p` choose among the
    other blocks.

    Returns:
        The output, which is `[B,S,H,D]` in memory, and the share of dense attention's pairs that
        were visited, as a 0-d tensor on the device. Nothing waits for the device.
    """
    check_video(canvas, tile)
    video, size = math.prod(canvas), block_tokens(tile)
    if not (q.ndim == k.ndim == v.ndim == 4 and video <= q.shape[2] == k.shape[2] == v.shape[2]):
        raise ad.InvalidInputError(
            f"`q`, `k` and `v` have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; "
            f"expected [B,H,S,D], with one S of at least the {video} tokens of `canvas` = {canvas}."
        )
    length = q.shape[2]
    valid = None if text_len is None else _valid_text(text_len, q, length - video) + video
    order, inverse, sizes, pairs = _tables(canvas, tile, length - video, text_first, q.device)
    if has_kernel(q) and has_kernel(k):
        q, q_means = permuted_with_means(q, order, inverse, size, skips_nan=True)
        k, k_means = permuted_with_means(k, order, inverse, size, skips_nan=False)
        scored, rows_in_block = [q_means, k_means], 1
    else:
        q, k = permuted(q, order, inverse), permuted(k, order, inverse)
        scored, rows_in_block = [q, k], size
    v = permuted(v, order, inverse)

    if length > video:
        scored = [x[:, :, : video // size * rows_in_block] for x in scored]
    choice: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "scale": scale}
    mask = patterns.top_blocks(*scored, block_size=rows_in_block, **choice)
    if length > video:
        with_text = sizes.shape[0] - video // size
        mask = torch.nn.functional.pad(mask, (0, with_text, 0, with_text), value=True)

    kv_sizes = None
    if valid is not None:
        kv_sizes = (valid - torch.arange(0, length, size, device=q.device)).clamp(0, size)
        pairs = _pair_shares(sizes, kv_sizes)
    options: dict[str, Any] = {"scale": scale, "allow_8bit": allow_8bit, "backend": backend}
    out = ad.block_sparse(q, k, v, mask, kv_block_sizes=kv_sizes, block_size=size, **options)
    return permuted(out, inverse, order), pairs.where(mask, 0).mean()


def _pair_shares(q_sizes: Tensor, kv_sizes: Tensor) -> Tensor:
    """`[B or 1, 1, query blocks, key blocks]`: the pairs of tokens in each, over their mean."""
    pairs = q_sizes[:, None] * kv_sizes[:, None, None].float()
    return pairs / pairs.mean()


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _valid_text(text_len: Any, q: Tensor, text: int) -> Tensor:
    """`[B or 1, 1]`. As in the ops, it is validated on the host and clamped on a GPU."""
    if type(text_len) is Tensor and text_len.is_cpu and holds_data(q):
        text_len = text_len.tolist()  # A plain copy to the GPU would wait for it, too.
    if not isinstance(text_len, Tensor):
        lengths = list(text_len) if isinstance(text_len, (list, tuple)) else [text_len]
        if not all(_is_int(length) and 0 <= length <= text for length in lengths):
            raise ad.InvalidInputError(
                f"`text_len` is {text_len!r}; expected integers from 0 to {text}, the tokens that "
                "are not video."
            )
        if torch.compiler.is_compiling():
            text_len = torch.stack([torch.full((), n, device=q.device) for n in lengths])
        else:
            text_len = device_constant(lengths, q.device)
    counts = not text_len.is_floating_point() and text_len.dtype != torch.bool
    if not counts or text_len.ndim > 1 or text_len.numel() not in (1, q.shape[0]):
        raise ad.InvalidInputError(
            f"`text_len` has shape {list(text_len.shape)} and dtype {text_len.dtype}; expected an "
            f"int, or [B] = [{q.shape[0]}] integers."
        )
    valid: Tensor = text_len.to(q.device, torch.int64).clamp(0, text).view(-1, 1)
    return valid


def _places(canvas: Sequence[int], tile: Sequence[int], device: torch.device) -> Tensor:
    """Where each token of the video goes.

    Tiles of one shape lie together, in row-major order, and the whole ones come first. Each of
    those then starts a block, and short ones fill blocks with their neighbours.
    """
    before = number = place = torch.zeros((), dtype=torch.int64, device=device)
    region = volume = before + 1
    for length, given in zip(canvas, tile, strict=True):
        edge = length if given > MOST_TOKENS else given
        position, rest = torch.arange(length, device=device), length % edge
        short = position >= length - rest
        start = short * (length - rest)
        side, extent = torch.where(short, rest, length - rest), torch.where(short, rest, edge)
        before = before[..., None] * length + region[..., None] * start
        number = number[..., None] * (side // extent) + (position - start) // extent
        place = place[..., None] * extent + (position - start) % extent
        region, volume = region[..., None] * side, volume[..., None] * extent
    return (before + number * volume + place).flatten()


class _Tables(NamedTuple):
    order: Tensor
    """The caller's tokens in the order of the blocks."""
    inverse: Tensor
    sizes: Tensor
    """The tokens in each block."""
    pair_shares: Tensor


def _build(
    canvas: Sequence[int], tile: Sequence[int], text: int, text_first: bool, device: torch.device
) -> _Tables:
    places, size = _places(canvas, tile, device), block_tokens(tile)
    tokens = torch.arange(places.shape[0] + text, device=device)
    text_places = tokens[places.shape[0] :]
    inverse = torch.cat([text_places, places] if text_first else [places, text_places])
    order = torch.empty_like(tokens).scatter(0, inverse, tokens)
    sizes = (tokens.shape[0] - tokens[::size]).clamp(max=size)
    return _Tables(order, inverse, sizes, _pair_shares(sizes, sizes[None]))


@functools.lru_cache(maxsize=8)
def _kept(_stream: Hashable, *layout: Any) -> _Tables:
    with torch.inference_mode(False):  # Autograd refuses to save an inference tensor.
        return _build(*layout)


def _tables(
    canvas: Sequence[int], tile: Sequence[int], text: int, text_first: bool, device: torch.device
) -> _Tables:
    # A graph gets tables of its own, since it would outlive those that are kept here.
    if not holds_data(torch.empty(0, device=device)):
        return _build(canvas, tile, text, text_first, device)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return _kept(stream, tuple(canvas), tuple(tile), text, text_first, device)
