"""One typed function for each op; each is `call` with the op's name.

All take `scale` (None means `D ** -0.5`), `return_lse` (return `(out, lse)`) and `backend`.
Type checkers read functions.pyi instead, so a new argument goes there too.
"""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from attn_dispatch._runtime.dispatch import call
from attn_dispatch._select.override import BackendNames

Indices = Tensor | Sequence[int]


def floyd(
    q: Tensor,
    k_ij: Tensor,
    v_ij: Tensor,
    k_jk: Tensor,
    v_jk: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Indices | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    backend: BackendNames | None = None,
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]:
    """Pivotal attention: the pair (i, k) attends over pivots j.

        s[i,k,j] = scale * q[i,k] . (k_ij[i,j] + k_jk[j,k])
        out[i,k] = sum_j softmax_j(s)[i,k,j] * (v_ij[i,j] + v_jk[j,k])

    Args:
        q: `[B,H,I,K,D]`, as the output is.
        k_ij, v_ij: `[B,H,I,J,D]`.
        k_jk, v_jk: `[B,H,J,K,D]`.
        mask: Boolean, True = attend; broadcasts to `[B,H,I,K,J]`.
        bias: Added to the scores after the cap; broadcasts like `mask`. Differentiable.
        lengths: `[B]` node counts. An i, j or k at or past its graph's count is padding: it may
            hold NaN, and gives output 0, LSE `-inf` and zero gradients.
        softcap: Scores become `softcap * tanh(s / softcap)`.
        dropout_p: The share of weights to drop.
        return_stats: Return `(out, row_max, row_sum)`; the last two carry no gradient.

    Returns:
        The output, or `(out, lse)` under `return_lse`.
    """
    return call(
        "floyd",
        q,
        k_ij,
        v_ij,
        k_jk,
        v_jk,
        mask=mask,
        bias=bias,
        lengths=lengths,
        softcap=softcap,
        dropout_p=dropout_p,
        scale=scale,
        return_lse=return_lse,
        return_stats=return_stats,
        backend=backend,
    )


def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    kv_block_sizes: Indices | None = None,
    block_size: int = 64,
    allow_8bit: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    backend: BackendNames | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention between the blocks of queries and keys that `block_mask` chooses.

    Args:
        q: `[B,H,Sq,D]`, as the output is.
        k, v: `[B,Hkv,Skv,D]`.
        block_mask: Boolean, True = attend; `[B or 1, H or 1, query blocks, key blocks]`, the
            batch axis optional. The last block on either axis may be short.
        kv_block_sizes: How many keys at the start of each key block are valid, optionally per
            batch row. The others may hold NaN.
        block_size: Tokens in a block. The GPU kernels take 64, 128 and 256.
        allow_8bit: Lets a forward without gradients multiply in 8 bits, if its kernel can.

    Returns:
        The output, or `(out, lse)` under `return_lse`.
    """
    return call(
        "block_sparse",
        q,
        k,
        v,
        block_mask,
        kv_block_sizes=kv_block_sizes,
        block_size=block_size,
        allow_8bit=allow_8bit,
        scale=scale,
        return_lse=return_lse,
        backend=backend,
    )


def sliding_tile(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    canvas: Sequence[int],
    tile: Sequence[int],
    window: Sequence[int] | Sequence[Sequence[int]],
    order: Literal["tile", "raster"],
    text_len: int | Indices | None = None,
    text_first: bool = False,
    allow_8bit: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    backend: BackendNames | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Video attention: each tile sees a window of tiles and the text; text sees everything.

    Args:
        q, k, v: `[B,H or Hkv,S,D]`: the video tokens and any text tokens.
        canvas: The video's `(T, H, W)` in tokens.
        tile: A tile's `(t, h, w)` in tokens.
        window: Its size in tiles: one triple, or one per query head. Each size is odd or covers
            its axis. At a border the window shifts inward.
        order: "tile" if tokens come tile by tile, "raster" if in plain row-major order.
        text_len: How many text tokens are valid: an int or `[B]`. The others may hold NaN as
            keys and values.
        text_first: The text comes before the video, not after it. Its valid tokens lead either way.
        allow_8bit: Lets a forward without gradients multiply in 8 bits, if its kernel can.

    Returns:
        The output, or `(out, lse)` under `return_lse`.
    """
    return call(
        "sliding_tile",
        q,
        k,
        v,
        canvas=canvas,
        tile=tile,
        window=window,
        order=order,
        text_len=text_len,
        text_first=text_first,
        allow_8bit=allow_8bit,
        scale=scale,
        return_lse=return_lse,
        backend=backend,
    )


def sliding_chunk_2d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    window: int,
    mode: Literal["chunk", "exact", "cyclic"] = "chunk",
    num_global: int = 0,
    rel_bias: Tensor | None = None,
    global_bias: Tensor | None = None,
    neighbor: Indices | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    backend: BackendNames | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Image attention between neighbouring chunks of a grid, with global tokens.

    Args:
        q, k, v: `[B,H or Hkv,num_global + nx*ny,D]`: global tokens, then the grid row by row.
        grid: `(nx, ny)`.
        window: The side `w` of a chunk.
        mode: "chunk" sees the 3x3 chunks around a token, "exact" the tokens within `w` on both
            axes, and "cyclic" the 3x3 chunks with wrapping at the borders.
        num_global: Tokens that see, and are seen by, everything.
        rel_bias: `[H,4w-1,4w-1]`, indexed by `(x - x' + 2w-1, y - y' + 2w-1)`. Differentiable.
        global_bias: `[H,num_global]`, for grid queries on global keys. Differentiable.
        neighbor: `(dx, dy)`, each -1, 0 or 1: see only a token's own chunk and the one at that
            offset. Not for mode "exact". It may change in every call; in compiled code and CUDA
            graphs, make it an integer tensor `[2]` on the device.

    Returns:
        The output, or `(out, lse)` under `return_lse`.
    """
    return call(
        "sliding_chunk_2d",
        q,
        k,
        v,
        grid=grid,
        window=window,
        mode=mode,
        num_global=num_global,
        rel_bias=rel_bias,
        global_bias=global_bias,
        neighbor=neighbor,
        scale=scale,
        return_lse=return_lse,
        backend=backend,
    )


def split_k(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_lens: Indices | None = None,
    kv_starts: Indices | None = None,
    page_table: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    num_splits: int | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    backend: BackendNames | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Decoding: a few queries against a long cache, split across the chip.

    Args:
        q: `[B,H,Sq,D]`, as the output is, except that it has the head size of `v`.
        k, v: `[B,Hkv,Smax,D]`, or `[pages,Hkv,page_size,D]` with `page_table`. `v` may have
            another head size. Both may be `torch.float8_e4m3fn`, and then have no gradient.
        kv_lens: `[B]`: where each row's keys end, counted from the start of the cache.
        kv_starts: `[B]`: where they begin. Keys outside the range may hold NaN.
        page_table: `[B,max_pages]`; entries past a row's length may be anything.
        causal: Query `i` sees key `j` only if `j <= kv_lens[b] - Sq + i`.
        window: A causal query sees only its last `window` keys, its own included.
        softcap: Scores become `softcap * tanh(s / softcap)`.
        bias: Added to the scores after the cap; broadcasts to `[B,H,Sq,keys]`, by position in the
            row, paged or not. It may hold `-inf`. Differentiable.
        sinks: `[H]` logits of one more key, whose value is 0. Differentiable.
        k_scale, v_scale: What an fp8 cache is multiplied by: a number, or a tensor `[]` or `[Hkv]`.
        num_splits: None chooses for the device. It changes the result only by rounding.

    Returns:
        The output, or `(out, lse)` under `return_lse`.
    """
    return call(
        "split_k",
        q,
        k,
        v,
        kv_lens=kv_lens,
        kv_starts=kv_starts,
        page_table=page_table,
        causal=causal,
        window=window,
        softcap=softcap,
        bias=bias,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        num_splits=num_splits,
        scale=scale,
        return_lse=return_lse,
        backend=backend,
    )
