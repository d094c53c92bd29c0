"""Attention over a video in raster order, between blocks that are chosen in each call."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch import patterns
from attn_dispatch.compat._video_tiles import check_video, holds_data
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
        The output, a view of `[B,S,H,D]`, and the share of dense attention's pairs that were
        visited, as a 0-d tensor on the device. Nothing waits for the device.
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
    order, inverse = _permutations(canvas, tile, length - video, text_first, q.device)
    q, k, v = (_permuted(tensor, order, inverse) for tensor in (q, k, v))

    choice: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "block_size": size, "scale": scale}
    if length == video:
        mask = patterns.top_blocks(q, k, **choice)
    else:
        alone = video // size
        mask = patterns.top_blocks(q[:, :, : alone * size], k[:, :, : alone * size], **choice)
        with_text = (length + size - 1) // size - alone
        mask = torch.nn.functional.pad(mask, (0, with_text, 0, with_text), value=True)

    firsts = torch.arange(0, length, size, device=q.device)
    kv_sizes = None if valid is None else (valid - firsts).clamp(0, size)
    out = ad.block_sparse(
        q,
        k,
        v,
        mask,
        kv_block_sizes=kv_sizes,
        block_size=size,
        scale=scale,
        backend=backend,
        allow_8bit=allow_8bit,
    )
    q_sizes = (length - firsts).clamp(max=size)
    return _permuted(out, inverse, order), _density(mask, q_sizes, kv_sizes)


def _density(mask: Tensor, q_sizes: Tensor, kv_sizes: Tensor | None) -> Tensor:
    keys = q_sizes[None] if kv_sizes is None else kv_sizes
    pairs = q_sizes[:, None] * keys[:, None].float()
    return (mask.mean(1, dtype=torch.float32) * pairs).mean() / pairs.mean()


def _valid_text(text_len: Any, q: Tensor, text: int) -> Tensor:
    """`[B or 1, 1]` on the device, where it is clamped as the ops clamp it."""
    if not isinstance(text_len, Tensor):
        lengths = list(text_len) if isinstance(text_len, (list, tuple)) else [text_len]
        if not all(isinstance(length, int) and 0 <= length <= text for length in lengths):
            raise ad.InvalidInputError(
                f"`text_len` is {text_len}; expected integers from 0 to {text}, the tokens that "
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
    for length, edge in zip(canvas, tile, strict=True):
        position, rest = torch.arange(length, device=device), length % edge
        short = position >= length - rest
        start = short * (length - rest)
        side, extent = torch.where(short, rest, length - rest), torch.where(short, rest, edge)
        before = before[..., None] * length + region[..., None] * start
        number = number[..., None] * (side // extent) + (position - start) // extent
        place = place[..., None] * extent + (position - start) % extent
        region, volume = region[..., None] * side, volume[..., None] * extent
    return (before + number * volume + place).flatten()


def _build(
    canvas: Sequence[int], tile: Sequence[int], text: int, text_first: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    places = _places(canvas, tile, device)
    tokens = torch.arange(places.shape[0] + text, device=device)
    text_places = tokens[places.shape[0] :]
    inverse = torch.cat([text_places, places] if text_first else [places, text_places])
    return torch.empty_like(tokens).scatter(0, inverse, tokens), inverse


@functools.lru_cache(maxsize=16)
def _kept(_stream: Hashable, *layout: Any) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # Autograd refuses to save an inference tensor.
        return _build(*layout)


def _permutations(
    canvas: Sequence[int], tile: Sequence[int], text: int, text_first: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The caller's tokens in the order of the blocks, and the inverse."""
    # A graph gets tables of its own, since it would outlive those that are kept here.
    if not holds_data(torch.empty(0, device=device)):
        return _build(canvas, tile, text, text_first, device)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return _kept(stream, tuple(canvas), tuple(tile), text, text_first, device)


def _permuted(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    tokens: Tensor = _Permute.apply(x.transpose(1, 2), order, inverse)
    return tokens.transpose(1, 2)


def _gathered(x: Tensor, tokens: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or x.shape[0] < 2 or x.stride(0) != x.shape[1] * x.stride(1):
        return x.index_select(1, tokens)
    # Only along the first axis does torch move whole rows, at three times the speed.
    starts = torch.arange(0, x.shape[0] * x.shape[1], x.shape[1], device=x.device)
    out = x.new_empty(x.shape)
    rows = (starts[:, None] + tokens).flatten()
    torch.index_select(x.flatten(0, 1), 0, rows, out=out.flatten(0, 1))
    return out


class _Permute(torch.autograd.Function):
    """Reorders `[B,S,H,D]`. Its gradient is a gather too, where autograd's would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _gathered(x, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _gathered(grad, *ctx.saved_tensors), None, None
