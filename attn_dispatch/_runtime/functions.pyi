# What type checkers see of functions.py: the result follows `return_lse` and `return_stats`.
# An op's options stand once, in its TypedDict. tests/test_types.py holds the two files together.

from collections.abc import Sequence
from typing import Literal, Required, TypeAlias, TypedDict, Unpack, overload

from torch import Tensor

from attn_dispatch._select.override import BackendNames

Indices: TypeAlias = Tensor | Sequence[int]

class _Common(TypedDict, total=False):
    scale: float | None
    backend: BackendNames | None

class _Floyd(_Common, total=False):
    mask: Tensor | None
    bias: Tensor | None
    lengths: Indices | None
    softcap: float | None
    dropout_p: float

@overload
def floyd(
    q: Tensor,
    k_ij: Tensor,
    v_ij: Tensor,
    k_jk: Tensor,
    v_jk: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_stats: Literal[False] = False,
    **options: Unpack[_Floyd],
) -> Tensor: ...
@overload
def floyd(
    q: Tensor,
    k_ij: Tensor,
    v_ij: Tensor,
    k_jk: Tensor,
    v_jk: Tensor,
    *,
    return_lse: Literal[True],
    return_stats: Literal[False] = False,
    **options: Unpack[_Floyd],
) -> tuple[Tensor, Tensor]: ...
@overload
def floyd(
    q: Tensor,
    k_ij: Tensor,
    v_ij: Tensor,
    k_jk: Tensor,
    v_jk: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_stats: Literal[True],
    **options: Unpack[_Floyd],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def floyd(
    q: Tensor,
    k_ij: Tensor,
    v_ij: Tensor,
    k_jk: Tensor,
    v_jk: Tensor,
    *,
    return_lse: bool = False,
    return_stats: bool = False,
    **options: Unpack[_Floyd],
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]: ...

class _BlockSparse(_Common, total=False):
    kv_block_sizes: Indices | None
    block_size: int
    allow_8bit: bool

@overload
def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_BlockSparse],
) -> Tensor: ...
@overload
def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_BlockSparse],
) -> tuple[Tensor, Tensor]: ...
@overload
def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[_BlockSparse],
) -> Tensor | tuple[Tensor, Tensor]: ...

class _SlidingTile(_Common, total=False):
    canvas: Required[Sequence[int]]
    tile: Required[Sequence[int]]
    window: Required[Sequence[int] | Sequence[Sequence[int]]]
    order: Required[Literal["tile", "raster"]]
    text_len: int | Indices | None
    text_first: bool
    allow_8bit: bool

@overload
def sliding_tile(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_SlidingTile],
) -> Tensor: ...
@overload
def sliding_tile(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_SlidingTile]
) -> tuple[Tensor, Tensor]: ...
@overload
def sliding_tile(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_SlidingTile]
) -> Tensor | tuple[Tensor, Tensor]: ...

class _SlidingChunk2d(_Common, total=False):
    grid: Required[Sequence[int]]
    window: Required[int]
    mode: Literal["chunk", "exact", "cyclic"]
    num_global: int
    rel_bias: Tensor | None
    global_bias: Tensor | None
    neighbor: Indices | None

@overload
def sliding_chunk_2d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_SlidingChunk2d],
) -> Tensor: ...
@overload
def sliding_chunk_2d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_SlidingChunk2d],
) -> tuple[Tensor, Tensor]: ...
@overload
def sliding_chunk_2d(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_SlidingChunk2d]
) -> Tensor | tuple[Tensor, Tensor]: ...

class _SplitK(_Common, total=False):
    kv_lens: Indices | None
    kv_starts: Indices | None
    page_table: Tensor | None
    causal: bool
    window: int | None
    softcap: float | None
    bias: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    num_splits: int | None

@overload
def split_k(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_SplitK],
) -> Tensor: ...
@overload
def split_k(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_SplitK]
) -> tuple[Tensor, Tensor]: ...
@overload
def split_k(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_SplitK]
) -> Tensor | tuple[Tensor, Tensor]: ...
